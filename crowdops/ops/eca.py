"""Efficient channel attention."""

from torch import Tensor

from .. import reference
from . import _checks as check
from ._operator import Operator, empty, floats
from .backend import takes_kernel


def eca(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x * sigmoid(conv1d(mean of x over H and W))` along the channels of x (N, C, H, W), padded with zeros.

    `weight` holds an odd number of values and `bias` one. They may be fp32 beside a half-precision x.
    """
    check.maps("x", x)
    check.tensor("weight", weight, x)
    taps = weight.numel()
    if taps % 2 == 0:
        raise ValueError(f"weight must hold an odd number of values, got {taps}")
    check.sized("weight", weight, taps, x)
    if bias is not None:
        check.sized("bias", bias, 1, x)
    if not takes_kernel(x):
        return reference.eca(x, weight, bias)
    return _operator((x, weight, bias))[0]


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    return [empty(x), floats(x, 2, x.size(0), x.size(1))]


_operator = Operator("eca", 3, reference.eca, _fake)
