"""Errors that cross layers."""


class CheckvalveError(Exception):
    """A failure whose message is complete for the operator: it is shown with no traceback."""


class UsageError(CheckvalveError):
    """The command line or its variables are wrong."""


class StoreError(CheckvalveError):
    """The store did not answer. A commit that raises this may or may not have happened."""


class StoreChanged(StoreError):
    """The store answers, but it is not known to be the one that has the earlier writes."""


class Unreadable(Exception):
    """Input that cannot be read in exactly one way."""


class TooLarge(Unreadable):
    """Input past a stated limit."""


class NotFound(CheckvalveError):
    pass


class WrongState(CheckvalveError):
    """What was asked for does not fit the state that the thing is in."""
