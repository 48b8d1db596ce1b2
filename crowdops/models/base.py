"""What all density models share: their constructor arguments, their counting settings and `count`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from crowdops.data.errors import InputError

if TYPE_CHECKING:
    from crowdops.data.images import ImageLike
    from crowdops.data.region import Region
    from crowdops.models.counting import Count

LOWEST_START = 1e-4  # people in a cell


@dataclass(frozen=True)
class CountSettings:
    """How a photo becomes a model's input. Checkpoints store these, so that a count can be repeated.

    Attributes:
        mean, std: normalise RGB values in 0..1.
        scale: photos are resized by this factor.
        max_short_side: and then shrunk until their shorter side is at most this long; None for no limit.
        tile: the longest side that goes through the model at once. It bounds the memory of a count.
        margin: context around a tile's own cells, which the model sees but which a neighbouring tile counts.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    scale: float = 1.0
    max_short_side: int | None = None
    tile: int = 1024
    margin: int = 64

    def __post_init__(self) -> None:
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise InputError(f"mean and std need three values each, std positive; got {self.mean} and {self.std}")
        if not (math.isfinite(self.scale) and self.scale > 0):
            raise InputError(f"scale must be a positive number, got {self.scale}")
        if self.max_short_side is not None and self.max_short_side < 1:
            raise InputError(f"max_short_side must be positive or None, got {self.max_short_side}")
        # Tiles start on multiples of 16, the coarsest stride of any trunk, so that they pool the same pixels.
        if self.margin < 0 or self.margin % 16 or self.tile % 16 or self.tile <= 2 * self.margin:
            raise InputError(
                f"tile and margin must be multiples of 16, the tile larger than two margins; "
                f"got tile {self.tile} and margin {self.margin}"
            )

    def input_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) at which the model sees a photo of `size`."""
        scale = self.scale
        if self.max_short_side is not None:
            scale = min(scale, self.max_short_side / min(size))
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))

    def normalise(self, images: Tensor) -> Tensor:
        """Normalise float RGB `images` (N,3,H,W) in 0..1, in place and with no copy from the host."""
        for channel, (mean, std) in enumerate(zip(self.mean, self.std, strict=True)):
            images[:, channel].sub_(mean).div_(std)
        return images


class DensityModel(nn.Module):
    """Maps normalised images (N,3,H,W) to densities (N,1,ceil(H/stride),ceil(W/stride)) whose sums are counts."""

    stride: int
    trunk: nn.Sequential

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.arguments = arguments
        self.settings = CountSettings()

    def last_layer(self) -> nn.Module:
        """The 1×1 convolution whose bias reaches every cell of the density in full."""
        return self.get_submodule("head")

    @torch.no_grad()
    def start_at(self, heads_per_pixel: float) -> None:
        """Set the last layer of an untrained model with a softplus for data of this mean density.

        Its inputs come from a ReLU. If it starts too high, all its weights turn negative, and no cell can then rise
        above its bias. So it starts at half the mean, and with weights of both signs that the first steps cannot flip.
        """
        layer = self.last_layer()
        if not (self.arguments.get("softplus") and isinstance(layer, nn.Conv2d) and layer.bias is not None):
            raise ValueError("start_at needs a model that ends in a convolution with a bias, and a softplus")
        if not 0 <= heads_per_pixel < math.inf:
            raise ValueError(f"heads_per_pixel must be finite and not negative, got {heads_per_pixel}")
        density = max(heads_per_pixel * self.stride**2 / 2, LOWEST_START)
        layer.bias.fill_(density + math.log(-math.expm1(-density)))  # the inverse of a softplus
        layer.weight.fill_(layer.in_channels**-0.5)
        layer.weight[:, ::2].neg_()

    def count(self, image: ImageLike, region: Region | None = None) -> Count:
        """Count the people in a file, PIL image, array or tensor, or in one `region` of it."""
        from crowdops.models.counting import count_with_model  # Pillow stays out of `import crowdops`.

        return count_with_model(self, image, region)
