"""From one photo to its density map, tile by tile. `model.count`, `crowdops count` and `crowdops eval` all end here."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product
from math import ceil

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from crowdops.data.images import ImageLike, read_image, resize
from crowdops.data.region import Region
from crowdops.models.base import CountSettings, DensityModel

# Small tiles go through the model together: as many as suit a CPU's cache, or keep a GPU busy.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 384**2, 1024**2


@dataclass(frozen=True)
class Count:
    """People in one photo.

    Attributes:
        density: people per cell, (h,w) in fp32 on the CPU.
        size: the photo's (height, width).
        cell: a cell's (height, width) in the photo's pixels. The last row and column may reach beyond the photo.
    """

    density: Tensor
    size: tuple[int, int]
    cell: tuple[float, float]

    @property
    def count(self) -> float:
        return self.density.sum(dtype=torch.float64).item()

    def __repr__(self) -> str:
        return f"Count(count={self.count:.1f}, density={tuple(self.density.shape)}, size={self.size})"


@dataclass(frozen=True)
class Prepared:
    """A photo as a model takes it: uint8 `pixels` (H,W,3), and each cell's share that lies in the region."""

    pixels: Tensor
    size: tuple[int, int]
    cell: tuple[float, float]
    coverage: Tensor | None

    def result(self, density: Tensor) -> Count:
        """The count, given the model's `density` for the whole photo, on the CPU."""
        return Count(density if self.coverage is None else density * self.coverage, self.size, self.cell)


def prepare(image: Image.Image, model: DensityModel, region: Region | None = None) -> Prepared:
    """The CPU's part of a count, which may run on another thread than the model."""
    size = image.height, image.width
    input_size = model.settings.input_size(size)
    coverage = None
    if region is not None:
        coverage = torch.from_numpy(np.array(resize(region.draw(size), input_size).reduce(model.stride))) / 255
    pixels = torch.from_numpy(np.array(resize(image, input_size)))
    cell = model.stride * size[0] / input_size[0], model.stride * size[1] / input_size[1]
    return Prepared(pixels.pin_memory() if next(model.parameters()).is_cuda else pixels, size, cell, coverage)


def tile_spans(length: int, settings: CountSettings) -> list[tuple[slice, slice]]:
    """Cut one axis into (window, own) pixel spans. The own spans cover it once; the windows add the margins.

    The last window moves back to be as long as the others, since a model with global context depends on that length.
    """
    tile, margin = settings.tile, settings.margin
    last = max(0, 16 * ceil((length - tile) / 16))
    starts = [*range(0, last, tile - 2 * margin), last]
    borders = [0, *(start + tile - margin for start in starts[:-1]), length]
    return [
        (slice(start, min(start + tile, length)), slice(*own))
        for start, own in zip(starts, pairwise(borders), strict=True)
    ]


@torch.no_grad()
def tiled_density(photo: Prepared, model: DensityModel, forward: Callable[[Tensor], Tensor]) -> Tensor:
    """Run `forward`, which is `model` in eval mode or a faster stand-in for it, over every tile of `photo`."""
    settings, stride, parameter = model.settings, model.stride, next(model.parameters())

    def cells(span: slice, origin: int = 0) -> slice:
        return slice((span.start - origin) // stride, ceil((span.stop - origin) / stride))

    pixels = photo.pixels.to(parameter.device, non_blocking=parameter.is_cuda)
    height, width = pixels.shape[:2]
    density = torch.empty(ceil(height / stride), ceil(width / stride), dtype=torch.float32, device=parameter.device)
    by_shape = defaultdict(list)
    for (rows, own_rows), (columns, own_columns) in product(tile_spans(height, settings), tile_spans(width, settings)):
        window = pixels[rows, columns]
        source = cells(own_rows, rows.start), cells(own_columns, columns.start)
        by_shape[window.shape].append((window, source, (cells(own_rows), cells(own_columns))))
    size = max(1, (CPU_BATCH_PIXELS if pixels.is_cpu else GPU_BATCH_PIXELS) // settings.tile**2)
    for tiles in by_shape.values():
        for first in range(0, len(tiles), size):
            windows, sources, places = zip(*tiles[first : first + size], strict=True)
            images = settings.normalise(torch.stack(windows).permute(0, 3, 1, 2) / 255)
            for tile, source, place in zip(forward(images.to(parameter.dtype))[:, 0], sources, places, strict=True):
                density[place] = tile[source]
    return density


def count_with_model(model: DensityModel, image: ImageLike, region: Region | None) -> Count:
    """Count in eval mode, and leave each submodule in the mode it had."""
    photo = prepare(read_image(image), model, region)
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        return photo.result(tiled_density(photo, model, model).cpu())
    finally:
        for module in training:
            module.training = True
