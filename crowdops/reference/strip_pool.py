"""Strip pooling: the mean of every row and of every column."""

from torch import Tensor

from ._tensors import like


def strip_pool(x: Tensor) -> tuple[Tensor, Tensor]:
    return like(x.mean(3, keepdim=True), x), like(x.mean(2, keepdim=True), x)
