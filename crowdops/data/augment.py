"""Random training batches. Threads cut the crops; colours and density maps are computed on the model's device.

A batch depends only on the seed, the process's rank and the step, so a resumed run sees what an unbroken one would.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import crowdops
from crowdops.data.errors import InputError
from crowdops.data.focus import Focus
from crowdops.data.images import read_image, resize
from crowdops.data.prefetch import prefetch
from crowdops.data.sample import Sample
from crowdops.models.base import CountSettings

CACHE_BYTES = 2 << 30
GREY_SHARE = 0.1


@dataclass(frozen=True)
class Augmentation:
    """Crops of `crop` pixels, cut at 1/`zoom` to `zoom` times that side and flipped at random.

    `colour` varies gamma and brightness and turns one crop in ten grey. `sigma` is the heads' width in the target, in
    the crop's pixels; None takes the one that is usual for the dataset. `focus` is the share of the crops that is drawn
    in proportion to its heads.
    """

    crop: int
    zoom: float
    colour: bool
    sigma: float | None
    focus: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.focus < 1:
            raise InputError(f"focus must be at least 0 and below 1, so that empty places are seen; got {self.focus}")


@dataclass(frozen=True)
class Batch:
    """Crops on the CPU: uint8 `pixels` (N,S,S,3), `tones` (N,3) as gamma, brightness and greyness, and `heads` (P,3)
    as x, y and sigma, of which each crop has its entry in `counts`. `inside` (N,S,S) marks the annotated pixels, and
    `weights` (N,1,1,1) scales each crop's gradient, to make up for how often its like is drawn."""

    pixels: Tensor
    tones: Tensor
    heads: Tensor
    counts: list[int]
    inside: Tensor | None
    weights: Tensor

    def images(self, settings: CountSettings, device: torch.device) -> Tensor:
        """The normalised input (N,3,S,S), channels last."""
        images = self.pixels.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255
        gamma, brightness, greyness = self.tones.to(device, non_blocking=True).T[..., None, None, None]
        images = images.lerp_(images.mean(1, keepdim=True), greyness).pow_(gamma).mul_(brightness).clamp_(max=1)
        return settings.normalise(images)

    def targets(self, stride: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The density maps, and which of their cells are annotated if not all are."""
        heads = self.heads.to(device, non_blocking=True)
        size = self.pixels.shape[1], self.pixels.shape[2]
        points, sigmas = list(heads[:, :2].split(self.counts)), list(heads[:, 2].split(self.counts))
        target = crowdops.density_map(points, size, sigmas, stride)
        if self.inside is None:
            return target, None
        inside = self.inside.to(device, non_blocking=True)[:, None].float()
        return target, torch.nn.functional.max_pool2d(inside, stride, ceil_mode=True)


@dataclass
class _Photo:
    sample: Sample
    size: tuple[int, int]  # of the file
    heads: np.ndarray  # (P,3): x, y and the usual sigma, at the model's scale
    pixels: Image.Image | None  # as fine as the most enlarged crop needs, if the file is


class _Crop(NamedTuple):
    pixels: np.ndarray
    tones: np.ndarray
    heads: np.ndarray
    inside: np.ndarray | None
    weight: float


class CropSampler:
    """Draws crops from `datasets`, an equal share from each, and from each one's photos in shuffled passes.

    Every photo is decoded once at the start, so that a damaged one stops the run before it begins. As many as fit in
    `cache_bytes` stay in memory.
    """

    def __init__(
        self,
        datasets: Sequence[Sequence[Sample]],
        augmentation: Augmentation,
        settings: CountSettings,
        seed: int,
        workers: int = 1,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self.augmentation, self.settings, self.seed = augmentation, settings, seed
        self._datasets: list[list[_Photo]] = []
        for samples in datasets:
            self._datasets.append([])
            for photo in prefetch(self._load, samples, workers):
                assert photo.pixels is not None
                cache_bytes -= 4 * photo.pixels.width * photo.pixels.height
                if cache_bytes < 0:
                    photo.pixels = None
                self._datasets[-1].append(photo)
        self._foci = [
            Focus([len(photo.heads) / self._area(photo) for photo in photos], augmentation.focus)
            for photos in self._datasets
        ]

    def batch(self, first: int, size: int, pin_memory: bool = False) -> Batch:
        """Crops number `first` to `first + size` of the run."""
        pixels, tones, heads, masks, weights = zip(*map(self._crop, range(first, first + size)), strict=True)

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).pin_memory() if pin_memory else torch.from_numpy(array)

        inside = None
        if any(mask is not None for mask in masks):
            everywhere = np.ones(pixels[0].shape[:2], dtype=bool)
            inside = tensor(np.stack([everywhere if mask is None else mask for mask in masks]))
        counts = [len(points) for points in heads]
        return Batch(
            tensor(np.stack(pixels)),
            tensor(np.stack(tones)),
            tensor(np.concatenate(heads)),
            counts,
            inside,
            tensor(np.array(weights, dtype=np.float32).reshape(-1, 1, 1, 1)),
        )

    def heads_per_pixel(self) -> float:
        """The mean density of the photos at the model's scale, with each dataset weighed alike."""
        return float(np.mean([focus.mean for focus in self._foci]))

    def first_photos(self, most: int, pixels: float) -> list[Sample]:
        """Evenly drawn photos, up to one pass, `most` of them, or `pixels` at the model's scale."""
        places = map(self._place, range(min(most, sum(map(len, self._datasets)))))
        photos = [self._datasets[which][int(place)] for which, place in places]
        areas = itertools.accumulate(map(self._area, photos))
        return [photo.sample for photo, area in zip(photos, areas, strict=True) if area <= pixels]

    def _area(self, photo: _Photo) -> int:
        return math.prod(self.settings.input_size(photo.size))

    def _load(self, sample: Sample) -> _Photo:
        image = read_image(sample.image)
        size = image.height, image.width
        height, width = self.settings.input_size(size)
        points = (sample.heads(size) * (width / size[1], height / size[0])).astype(np.float32)
        points = points.clip(0, np.array([width, height], dtype=np.float32) - 0.01)
        fixed = self.augmentation.sigma or sample.sigma
        sigmas = np.full(len(points), fixed) if fixed else crowdops.adaptive_sigma(torch.from_numpy(points)).numpy()
        # Crops that were enlarged from a shrunken photo would be blurrier than any photo that the model counts.
        zoom = self.augmentation.zoom
        image = resize(image, min(size, (round(height * zoom), round(width * zoom))))
        return _Photo(sample, size, np.column_stack([points, sigmas]).astype(np.float32), image)

    def _place(self, index: int) -> tuple[int, float]:
        """The dataset of a crop, and a place among its photos. The places of one pass lie 1 apart, and are shuffled."""
        turn, which = divmod(index, len(self._datasets))
        epoch, position = divmod(turn, len(self._datasets[which]))
        random = np.random.default_rng([self.seed, 1, which, epoch])
        return which, random.permutation(len(self._datasets[which]))[position] + random.random()

    def _crop(self, index: int) -> _Crop:
        random, options = np.random.default_rng([self.seed, 0, index]), self.augmentation
        which, place = self._place(index)
        focus = self._foci[which]
        number, photo_weight = focus.photo(place)
        photo = self._datasets[which][number]
        image = photo.pixels or self._load(photo.sample).pixels
        assert image is not None
        whole = np.array(self.settings.input_size(photo.size)[::-1])
        zoom = options.zoom ** random.uniform(-1, 1)
        extent = np.minimum(options.crop / zoom, whole)
        size = np.maximum(1, np.rint(extent * zoom)).astype(int)
        # A window that overhangs the photo is pushed back in, so that borders are seen about as often as the middle.
        room = whole - extent
        corners = np.floor(random.uniform(-extent / 4, room + extent / 4, (focus.windows, 2)).clip(0, room))
        (x, y), (left, top), (right, bottom) = photo.heads.T[:2], corners.T[..., None], (corners + extent).T[..., None]
        within = (x >= left) & (x < right) & (y >= top) & (y < bottom)
        window, window_weight = focus.window(within.sum(axis=1) / options.crop**2, random)
        corner, heads = corners[window], photo.heads[within[window]]
        flip = random.random() < 0.5

        def cut(source: Image.Image) -> np.ndarray:
            box = (np.array([corner, corner + extent]) * (source.size / whole)).clip(max=source.size)
            crop = source.resize(tuple(size), Image.Resampling.BILINEAR, tuple(box.flat))
            pixels = np.asarray(crop.crop((0, 0, options.crop, options.crop)))  # Pads a small photo with black.
            return pixels[:, ::-1] if flip else pixels

        heads[:, :2] = (heads[:, :2] - corner) * (size / extent)
        if options.sigma is None:
            heads[:, 2] *= zoom
        if flip:
            heads[:, 0] = options.crop - heads[:, 0]
        tones = [1.0, 1.0, 0.0]
        if options.colour:
            tones = [1.3 ** random.uniform(-1, 1), random.uniform(0.8, 1.2), float(random.random() < GREY_SHARE)]
        inside = None
        if photo.sample.region is not None:
            inside = cut(resize(photo.sample.region.draw(photo.size), (image.height, image.width))) > 127
        return _Crop(cut(image), np.array(tones, dtype=np.float32), heads, inside, photo_weight * window_weight)
