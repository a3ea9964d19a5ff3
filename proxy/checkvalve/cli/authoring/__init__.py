"""The commands with which a policy is written, checked and tested."""
