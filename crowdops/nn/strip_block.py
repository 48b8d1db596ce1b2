"""The strip pooling block as a module."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .. import reference
from ..ops import _checks as check
from ..ops.strip_block import strip_block
from ..reference.strip_block import LAYERS
from ._fusing import is_plain, is_plain_conv, is_plain_norm

KERNELS = ((1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (1, 3), (3, 1), (3, 3), (3, 3), (1, 1))


class StripPooling(nn.Module):
    """The mixed pooling block of Hou et al. (CVPR 2020), with the keys of the published checkpoints."""

    def __init__(self, channels: int, pool_size: tuple[int, int] = (20, 12)) -> None:
        super().__init__()
        inner = check.integer("channels", channels, 4) // 4
        self.pool_size = check.pair("pool_size", pool_size, 1)
        widths = [(channels, inner)] * 2 + [(inner, inner)] * 7 + [(2 * inner, channels)]
        for name, (before, after), (kh, kw) in zip(LAYERS, widths, KERNELS, strict=True):
            conv = nn.Conv2d(before, after, (kh, kw), padding=(kh // 2, kw // 2), bias=False)
            self.add_module(name, nn.Sequential(conv, nn.BatchNorm2d(after)))

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = [self._modules[name] for name in LAYERS]
        if _fusable(layers):
            return strip_block(x, layers, self.pool_size)
        return reference.strip_block(x, layers, self.pool_size)

    def extra_repr(self) -> str:
        return f"pool_size={self.pool_size}"


def _fusable(layers: Sequence[Any]) -> bool:
    first = None
    for layer, (kh, kw) in zip(layers, KERNELS, strict=True):
        if not is_plain(layer, nn.Sequential) or len(layer) != 2:
            return False
        conv, norm = layer
        if not (is_plain_conv(conv, (kh, kw), (kh // 2, kw // 2)) and is_plain_norm(norm) and conv.bias is None):
            return False
        settings = norm.training, norm.track_running_stats, norm.eps, norm.momentum, norm.running_mean is None
        first = first or settings
        if settings != first:
            return False
    return True
