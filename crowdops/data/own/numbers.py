"""Numbers with a decimal point or a decimal comma, and perhaps a mark between thousands."""

import re
from collections.abc import Iterable

_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,024 is about one in Berlin and about a thousand in London.
_NUMBER = {
    decimal: re.compile(rf"[+-]?(?=[{decimal}]?\d)(\d{{1,3}}([{group} ']\d{{3}})+|\d*)([{decimal}]\d*)?([eE][+-]?\d+)?")
    for decimal, group in (".,", ",.")
}


class NumberReader:
    """Reads the `cells` of one table. Those that can be read in only one way settle how to read the others."""

    def __init__(self, cells: Iterable[str], separator: str) -> None:
        marks = {mark for cell in cells if not _EITHER.fullmatch(cell) and (mark := _decimal_mark(cell))}
        self._settled = marks.pop() if len(marks) == 1 else None
        self._separator = separator

    def read(self, cell: str, column: str) -> float:
        text = re.sub(r"\s", " ", cell).replace("−", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        decimal = _decimal_mark(text) or "."
        if _EITHER.fullmatch(text):
            # Spreadsheets separate with semicolons where the comma is the decimal mark.
            if not self._settled and (decimal == "," or self._separator == ";"):
                whole = text.replace(decimal, "")
                raise ValueError(
                    f"{column} is {cell!r}; write {whole} or {text.replace(',', '.')}0, whichever is meant"
                )
            decimal = self._settled or decimal
        if not _NUMBER[decimal].fullmatch(text):
            raise ValueError(f"{column} is {cell!r}, which is not a number" if cell else f"{column} is empty")
        return float(re.sub(rf"[^\d{decimal}eE+-]", "", text).replace(",", "."))


def _decimal_mark(cell: str) -> str | None:
    last = max(cell.rfind("."), cell.rfind(","))
    return cell[last] if last >= 0 else None
