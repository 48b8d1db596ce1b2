"""MGANet's two attentions, and the head that joins them."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import reference
from ..ops import _checks as check
from ..ops.mfg_head import mfg_head
from ..reference._tensors import no_autocast
from ._fusing import is_plain, is_plain_conv


class SpatialAttention(nn.Module):
    """`x * sigmoid(conv1x1(x))`, with one gate a pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(check.integer("channels", channels, 1), 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return reference.spatial_attention(x, self.conv(x))


class ChannelAttention(nn.Module):
    """`gamma · softmax(F Fᵀ) F + F` for x as F (C, HW), computed in fp32. `gamma` starts at 0."""

    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        check.maps("x", x)
        return reference.channel_attention(x, self.gamma)


class MFG(nn.Module):
    """Multi-feature guidance: features (N, C, H, W) to a density (N, 1, H, W) in fp32.

    With both attentions it is one fused operator. Without either, the convolution sees the features themselves.
    """

    def __init__(self, channels: int, spatial_attention: bool = True, channel_attention: bool = True) -> None:
        super().__init__()
        self.spatial: Any = SpatialAttention(channels) if spatial_attention else None
        self.channel: Any = ChannelAttention() if channel_attention else None
        self.density: Any = nn.Conv2d(check.integer("channels", channels, 1), 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        spatial, channel, density = self.spatial, self.channel, self.density
        if (
            is_plain(spatial, SpatialAttention)
            and is_plain(channel, ChannelAttention)
            and _is_dot_product(spatial.conv)
            and _is_dot_product(density)
        ):
            return mfg_head(x, spatial.conv.weight, spatial.conv.bias, channel.gamma, density.weight, density.bias)
        attended = [attention(x) for attention in (spatial, channel) if attention is not None] or [x]
        return to_density(density, sum(attended[1:], attended[0]))


def _is_dot_product(conv: Any) -> bool:
    return is_plain_conv(conv, (1, 1), (0, 0)) and conv.out_channels == 1 and conv.bias is not None


def to_density(conv: Any, x: Tensor) -> Tensor:
    """The last convolution of a network, outside autocast: a sum of half-precision cells is no count."""
    weight = getattr(conv, "weight", None)
    with no_autocast(x):
        y = conv(x.to((next(conv.parameters(), x) if weight is None else weight).dtype))
    return y.to(torch.promote_types(y.dtype, torch.float32))
