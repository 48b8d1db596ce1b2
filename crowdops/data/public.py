"""The public crowd datasets, each in the layout in which it is downloaded."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from crowdops.data.errors import InputError, reading
from crowdops.data.images import list_files
from crowdops.data.matfiles import read_mat, read_mat_points
from crowdops.data.region import Region
from crowdops.data.sample import Sample, as_points

MALL_TRAINING_FRAMES = 800


@dataclass(frozen=True)
class Layout:
    """A dataset, recognised by any of the glob patterns `marks`. The last of `splits` is the scored one."""

    name: str
    marks: tuple[str, ...]
    splits: tuple[str, ...]
    read: Callable[[Path, str], Iterator[Sample]]
    cross_validated: bool = False

    def matches(self, root: Path) -> bool:
        return any(any(root.glob(mark)) for mark in self.marks)


def _photos(folder: Path, prefix: str = "", recursive: bool = False) -> list[Path]:
    """The images that are named `prefix` and a number. Others, such as `IMG_1 (copy).jpg`, are strays."""
    images = list_files(folder, recursive=recursive)
    return [image for image in images if image.stem.startswith(prefix) and image.stem[len(prefix) :].isdecimal()]


def _first_existing(*paths: Path) -> Path:
    return next((path for path in paths if path.exists()), paths[0])


def _shanghaitech(root: Path, split: str) -> Iterator[Sample]:
    folder = root / f"{split}_data"
    labels = _first_existing(folder / "ground-truth", folder / "ground_truth")
    sigma = 15.0 if "part_b" in root.resolve().name.lower() else None
    for image in _photos(folder / "images", "IMG_"):
        source = labels / f"GT_{image.stem}.mat"
        yield Sample(image, read_mat_points(source, "image_info", "location"), source, sigma=sigma)


def _ucf(images: list[Path]) -> Iterator[Sample]:
    for image in images:
        source = image.with_name(f"{image.stem}_ann.mat")
        yield Sample(image, read_mat_points(source, "annPoints"), source)


def _ucf_cc_50(root: Path, split: str) -> Iterator[Sample]:
    return _ucf(_photos(root))


def _ucf_qnrf(root: Path, split: str) -> Iterator[Sample]:
    return _ucf(_photos(root / split.capitalize(), "img_"))


def _worldexpo(root: Path, split: str) -> Iterator[Sample]:
    @cache
    def region_of(scene: str) -> Region:
        path = root / f"{split}_label" / scene / "roi.mat"
        with reading(path, "region file"):
            roi = read_mat(path)
            return Region.polygon(np.stack([roi[f"maskVertices{axis}Coordinates"] for axis in "XY"], axis=1))

    for image in list_files(root / f"{split}_frame", recursive=True):
        scene = image.name[:6]
        if scene.isdecimal():
            source = root / f"{split}_label" / scene / f"{image.stem}.mat"
            yield Sample(image, read_mat_points(source, "point_position"), source, region_of(scene), scene, sigma=3.0)


def _smartcity(root: Path, split: str) -> Iterator[Sample]:
    for image in _photos(root / "images"):
        source = image.with_suffix(".mat")
        yield Sample(image, read_mat_points(source, "loc"), source)


def _nwpu(root: Path, split: str) -> Iterator[Sample]:
    listing = root / f"{split}.txt"
    with reading(listing, "list of images"):
        names = [line.split()[0] for line in listing.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    # The images are published in five archives, images_part1 to images_part5.
    folders = filter(Path.is_dir, root.glob("images*"))
    images = {int(image.stem): image for folder in folders for image in _photos(folder, recursive=True)}
    for name in names:
        if not name.isdecimal() or int(name) not in images:
            raise InputError(f"{listing}: there is no image {name} in {root / 'images'}")
        image = images[int(name)]
        source = _first_existing(root / "mats" / f"{image.stem}.mat", root / "jsons" / f"{image.stem}.json")
        with reading(source, "annotation file"):
            if source.suffix == ".json":
                points = as_points(json.loads(source.read_bytes())["points"])
            else:
                points = read_mat_points(source, "annPoints")
        yield Sample(image, points, source)


def _jhu(root: Path, split: str) -> Iterator[Sample]:
    for image in _photos(root / split / "images"):
        source = root / split / "gt" / f"{image.stem}.txt"
        with reading(source, "annotation file"):
            lines = source.read_text(encoding="utf-8-sig").splitlines()
            points = as_points([line.split()[:2] for line in lines if line.strip()])
        yield Sample(image, points, source)


def _mall(root: Path, split: str) -> Iterator[Sample]:
    source, roi = root / "mall_gt.mat", root / "perspective_roi.mat"
    with reading(roi, "region file"):
        region = Region.mask(read_mat(roi)["roi"]["mask"]) if roi.exists() else None
    with reading(source, "annotation file"):
        frames = [as_points(frame["loc"]) for frame in read_mat(source)["frame"]]
    for image in _photos(root / "frames", "seq_"):
        number = int(image.stem.removeprefix("seq_"))
        if not 1 <= number <= len(frames):
            raise InputError(f"{source}: has {len(frames)} frames, and so none for {image.name}")
        if (number <= MALL_TRAINING_FRAMES) == (split == "train"):
            yield Sample(image, frames[number - 1], source, region)


LAYOUTS = (
    Layout("ShanghaiTech", ("t*_data/images",), ("train", "test"), _shanghaitech),
    Layout("UCF-QNRF", ("Train/img_*_ann.mat", "Test/img_*_ann.mat"), ("train", "test"), _ucf_qnrf),
    Layout("UCF_CC_50", ("[0-9]*_ann.mat",), ("train", "test"), _ucf_cc_50, cross_validated=True),
    Layout("WorldExpo'10", ("train_frame", "test_frame"), ("train", "test"), _worldexpo),
    Layout("NWPU-Crowd", ("mats/[0-9]*.mat", "jsons/[0-9]*.json"), ("train", "val"), _nwpu),
    Layout("JHU-Crowd++", ("train/gt", "val/gt", "test/gt"), ("train", "val", "test"), _jhu),
    Layout("Mall", ("mall_gt.mat",), ("train", "test"), _mall),
    Layout("SmartCity", ("images/[0-9]*.mat",), ("test",), _smartcity),
)
