"""The mixed pooling block of strip pooling (Hou, Zhang, Cheng and Feng, CVPR 2020)."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ._tensors import like, no_autocast, widen
from .strip_pool import strip_pool

# The ten convolution + norm pairs under their published names, in the order that every list of them follows.
LAYERS = ("conv1_1", "conv1_2", "conv2_0", "conv2_1", "conv2_2", "conv2_3", "conv2_4", "conv2_5", "conv2_6", "conv3")


def strip_block(x: Tensor, layers: Sequence[Callable[[Tensor], Tensor]], pool_size: Sequence[int]) -> Tensor:
    """`layers` are the convolution + norm pairs of `LAYERS`."""
    to_a, to_b, local, fine, coarse, across, down, from_a, from_b, merge = layers

    def up(small: Tensor) -> Tensor:
        return F.interpolate(small, x.shape[2:], mode="bilinear", align_corners=True)

    a = to_a(x).relu()
    a = (local(a) + up(fine(_average(a, pool_size[0]))) + up(coarse(_average(a, pool_size[1])))).relu_()
    rows, columns = _strips(to_b(x).relu())
    b = (across(columns) + down(rows)).relu_()  # upsampling a strip only repeats it
    y = (x + merge(torch.cat([from_a(a).relu(), from_b(b).relu()], 1))).relu_()
    return like(y, x)


def _pools_adaptively(x: Tensor) -> bool:
    """An exported adaptive pool keeps the bins of the traced size, and MPS refuses uneven bins."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or x.is_mps)


def _strips(x: Tensor) -> tuple[Tensor, Tensor]:
    if _pools_adaptively(x):  # unlike a mean's, its gradient keeps channels_last
        return F.adaptive_avg_pool2d(x, (None, 1)), F.adaptive_avg_pool2d(x, (1, None))
    return strip_pool(x)


def _average(x: Tensor, bins: int) -> Tensor:
    if _pools_adaptively(x):
        return F.adaptive_avg_pool2d(x, bins)
    with no_autocast(x):
        wide = widen(x)
        return (_bin_matrix(wide, 2, bins) @ wide @ _bin_matrix(wide, 3, bins).t()).to(x.dtype)


def _bin_matrix(x: Tensor, dim: int, bins: int) -> Tensor:
    size = x.size(dim)
    i, at = torch.arange(bins, device=x.device)[:, None], torch.arange(size, device=x.device)
    inside = (((at + 1) * bins > i * size) & (at * bins < (i + 1) * size)).to(x.dtype)
    return inside / inside.sum(1, keepdim=True)
