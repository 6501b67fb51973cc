"""What the library raises and warns with."""

import traceback


class CosyVoiceError(Exception):
    """The base of every error raised by this library.

    Attributes:
        code: A name for the cause that never changes, such as "audio_silent", or None. docs/api.md lists them.
    """

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code


class InputError(CosyVoiceError, ValueError):
    """The text, audio, voice or option given cannot be used."""


class ModelError(CosyVoiceError, ValueError):
    """The model cannot be found, fetched or read."""


class EngineError(CosyVoiceError, RuntimeError):
    """The engine could not start, was closed, or failed while serving a request."""


class BusyError(EngineError):
    """The queue is full; the request was not started and may be sent again."""


class CosyVoiceWarning(UserWarning):
    """Speech was produced, but not quite as asked."""


def _as_engine_error(stage: str, error: Exception) -> CosyVoiceError:
    """Tracebacks are turned into text: their frames would hold a stream's state for as long as the error is kept."""
    if isinstance(error, CosyVoiceError):
        return error.with_traceback(None)
    error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    wrapped = EngineError(f"{stage} failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error.with_traceback(None)
    return wrapped
