"""The errors that a user's input can cause. Each message is a sentence that names the cause."""


class RunnerError(Exception):
    """Base of every error that this package raises on purpose."""


class ConfigError(RunnerError, ValueError):
    """A setting is unknown, out of range, or more than this machine or back end can serve."""


class ModelError(RunnerError, ValueError):
    """A checkpoint is missing, broken, or uses a feature that is not implemented."""


class RequestError(RunnerError, ValueError):
    """A request or a batch was refused. Nothing has changed."""

    def __init__(self, reason: str, request_id: str | None = None) -> None:
        super().__init__(reason if request_id is None else f"request {request_id!r}: {reason}")
        self.reason = reason
        self.request_id = request_id


class DeviceError(RunnerError, RuntimeError):
    """The device or another rank failed, or strict mode met a shape that warmup missed."""
