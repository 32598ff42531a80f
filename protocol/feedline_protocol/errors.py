"""Every error that Feedline raises. Each message says what was wrong, where, and what to do."""


class FeedlineError(Exception):
    """The base of all Feedline errors."""


class RecipeError(FeedlineError, ValueError):
    """A recipe or an argument that cannot work."""


class SourceError(FeedlineError):
    """A data set that cannot be opened as described."""


class SampleError(FeedlineError):
    """A sample that cannot be read, or more of them than the budget allows."""


class BatchError(FeedlineError):
    """Values that cannot be put into one batch."""


class StateError(FeedlineError):
    """A saved state, another rank or another server that belongs to a different run."""


class AccessError(FeedlineError):
    """A path outside the server's roots, or a key that is not accepted."""


class LimitError(FeedlineError):
    """Something larger than one of the server's limits."""


class ProtocolError(FeedlineError):
    """A malformed message, or one of another protocol version."""


class ServerError(FeedlineError):
    """A server that cannot start, or that failed while it worked."""


class ServerUnavailableError(ServerError):
    """No server answered in time."""


class MissingExtraError(FeedlineError, ImportError):
    """A feature whose packages are not installed."""

    @classmethod
    def for_feature(cls, feature: str, extra: str) -> "MissingExtraError":
        return cls(
            f"{feature} needs Feedline's '{extra}' extra. "
            f'In a clone of Feedline, run: pip install ".[{extra}]"'
        )


class FeedlineWarning(UserWarning):
    """Something that the run survives but its owner should know."""


def error_named(kind: str, message: str) -> FeedlineError:
    """The error that a server reported by its class name."""
    known = {error.__name__: error for error in FeedlineError.__subclasses__()}
    return known.get(kind, ServerError)(message)
