"""Results as a table for people, CSV or JSON, written row by row so that an interrupted job keeps what it has."""

import csv
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

FORMATS = ("table", "csv", "json")


@contextmanager
def write_rows(file: TextIO, form: str, columns: Sequence[str]) -> Iterator[Callable[..., None]]:
    """Yield a function that writes one row: a path, then a number or None for each further column."""
    spreadsheet = csv.writer(file, lineterminator="\n")
    separator = "\n"

    def write(path: Path, *values: float | None) -> None:
        nonlocal separator
        name = os.fsencode(path).decode(errors="backslashreplace")
        numbers = [None if value is None else round(value, 3) for value in values]
        if form == "json":
            file.write(f"{separator}  {json.dumps(dict(zip(columns, (name, *numbers), strict=True)))}")
            separator = ",\n"
        elif form == "csv":
            # A spreadsheet would run "=1+1.jpg" as a formula. "./=1+1.jpg" is text, and the same file.
            spreadsheet.writerow([f"./{name}" if name[0] in "=+-@" or name[0].isspace() else name, *numbers])
        else:
            cells = ["" if value is None else f"{value:.1f}" if isinstance(value, float) else value for value in values]
            print(*(f"{cell:>9}" for cell in cells), "", name if name.isprintable() else repr(name), file=file)
        file.flush()

    if form == "json":
        file.write("[")
    elif form == "csv":
        spreadsheet.writerow(columns)
    else:
        print(*(f"{column:>9}" for column in columns[1:]), "", columns[0], file=file)
    try:
        yield write
    finally:
        if form == "json":
            file.write("\n]\n")
