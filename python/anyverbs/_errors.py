"""The exceptions. A wrong type or index raises Python's own TypeError or IndexError instead."""


class Error(Exception):
    """The base of anyverbs' exceptions. Each says what was attempted, and why it failed."""

    def __init_subclass__(cls) -> None:
        # Tracebacks and pickles then have the public name.
        if cls.__module__ == __name__:
            cls.__module__ = "anyverbs"


Error.__module__ = "anyverbs"


class InvalidInputError(Error, ValueError):
    """A tensor, a ticket or another value cannot be used. Nothing has moved."""


class RevokedError(Error):
    """The lease has been revoked."""


class CancelledError(Error):
    """The transfer was cancelled."""


class TimedOutError(Error, TimeoutError):
    """A timeout has passed, or the peer has made no progress for too long."""


class PeerError(Error):
    """The peer has ended or restarted, cannot be reached by any port, or refuses the ticket."""


class DeviceError(Error):
    """A card, a GPU or the system has failed, or lacks what is needed."""


class ClosedError(Error):
    """The engine is closed, or the object belongs to the process that forked this one."""
