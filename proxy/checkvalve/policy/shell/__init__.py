"""Reads a shell script as the commands that it would run, for `shell.commands` in policies.

Nothing is run, and no file is looked at. This is good enough to catch an accident, and it is no
defence against an agent that hides what it does.
"""
