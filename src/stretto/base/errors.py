"""Errors that a user can cause. Each message is one line that names the cause and the remedy."""


class StrettoError(Exception):
    """The base of every error that Stretto raises on purpose."""


class ModelError(StrettoError):
    """A model cannot be found, read or run."""


class InputError(StrettoError, ValueError):
    """A setting or a request is wrong. `field` names the culprit, where there is one."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextError(InputError):
    """A prompt of at least `tokens` tokens exceeds the `limit` that the context leaves it."""

    def __init__(self, size: str, tokens: int, context: int) -> None:
        super().__init__(
            f"the prompt has {size} and the context holds {context} tokens, the answer included; "
            "shorten the prompt or raise --ctx-size",
            "prompt",
        )
        self.tokens = tokens
        self.limit = context - 1


class BusyError(StrettoError):
    """The engine takes no more requests: its queue is full or it has been closed."""


class DeviceError(StrettoError):
    """A GPU is absent, full or lost."""


class ClusterError(DeviceError):
    """A Ray node, or the shard that ran on it, is absent, full or lost."""


class ClientLeftError(StrettoError):
    """The client has closed its connection, so nobody awaits the result."""

    def __init__(self, message: str = "the client has left") -> None:
        super().__init__(message)


def as_stretto_error(error: Exception, what_happened: str) -> StrettoError:
    """The error itself if it was raised on purpose, and otherwise one that describes it."""
    if isinstance(error, StrettoError):
        return error
    return StrettoError(f"{what_happened}: {error!r}")
