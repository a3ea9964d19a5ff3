"""What the event log can tell: `trace`, `replay`, `drift`, and whether it is intact (`verify`).

`source` opens the log, through a server or directly. Nothing here changes the store.
"""
