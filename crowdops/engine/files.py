"""Writing files so that nothing is lost: whole or not at all, and never over another file by accident."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crowdops.data.errors import InputError


def require_new(path: Path) -> None:
    """Refuse a `path` that exists, unless it is an empty folder."""
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path}: already exists and is not overwritten; choose another name")


def first_free(path: Path) -> Path:
    """`path`, or else the first of `path-2`, `path-3`, ... that does not exist, the suffix staying last."""
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


@contextmanager
def numbered_folder(path: Path) -> Iterator[Path]:
    """Make the folder `first_free(path)`, which no job that starts at the same time gets. It goes if it stays empty."""
    while True:
        folder = first_free(path)
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            if not path.parent.is_dir():
                raise
    try:
        yield folder
    finally:
        with suppress(OSError):
            os.removedirs(folder)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It becomes `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.strerror is None or error.filename not in (None, str(scratch)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)
