"""What the three networks share: the VGG16 trunk, and how they begin and end."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import ConvNormAct, NDConv2d
from ..ops import _checks as check

VGG16 = (64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512)
SOFTPLUS_BIAS = -2.0


def scaled(channels: int, width: float) -> int:
    """`channels` × `width`, to a multiple of 8, which keeps every pixel 16-byte aligned."""
    return max(8, round(channels * check.real("width", width) / 8) * 8)


def layer(
    before: int, after: int, *, norm: bool, dilation: int = 1, pool: bool = False, deformable: bool = False
) -> ConvNormAct:
    conv = (NDConv2d if deformable else nn.Conv2d)(before, after, 3, padding=dilation, dilation=dilation, bias=not norm)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return ConvNormAct(conv, nn.BatchNorm2d(after) if norm else None, pool)


def trunk(depth: int, width: float, *, norm: bool, pools: tuple[int, ...] = (1, 3, 6)) -> nn.Sequential:
    """The first `depth` convolutions of VGG16, with a max-pool after those in `pools`."""
    widths = [3] + [scaled(channels, width) for channels in VGG16[:depth]]
    return nn.Sequential(*(layer(widths[i], widths[i + 1], norm=norm, pool=i in pools) for i in range(depth)))


def head(channels: int, softplus: bool) -> nn.Conv2d:
    conv = nn.Conv2d(channels, 1, 1)
    reset_new_layer(conv, SOFTPLUS_BIAS if softplus else 0.0)
    return conv


def reset_new_layer(conv: nn.Conv2d, bias: float = 0.0) -> None:
    assert conv.bias is not None
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.constant_(conv.bias, bias)


def begin(images: Tensor) -> Tensor:
    """The images in channels_last, in which cuDNN, oneDNN and our kernels are fastest."""
    check.maps("images", images)
    if images.size(1) != 3:
        raise ValueError(f"images must have shape (N, 3, H, W), got {tuple(images.shape)}")
    if torch._C._are_functorch_transforms_active():
        return images
    return images.contiguous(memory_format=torch.channels_last)


def end(density: Tensor, softplus: bool) -> Tensor:
    return F.softplus(density) if softplus else density
