"""The errors that Oddsmith raises on purpose. Each message names the cause and the remedy."""


class OddsmithError(Exception):
    """The base of them all."""


class InvalidRequestError(OddsmithError, ValueError):
    """A request or an engine option was refused. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class UnknownOptionError(InvalidRequestError, TypeError):
    """A keyword is no option of Oddsmith's or vLLM's. Python raises a `TypeError` for that, so it is one too."""


class ModelLoadError(OddsmithError, ValueError):
    """A model could not be found, read, understood or fitted into memory."""


class GenerationError(OddsmithError, RuntimeError):
    """A request failed after it was admitted. Where there is an output to carry it, the output does."""


class EngineDeadError(OddsmithError, RuntimeError):
    """The engine process is not running: it is being restarted, cannot be, or has been shut down."""


class EnginePausedError(OddsmithError, RuntimeError):
    """Generation is paused. The request may be sent again once it has been resumed."""


def first_line(error: BaseException | str, limit: int = 300) -> str:
    """A library's message, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit] if lines else type(error).__name__
