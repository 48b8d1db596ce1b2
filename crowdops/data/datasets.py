"""Recognise what a path holds, and read one split of it."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from crowdops.data.errors import InputError
from crowdops.data.images import is_hidden
from crowdops.data.own import holds_annotations, read_own
from crowdops.data.public import LAYOUTS, Layout
from crowdops.data.sample import Sample

FOLDS = 5


def read_dataset(
    path: str | os.PathLike[str], split: str | None = None, fold: int | None = None, labels: Sequence[str] = ()
) -> list[Sample]:
    """The annotated photos of a public dataset as downloaded, or of a user's own CSV, COCO or LabelMe files.

    Args:
        split: train, val or test. None takes the split on which the dataset is scored.
        fold: for UCF_CC_50, the fifth of the photos that is the test split, from 1 to 5.
        labels: in a user's own files, the labels that mark people; needed only where there are several.
    """
    root, layout = _recognise(Path(path))
    if layout is None:
        samples = read_own(root, split, labels)
    else:
        split = split or layout.splits[-1]
        if split not in layout.splits:
            raise InputError(f"{root}: {layout.name} has no annotated {split} split, only {', '.join(layout.splits)}")
        samples = list(layout.read(root, split))
        if layout.cross_validated:
            if fold is None or not 1 <= fold <= FOLDS:
                raise InputError(f"{root}: {layout.name} is cross-validated; choose a --fold from 1 to {FOLDS}")
            tested = [index * FOLDS // len(samples) + 1 == fold for index in range(len(samples))]
            samples = [sample for sample, test in zip(samples, tested, strict=True) if test == (split == "test")]
    if not samples:
        raise InputError(f"{root}: holds no annotated photos" + (f" in its {split} split" if layout else ""))
    return samples


def hold_back(samples: list[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    """Split into the photos to train on and a `share` to validate on. The choice is random, and always the same."""
    count = max(1, round(share * len(samples))) if share else 0
    if count >= len(samples):
        raise InputError(f"holding back {count} of {len(samples)} photos leaves none to train on; lower --holdout")
    order = np.random.RandomState(0).permutation(len(samples))  # This generator never changes between releases.
    return [samples[index] for index in sorted(order[count:])], [samples[index] for index in sorted(order[:count])]


def _layout_of(folder: Path) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.matches(folder)), None)


def _recognise(path: Path) -> tuple[Path, Layout | None]:
    """The dataset's root and its public layout, which is None for a user's own files."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.is_file():
        return path, None
    if layout := _layout_of(path):
        return path, layout
    # Archives often unpack into a folder of their own.
    inner = [child for child in sorted(path.iterdir()) if not is_hidden(child.name) and _layout_of(child)]
    if len(inner) > 1:
        raise InputError(f"{path}: holds several datasets; name one: {', '.join(map(str, inner))}")
    if holds_annotations(path):
        return path, None
    if inner:
        return _recognise(inner[0])
    for parent in path.resolve().parents[:2]:
        if layout := _layout_of(parent):
            raise InputError(f"{path}: is a part of {layout.name}; name the dataset's folder, {parent}")
    names = ", ".join(layout.name for layout in LAYOUTS)
    raise InputError(f"{path}: unknown layout; expected one of {names}, or CSV, COCO or LabelMe annotations")
