"""BatchNorm or a bias, ReLU and a max-pool, in one pass each way."""

import torch
from torch import Tensor

from .. import reference
from . import _checks as check
from ._norms import check_count, update_running_statistics, uses_batch
from ._operator import Operator, empty, floats
from .backend import takes_kernel


def norm_act(x: Tensor, norm: torch.nn.BatchNorm2d | Tensor, pool: bool = False) -> Tensor:
    """`relu(norm(x))`, then with `pool` a 2×2 max-pool that keeps an odd last row or column.

    `norm` is an affine `BatchNorm2d`, whose mode is followed and whose running statistics are updated, or a
    bias (C,).
    """
    check.maps("x", x)
    channels = (x.size(1),)
    if isinstance(norm, Tensor):
        check.shaped("norm", norm, channels, x)
        tensors = x, None, norm, None, None
        return _operator(tensors, 0.0, pool)[0] if takes_kernel(x) else reference.norm_act(*tensors, 0.0, pool)
    if not isinstance(norm, torch.nn.BatchNorm2d):
        raise TypeError(f"norm must be a BatchNorm2d or a bias, got {type(norm).__name__}")
    check.shaped("norm.weight", norm.weight, channels, x)
    if not takes_kernel(x):
        return reference.activate(norm(x), pool)
    if not uses_batch(norm):
        return _operator((x, norm.weight, norm.bias, norm.running_mean, norm.running_var), norm.eps, pool)[0]
    check_count(x.numel() // x.size(1), x.shape)
    y, statistics = _operator((x, norm.weight, norm.bias, None, None), norm.eps, pool)
    update_running_statistics([norm], statistics)
    return y


def _fake(
    x: Tensor, weight: Tensor | None, bias: Tensor, mean: Tensor | None, var: Tensor | None, eps: float, pool: bool
) -> list[Tensor]:
    n, channels, height, width = x.shape
    y = empty(x, (n, channels, (height + 1) // 2, (width + 1) // 2) if pool else None)
    return [y, floats(x, 3, channels if weight is not None and mean is None else 0)]


_operator = Operator("norm_act", 5, reference.norm_act, _fake, shown=1)
