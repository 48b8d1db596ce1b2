"""Random training batches. Threads cut the crops; colours and density maps are computed on the model's device.

A batch depends only on the seed, the process's rank and the step, so a resumed run sees what an unbroken one would.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import crowdops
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
    the crop's pixels; None takes the one that is usual for the dataset.
    """

    crop: int
    zoom: float
    colour: bool
    sigma: float | None


@dataclass(frozen=True)
class Batch:
    """Crops on the CPU: uint8 `pixels` (N,S,S,3), `tones` (N,3) as gamma, brightness and greyness, and `heads` (P,3)
    as x, y and sigma, of which each crop has its entry in `counts`. `inside` (N,S,S) marks the annotated pixels."""

    pixels: Tensor
    tones: Tensor
    heads: Tensor
    counts: list[int]
    inside: Tensor | None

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
    pixels: Image.Image | None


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

    def batch(self, first: int, size: int, pin_memory: bool = False) -> Batch:
        """Crops number `first` to `first + size` of the run."""
        pixels, tones, heads, masks = zip(*(self._crop(index) for index in range(first, first + size)), strict=True)

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).pin_memory() if pin_memory else torch.from_numpy(array)

        inside = None
        if any(mask is not None for mask in masks):
            everywhere = np.ones(pixels[0].shape[:2], dtype=bool)
            inside = tensor(np.stack([everywhere if mask is None else mask for mask in masks]))
        counts = [len(points) for points in heads]
        return Batch(tensor(np.stack(pixels)), tensor(np.stack(tones)), tensor(np.concatenate(heads)), counts, inside)

    def heads_per_pixel(self) -> float:
        """The mean density of the photos at the model's scale, each weighed as often as it is drawn."""
        means = [np.mean([len(photo.heads) / self._area(photo) for photo in photos]) for photos in self._datasets]
        return float(np.mean(means))

    def first_photos(self, most: int, pixels: float) -> list[Sample]:
        """The first photos that are drawn, up to one pass, `most` of them, or `pixels` at the model's scale."""
        photos = [self._choose(index) for index in range(min(most, sum(map(len, self._datasets))))]
        areas = itertools.accumulate(map(self._area, photos))
        return [photo.sample for photo, area in zip(photos, areas, strict=True) if area <= pixels]

    def _area(self, photo: _Photo) -> int:
        return math.prod(self.settings.input_size(photo.size))

    def _load(self, sample: Sample) -> _Photo:
        image = read_image(sample.image)
        size = image.height, image.width
        image = resize(image, self.settings.input_size(size))
        points = (sample.heads(size) * (image.width / size[1], image.height / size[0])).astype(np.float32)
        points = points.clip(0, np.array(image.size, dtype=np.float32) - 0.01)
        fixed = self.augmentation.sigma or sample.sigma
        sigmas = np.full(len(points), fixed) if fixed else crowdops.adaptive_sigma(torch.from_numpy(points)).numpy()
        return _Photo(sample, size, np.column_stack([points, sigmas]).astype(np.float32), image)

    def _choose(self, index: int) -> _Photo:
        turn, which = divmod(index, len(self._datasets))
        photos = self._datasets[which]
        epoch, position = divmod(turn, len(photos))
        return photos[np.random.default_rng([self.seed, 1, which, epoch]).permutation(len(photos))[position]]

    def _crop(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
        random, options, photo = np.random.default_rng([self.seed, 0, index]), self.augmentation, self._choose(index)
        image = photo.pixels or self._load(photo.sample).pixels
        assert image is not None
        zoom = options.zoom ** random.uniform(-1, 1)
        extent = np.minimum(options.crop / zoom, image.size)
        size = np.maximum(1, np.rint(extent * zoom)).astype(int)
        # A window that overhangs the photo is pushed back in, so that borders are seen about as often as the middle.
        room = np.array(image.size) - extent
        corner = np.floor(random.uniform(-extent / 4, room + extent / 4).clip(0, room))
        flip = random.random() < 0.5

        def cut(source: Image.Image) -> np.ndarray:
            crop = source.resize(tuple(size), Image.Resampling.BILINEAR, (*corner, *(corner + extent)))
            pixels = np.asarray(crop.crop((0, 0, options.crop, options.crop)))  # Pads a small photo with black.
            return pixels[:, ::-1] if flip else pixels

        heads = photo.heads[((photo.heads[:, :2] >= corner) & (photo.heads[:, :2] < corner + extent)).all(axis=1)]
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
        return cut(image), np.array(tones, dtype=np.float32), heads, inside
