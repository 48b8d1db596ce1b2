"""One layer of a trunk."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference
from ..ops.backend import takes_kernel
from ..ops.norm_act import norm_act
from ._fusing import is_plain, is_plain_norm


class ConvNormAct(nn.Module):
    """`conv`, then `norm` if there is one, ReLU, and with `pool` a 2×2 max-pool that keeps odd edges.

    All that follows the convolution, a `Conv2d`'s bias included, is one fused operator.
    """

    def __init__(self, conv: nn.Module, norm: nn.Module | None = None, pool: bool = False) -> None:
        super().__init__()
        self.conv: Any = conv
        self.norm: Any = norm
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        if norm is not None:
            y = conv(x)
            return norm_act(y, norm, self.pool) if is_plain_norm(norm) else reference.activate(norm(y), self.pool)
        ordinary = is_plain(conv, nn.Conv2d) and conv.bias is not None and conv.padding_mode == "zeros"
        if ordinary and x.dim() == 4 and takes_kernel(x):
            y = F.conv2d(x, conv.weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)
            return norm_act(y, conv.bias, self.pool)
        return reference.activate(conv(x), self.pool)

    def extra_repr(self) -> str:
        return f"pool={self.pool}"
