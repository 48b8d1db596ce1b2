"""The errors that a user can mend, and that the command line reports in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """A file or option is missing or malformed. The message names it and the cause."""


class RunError(RuntimeError):
    """A job could not be finished. The message says why, and what is left of it."""


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """Turn whatever a parser raises on a damaged `kind` of file into an InputError that names `path`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except KeyError as error:
        raise InputError(f"{path}: not a valid {kind}: {error} is missing") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save the {kind} as UTF-8") from error
    except Exception as error:  # Third-party decoders raise nearly anything on damaged bytes.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}") from error
        raise InputError(f"{path}: not a valid {kind}: {error}") from error
