"""The commands that read the event log."""
