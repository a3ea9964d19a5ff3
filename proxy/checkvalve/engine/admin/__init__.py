"""What reviewers and operators do. No call passes through here. `views` has what they are shown.

For the queue, `items` makes a row and `sheet` the whole of one call. `filters` says what a search
matches, `catalog` finds a page of open items and `history` one of decided ones. `review` decides.
"""
