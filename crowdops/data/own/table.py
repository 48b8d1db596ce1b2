"""CSV with a row for each head, as people type it and as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from crowdops.data.errors import InputError
from crowdops.data.own.marks import Marked
from crowdops.data.own.numbers import NumberReader

HEADER_ROWS = 50  # A title and notes may stand above the header.
COLUMNS = {
    "image": "image images imagename imagefile imagepath imagefilename img file filename filepath path photo picture",
    "label": "label labelname class classname category",
    "x": "x",
    "y": "y",
    "cx": "cx xc xcenter xcentre centerx centrex headx pointx",
    "cy": "cy yc ycenter ycentre centery centrey heady pointy",
    "left": "left xmin minx x1 xtl bboxx",
    "top": "top ymin miny y1 ytl bboxy",
    "right": "right xmax maxx x2 xbr",
    "bottom": "bottom ymax maxy y2 ybr",
    "width": "width w bboxwidth bboxw",
    "height": "height h bboxheight bboxh",
}
_ROLES = {name: role for role, names in COLUMNS.items() for name in names.split()}
# The columns that place a head, the first complete set being used.
_SHAPES = (("cx", "cy"), ("left", "top", "right", "bottom"), ("x", "y"), ("left", "top", "width", "height"))


def read_table(text: str, path: Path) -> list[Marked]:
    """The photos that `text` names. A row with a name and no coordinates is a photo with nobody in it."""
    separator, header, shape, rows = _find_header(text, path)
    roles = _roles(header)
    image, coordinates = roles.index("image"), [roles.index(role) for role in shape]
    while not header[-1]:
        header.pop()
    body = []
    for line, row in rows:
        if any(row[len(header) :]):
            raise InputError(f"{path}, line {line}: has more cells than the header; is a {separator!r} in a value?")
        if (
            any(row)
            and _roles(row[: len(header)]) != roles[: len(header)]
            and not (row[0].startswith("#") and not any(row[1:]))
        ):
            body.append((line, row + [""] * (len(header) - len(row))))
    numbers = NumberReader([row[column] for _, row in body for column in coordinates], separator)
    photos: dict[str, Marked] = {}
    for line, row in body:
        if not row[image]:
            raise InputError(f"{path}, line {line}: names no image")
        if row[image] not in photos:
            photos[row[image]] = Marked(row[image], path, place=f", line {line}")
        if any(row[column] for column in coordinates):
            try:
                x, y = _centre(shape, [numbers.read(row[column], header[column]) for column in coordinates])
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}") from error
            photos[row[image]].marks.append((x, y, row[roles.index("label")] if "label" in roles else ""))
    return list(photos.values())


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for row in reader:
        yield reader.line_num, [cell.strip() for cell in row]


def _roles(row: list[str]) -> list[str | None]:
    return [_ROLES.get(re.sub(r"[\W_]|px|pixels", "", cell.lower())) for cell in row]


def _find_header(text: str, path: Path) -> tuple[str, list[str], tuple[str, ...], Iterator[tuple[int, list[str]]]]:
    """The separator, the header, the roles of its coordinates, and the rows below it."""
    for separator in ",;\t|":
        rows = _rows(text, separator)
        for line, header in islice(rows, HEADER_ROWS):
            roles = _roles(header)
            shape = next((shape for shape in _SHAPES if {"image", *shape} <= set(roles)), None)
            if shape is None:
                continue
            for role in ("image", "label", *shape):
                if len(twins := [cell for cell, own in zip(header, roles, strict=True) if own == role]) > 1:
                    raise InputError(f"{path}, line {line}: both {twins[0]!r} and {twins[1]!r} could be the {role}")
            if shape == ("x", "y") and {"width", "height"} <= set(roles):
                raise InputError(
                    f"{path}, line {line}: beside a width and a height, x and y may be a box's corner or a centre; "
                    "name them left and top, or cx and cy"
                )
            return separator, header, shape, rows
    raise InputError(
        f"{path}: found no header such as 'image,x,y' or 'image,xmin,ymin,xmax,ymax' in the first {HEADER_ROWS} rows "
        "of UTF-8 text"
    )


def _centre(shape: tuple[str, ...], values: list[float]) -> tuple[float, float]:
    if len(values) == 2:
        return values[0], values[1]
    left, top, across, down = values
    return (left + across / 2, top + down / 2) if "width" in shape else ((left + across) / 2, (top + down) / 2)
