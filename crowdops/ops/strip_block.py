"""The whole strip pooling block in one operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..reference._tensors import no_autocast
from ..reference.strip_block import LAYERS
from . import _checks as check
from ._norms import check_count, update_running_statistics, uses_batch
from ._operator import Operator, empty, floats
from .backend import takes_kernel

LARGEST_POOL = 1024


def strip_block(x: Tensor, layers: Sequence[Any], pool_size: Sequence[int] = (20, 12)) -> Tensor:
    """The block of `crowdops.nn.StripPooling` on x (N, C, H, W).

    `layers` are its ten `Sequential(Conv2d, BatchNorm2d)`, conv1_1 to conv3. The kernels read their tensors and
    do not call them; the norms are affine, and agree in mode, `eps` and `momentum`.
    """
    check.maps("x", x)
    if len(layers) != len(LAYERS):
        raise ValueError(f"layers must be the {len(LAYERS)} pairs {', '.join(LAYERS)}, got {len(layers)}")
    convs, norms = zip(*layers, strict=True)
    weights = [conv.weight for conv in convs]
    check.shaped("conv1_1's weight", weights[0], (weights[0].size(0), x.size(1), 1, 1), x)
    bins = check.pair("pool_size", pool_size, 1)
    check.integer("pool_size", max(bins), 1, LARGEST_POOL)
    if not takes_kernel(x):
        return reference.strip_block(x, layers, bins)

    tensors = [check.convolved(x, weights[0]), *weights, *[n.weight for n in norms], *[n.bias for n in norms]]
    if uses_batch(norms[0]):
        for values in (x.size(2), x.size(3), min(bins)):
            check_count(x.size(0) * values, x.shape)
    else:
        tensors += [n.running_mean for n in norms] + [n.running_var for n in norms]
    y, statistics = _operator(tensors, bins, norms[0].eps)
    update_running_statistics(norms, statistics)
    return y.to(x.dtype)  # under autocast, as the sum with the shortcut would be


def _reference(tensors: list[Tensor], pool_size: Sequence[int], eps: float) -> Tensor:
    def layer(weight: Tensor, scale: Tensor, shift: Tensor, *running: Tensor) -> Callable[[Tensor], Tensor]:
        def apply(x: Tensor) -> Tensor:
            y = F.conv2d(x, weight.to(x.dtype), padding=(weight.size(2) // 2, weight.size(3) // 2))
            mean, var = running or (None, None)
            return F.batch_norm(y, mean, var, scale, shift, training=not running, eps=eps)

        return apply

    layers = [layer(*tensors[1 + i :: len(LAYERS)]) for i in range(len(LAYERS))]
    with no_autocast(tensors[0]):
        return reference.strip_block(tensors[0], layers, pool_size)


def _fake(tensors: list[Tensor], pool_size: Sequence[int], eps: float) -> list[Tensor]:
    """The result, the statistics, and the maps of `Kept` in csrc/strip_block/block.h."""
    x = tensors[0]
    n, channels, height, width = x.shape
    inner = tensors[1].size(0)
    statistics = floats(x, 3, 9 * inner + channels if len(tensors) == 1 + 3 * len(LAYERS) else 0)
    full, pooled = (height, width), [(pool_size[0],) * 2, (pool_size[1],) * 2, (1, width), (height, 1)]
    shapes = [(2 * inner, *full)] + [(inner, *size) for size in [full] * 7 + pooled * 2]
    inside = [torch.empty(n, *s, dtype=x.dtype, device=x.device, memory_format=torch.channels_last) for s in shapes]
    return [empty(x), statistics, *inside, empty(x, (n, 2 * inner, *full)), empty(x)]


_operator = Operator("strip_block", None, _reference, _fake, shown=1, keeps_results=True)
