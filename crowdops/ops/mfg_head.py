"""MGANet's attention head in one operator."""

from torch import Tensor

from .. import reference
from . import _checks as check
from ._operator import Operator, floats
from .backend import takes_kernel


def mfg_head(x: Tensor, gate_weight: Tensor, gate_bias: Tensor, gamma: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv1x1(spatial attention + channel attention)` of x (N, C, H, W), as (N, 1, H, W) in fp32.

    `gate_weight` (C values) and `gate_bias` make the spatial gate, `gamma` scales the channel attention, and
    `weight` (C values) and `bias` make the density. They may be fp32 beside a half-precision x.
    """
    check.maps("x", x)
    check.sized("gate_weight", gate_weight, x.size(1), x)
    check.sized("weight", weight, x.size(1), x)
    for name, scalar in (("gate_bias", gate_bias), ("gamma", gamma), ("bias", bias)):
        check.sized(name, scalar, 1, x)
    tensors = x, gate_weight, gate_bias, gamma, weight, bias
    return _operator(tensors)[0] if takes_kernel(x) else reference.mfg_head(*tensors)


def _fake(x: Tensor, *_: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    density, affinity = floats(x, n, 1, height, width), floats(x, n, channels, channels)
    return [density, affinity, floats(x, n, 4, channels), floats(x, 2, n, height, width)]


_operator = Operator("mfg_head", 6, reference.mfg_head, _fake)
