"""Strip pooling."""

from torch import Tensor

from .. import reference
from . import _checks as check
from ._operator import Operator, empty
from .backend import takes_kernel


def strip_pool(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each row (N, C, H, 1) and of each column (N, C, 1, W) of x (N, C, H, W)."""
    check.maps("x", x)
    if not takes_kernel(x):
        return reference.strip_pool(x)
    rows, columns = _operator((x,))
    return rows, columns


def _fake(x: Tensor) -> list[Tensor]:
    batch, channels, height, width = x.shape
    return [empty(x, (batch, channels, height, 1)), empty(x, (batch, channels, 1, width))]


_operator = Operator("strip_pool", 1, reference.strip_pool, _fake, results=2)
