"""What the three formats have in common: labelled marks on photos that they name, and that must be found."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from crowdops.data.errors import InputError, reading
from crowdops.data.images import IMAGE_SUFFIXES, image_size, list_files
from crowdops.data.sample import Sample, as_points


@dataclass
class Marked:
    """The `marks`, as x, y and label, that the file `source` puts on the photo that it calls `name`.

    `size` is the photo's (height, width) according to that file, and `place` is where in the file it is first named.
    """

    name: str
    source: Path
    marks: list[tuple[float, float, str]] = field(default_factory=list)
    size: tuple[int, int] | None = None
    place: str = ""


def to_samples(photos: Sequence[Marked], labels: Sequence[str], origin: Path) -> list[Sample]:
    """One sample for each photo on the disk, with the marks that have one of `labels`, or the only label there is."""
    present = {_fold(label) for photo in photos for _, _, label in photo.marks}
    wanted = {_fold(label) for label in labels} or present
    listing = ", ".join(repr(label) for label in sorted(present)[:10])
    if not labels and len(present - {""}) > 1:
        raise InputError(f"{origin}: has several labels ({listing}); say which are people with --label")
    if present - {""} and wanted - present:
        raise InputError(f"{origin}: has no label {min(wanted - present)!r}, only {listing}")
    if present == {""}:
        wanted = present
    finders: dict[Path, _Finder] = {}
    found: dict[Path, tuple[Path, list[tuple[float, float]]]] = {}
    for photo in photos:
        image = finders.setdefault(photo.source.parent, _Finder(photo.source.parent)).find(photo)
        if photo.size is not None and (size := image_size(image)) != photo.size:
            raise InputError(
                f"{photo.source}: was made for a {photo.size[1]}x{photo.size[0]} image, "
                f"but {image} is {size[1]}x{size[0]} when upright"
            )
        source, points = found.setdefault(image, (photo.source, []))
        if source != photo.source:
            raise InputError(f"{photo.source}: annotates {image.name}, as does {source.name}; remove one of them")
        points += [(x, y) for x, y, label in photo.marks if _fold(label) in wanted]
    samples = []
    for image, (source, points) in found.items():
        with reading(source, "annotation file"):
            samples.append(Sample(image, as_points(points), source))
    if samples and 0 < np.concatenate([sample.points for sample in samples]).max(initial=0) <= 1:
        raise InputError(f"{origin}: no coordinate is above 1; they must be pixels, not shares of the photo's size")
    return samples


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip()).casefold()


class _Finder:
    """Finds a photo by its path from the annotations, or else by the end of its path among the images near them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        absolute = folder.absolute()
        self.root = absolute.parent if absolute.name.lower() in ("annotations", "labels") else absolute

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for image in list_files(self.root, recursive=True):
            for name in (image.name, image.stem):
                index.setdefault(_fold(name), []).append(image)
        return index

    def find(self, photo: Marked) -> Path:
        name = photo.name.strip().replace("\\", "/")
        direct = self.folder / name
        if direct.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(direct):
            return Path(os.path.abspath(direct))
        *folders, last = [part for part in PurePosixPath(_fold(name)).parts if part != ".."] or [""]
        matches = [image for image in self._by_name.get(last, ()) if self._in_folders(image, folders)]
        if len(matches) > 1:  # As COCO pairs annotations/instances_val2017.json with the folder val2017.
            matches = [image for image in matches if photo.source.stem.endswith(image.parent.name)] or matches
        if len(matches) == 1:
            return Path(os.path.abspath(matches[0]))
        problem = f"could be {matches[0]} or {matches[1]}" if matches else f"is no image in {self.root}"
        raise InputError(f"{photo.source}{photo.place}: {photo.name!r} {problem}")

    def _in_folders(self, image: Path, folders: list[str]) -> bool:
        actual = [_fold(part) for part in image.relative_to(self.root).parent.parts]
        return all(a == b for a, b in zip(reversed(actual), reversed(folders), strict=False))
