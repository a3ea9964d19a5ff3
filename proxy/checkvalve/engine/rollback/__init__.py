"""Takes a run's writes back, the newest first, from the notes that `guards.undo` has left.

`runner` does a whole run, `undoing` one call, and `steps` that call's workflow steps.
"""
