"""The training losses. Each takes density maps (N,1,h,w) and their stride, and is a mean over crops."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

import crowdops

BLOCK_SIDES = (32, 64, 128)  # pixels


def poisson_and_block_counts(pred: Tensor, target: Tensor, stride: int) -> Tensor:
    """The Poisson likelihood, which places the heads, plus absolute count errors at four scales, which MAE scores."""
    error = pred - target
    counts = error.sum((1, 2, 3)).abs().sum()
    for side in BLOCK_SIDES:
        counts = counts + F.avg_pool2d(error, side // stride, ceil_mode=True, divisor_override=1).abs().sum()
    poisson = (pred - target * (pred + 1e-8).log()).sum()
    return (poisson + counts / (len(BLOCK_SIDES) + 1)) / len(pred)


def squared_error(pred: Tensor, target: Tensor, stride: int) -> Tensor:
    return (pred - target).square().sum() / len(pred)


def counting(pred: Tensor, target: Tensor, stride: int) -> Tensor:
    return crowdops.counting_loss(pred, target)


LOSSES: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "poisson": poisson_and_block_counts,
    "squared": squared_error,
    "counting": counting,
}
