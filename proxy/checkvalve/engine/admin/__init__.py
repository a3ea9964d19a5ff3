"""What reviewers and operators do. No call passes through here. `views` has what they are shown."""
