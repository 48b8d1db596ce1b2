"""MGANet: a multi-scale guided attention network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import MFG
from ..ops import _checks as check
from ..ops.norm_act import norm_act
from ..reference._tensors import no_autocast
from . import _parts as parts
from .base import DensityModel

CONV3_3, CONV4_3 = 6, 9  # positions in the trunk


def _repeat(coarse: Tensor, factor: int, fine: Tensor) -> Tensor:
    """Nearest-neighbour upsampling, cut to the size of `fine`, whose odd edge fills only part of a cell."""
    height, width = fine.shape[2:]
    if torch.compiler.is_compiling():  # a cut would tie the graph to even or to odd sizes
        rows, columns = (torch.arange(size, device=coarse.device) // factor for size in (height, width))
        return coarse.index_select(2, rows).index_select(3, columns)
    with no_autocast(coarse):  # which would upsample in fp32
        repeated = F.interpolate(coarse, scale_factor=factor)
    return repeated if repeated.shape[2:] == (height, width) else repeated[:, :, :height, :width]


def _spread(density: Tensor, factor: int, fine: Tensor) -> Tensor:
    """Shares each cell of `density` among the cells of `fine` that it covers, which keeps the sum."""

    def covered(dim: int) -> Tensor:
        first = torch.arange(density.size(dim), device=density.device) * factor
        return (fine.size(dim) - first).clamp(max=factor)

    return _repeat(density / (covered(2)[:, None] * covered(3)), factor, fine)


class UEB(nn.Module):
    """A top-down step: `fine + conv1x1(upsample(coarse))`, convolving first, where the map is small."""

    def __init__(self, fine: int, coarse: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(coarse, fine, 1)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return fine + _repeat(self.conv(coarse), 2, fine)


class MGANet(DensityModel):
    """VGG16's conv3_3, conv4_3 and conv5_3, fused top-down, each through an `MFG`; the three maps are added.

    Args:
        width: a factor on every layer's channels.
        levels: rounds of top-down fusion: 0, 1 or 2.
        softplus: keeps the density positive; the paper has none.
    """

    stride = 4

    def __init__(
        self,
        width: float = 1.0,
        levels: int = 2,
        spatial_attention: bool = True,
        channel_attention: bool = True,
        softplus: bool = True,
    ) -> None:
        attentions = {"spatial_attention": spatial_attention, "channel_attention": channel_attention}
        super().__init__(width=width, levels=levels, **attentions, softplus=softplus)
        self.levels = check.integer("levels", levels, 0, 2)
        c3, c4, c5 = (parts.scaled(channels, width) for channels in (256, 512, 512))
        self.trunk = parts.trunk(13, width, norm=False, pools=(1, 3))  # the later two follow a tap
        self.fuse = nn.ModuleList(UEB(*pair) for pair in [(c3, c4), (c4, c5), (c3, c4)][: (0, 2, 3)[levels]])
        self.heads = nn.ModuleList(MFG(channels, **attentions) for channels in (c3, c4, c5))
        self.softplus = softplus
        for conv in (*self.fuse.modules(), *self.heads.modules()):
            if isinstance(conv, nn.Conv2d):
                parts.reset_new_layer(conv)
        parts.reset_new_layer(self.last_layer(), parts.SOFTPLUS_BIAS if softplus else 0.0)  # type: ignore[arg-type]

    def last_layer(self) -> nn.Module:
        return self.get_submodule("heads.0.density")

    def forward(self, images: Tensor) -> Tensor:
        x, taps = parts.begin(images), []
        for i, layer in enumerate(self.trunk):
            x = layer(x)
            if i in (CONV3_3, CONV4_3):
                taps.append(x)
                x = norm_act(x, x.new_zeros(x.size(1)), pool=True)  # after a ReLU, only a pool, but one without indices
        (f3, f4), f5 = taps, x
        if self.levels > 0:
            f3, f4 = self.fuse[0](f3, f4), self.fuse[1](f4, f5)
        if self.levels > 1:
            f3 = self.fuse[2](f3, f4)
        d3, d4, d5 = (head(features) for head, features in zip(self.heads, (f3, f4, f5), strict=True))
        return parts.end(d3 + _spread(d4, 2, d3) + _spread(d5, 4, d3), self.softplus)
