"""Errors that bad input causes. Each message is one line that names the culprit and the cause."""


class ZooError(ValueError):
    """Something the caller can put right, as opposed to a bug of ours."""

    def __str__(self) -> str:
        # File names and other libraries' messages may hold line breaks.
        return " ".join(super().__str__().splitlines())


class InputError(ZooError):
    """One of a task's inputs is bad."""

    results: list[object]
    """Set by a call on a list, which finishes its other inputs first: a result or an error for each."""


class AudioError(InputError):
    """A recording that cannot be read."""


class TextError(InputError):
    """A text that a model cannot take."""


class CheckpointError(ZooError):
    """A model that cannot be found, converted, loaded or saved."""


class ManifestError(ZooError):
    """A list of recordings that cannot be read."""


class OptionError(ZooError):
    """An option that is not available, or options that do not go together."""


def reason(error: BaseException) -> str:
    """What went wrong, without the error number and file name that system errors add."""
    if isinstance(error, MemoryError):
        return "too large for the memory that is free"
    if isinstance(error, RecursionError):
        return "nested too deeply"
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0] or type(error).__name__
