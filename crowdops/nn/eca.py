"""Efficient channel attention as a module."""

import math
from typing import Any

from torch import Tensor, nn

from ..ops import _checks as check
from ..ops.eca import eca
from ._fusing import is_plain_conv


class ECA(nn.Module):
    """Efficient channel attention (Wang et al., CVPR 2020), with the published key `conv.weight`.

    `kernel_size` is odd, and by default follows from `channels` as in the paper.
    """

    def __init__(self, channels: int, kernel_size: int | None = None, *, bias: bool = False) -> None:
        super().__init__()
        check.integer("channels", channels, 1)
        if kernel_size is None:
            kernel_size = int((math.log2(channels) + 1) / 2) | 1
        if check.integer("kernel_size", kernel_size, 1) % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size}")
        self.conv: Any = nn.Conv1d(1, 1, kernel_size, padding=kernel_size // 2, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        taps = getattr(conv, "kernel_size", (0,))[0]
        if is_plain_conv(conv, (taps,), (taps // 2,), (1,), (1,)):
            return eca(x, conv.weight, conv.bias)
        return x * conv(x.mean((2, 3)).unsqueeze(1)).sigmoid()[:, 0, :, None, None]
