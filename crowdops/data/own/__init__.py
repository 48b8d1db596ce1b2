"""A user's own photos, annotated with points or boxes in CSV, COCO or LabelMe files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from crowdops.data.errors import InputError, reading
from crowdops.data.images import list_files
from crowdops.data.own.coco import read_coco
from crowdops.data.own.labelme import read_labelme
from crowdops.data.own.marks import Marked, to_samples
from crowdops.data.own.table import read_table
from crowdops.data.sample import Sample

SUFFIXES = frozenset({".csv", ".tsv", ".json"})
MAX_BYTES = 1 << 30
SPLIT_WORDS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def holds_annotations(folder: Path) -> bool:
    return bool(_annotation_files(folder)) or any(map(_annotation_files, _split_folders(folder)))


def read_own(path: Path, split: str | None, labels: Sequence[str] = ()) -> list[Sample]:
    """Read a file, or a folder. Where a folder's files or subfolders are named after splits, only `split` is read."""
    if path.is_file():
        return to_samples(list(_read_file(path)), labels, path)
    if folders := [folder for folder in _split_folders(path) if _annotation_files(folder)]:
        (path, *others) = _of_split(folders, split, path)
        if others:
            raise InputError(f"{path.parent}: holds {path.name} and {others[0].name}; name one of them")
    per_photo, tables = [], []
    for file in _annotation_files(path):
        document = _read_json(file) if file.suffix.lower() == ".json" else None
        if isinstance(document, dict) and "shapes" in document:
            per_photo.append(read_labelme(document, file))
        elif document is None or (isinstance(document, dict) and "annotations" in document):
            tables.append(file)
    if per_photo:
        return to_samples(per_photo, labels, path)
    if not folders and any(map(_split_of, tables)):
        tables = _of_split(tables, split, path)
    if len(tables) != 1:
        found = f"{', '.join(table.name for table in tables[:5])}; name one of them" if tables else "no annotations"
        raise InputError(f"{path}: holds {found}")
    return read_own(tables[0], split, labels)


def _read_file(path: Path) -> Iterator[Marked]:
    if path.suffix.lower() not in SUFFIXES | {".txt"}:
        raise InputError(f"{path}: annotations are a .csv or .json file, or a dataset's folder")
    if path.suffix.lower() != ".json":
        with reading(path, "CSV file"):
            # Bytes that are not UTF-8 do no harm in a title or a note. In a file name they match no photo.
            yield from read_table(_read_bytes(path).decode("utf-8-sig", errors="replace"), path)
        return
    document = _read_json(path)
    if isinstance(document, dict) and "shapes" in document:
        yield read_labelme(document, path)
    elif isinstance(document, dict) and "annotations" in document:
        yield from read_coco(document, path)
    else:
        raise InputError(f"{path}: is neither COCO, which has 'annotations', nor LabelMe, which has 'shapes'")


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: is larger than {MAX_BYTES >> 20} MiB, the limit for an annotation file")
    return path.read_bytes()


def _read_json(path: Path) -> Any:
    with reading(path, "JSON file"):
        return json.loads(_read_bytes(path))


def _annotation_files(folder: Path) -> list[Path]:
    places = [folder, *(folder / name for name in ("annotations", "labels", "images"))]
    return next((files for place in places if place.is_dir() and (files := list_files(place, SUFFIXES))), [])


def _split_folders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.name.lower() in SPLIT_WORDS and child.is_dir())


def _split_of(path: Path) -> str | None:
    return next((SPLIT_WORDS[word] for word in re.findall("[a-z]+", path.stem.lower()) if word in SPLIT_WORDS), None)


def _of_split(paths: list[Path], split: str | None, folder: Path) -> list[Path]:
    for wanted in (split,) if split else ("test", "val"):
        if chosen := [path for path in paths if _split_of(path) == wanted]:
            return chosen
    raise InputError(f"{folder}: has no {split or 'test'} split among {', '.join(path.name for path in paths[:5])}")
