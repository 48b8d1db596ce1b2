"""Figures and tables as text."""

from collections.abc import Sequence


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    factor, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{figure(seconds * factor)} {unit}"


def size(count: int | None) -> str:
    return "-" if count is None else f"{figure(count / 1e6)} MB"


def speed_up(ours: float | None, theirs: float | None) -> str:
    return f"{figure(theirs / ours)}x" if ours and theirs else "-"


def aligned(rows: Sequence[Sequence[str]], words: Sequence[int]) -> str:
    """Columns for a terminal: those numbered in `words` flush left, the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{'<' if i in words else '>'}{widths[i]}}" for i, cell in enumerate(row)).rstrip()
        for row in rows
    )
