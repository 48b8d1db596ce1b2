"""What stands between two convolutions of a trunk: BatchNorm or a bias, ReLU, and perhaps a max-pool."""

import torch.nn.functional as F
from torch import Tensor

from ._tensors import like


def activate(x: Tensor, pool: bool) -> Tensor:
    """ReLU and, with `pool`, a 2×2 max-pool that keeps an odd last row or column."""
    return (F.max_pool2d(x, 2, ceil_mode=True) if pool else x).relu()


def norm_act(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    eps: float,
    pool: bool,
) -> Tensor:
    """Without `weight` only the bias is added. Without `mean` and `var` the batch's own statistics are used."""
    if weight is None:
        normed = x + bias.to(x.dtype)[:, None, None]
    else:
        normed = F.batch_norm(x, mean, var, weight, bias, training=mean is None, eps=eps)
    return like(activate(normed, pool), x)
