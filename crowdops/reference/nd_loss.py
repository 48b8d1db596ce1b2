"""NDloss: how far the nine taps of a deformable convolution are from a regular arrangement."""

import torch
from torch import Tensor

from ._tensors import no_autocast, widen

FORMS = ("printed", "parallelogram", "collinear")


def nd_loss(offset: Tensor, form: str, reduction: str) -> Tensor:
    d1, d2, d3, d4, d5, d6, d7, d8, d9 = widen(offset).split(2, 1)  # the taps by rows, each as (dy, dx)
    if form == "collinear":
        lines = ((d2, d5, d8), (d4, d5, d6), (d1, d4, d7), (d1, d2, d3), (d3, d6, d9), (d7, d8, d9))
        terms = [first + last - 2 * middle.detach() for first, middle, last in lines]
    else:
        y, x = slice(0, 1), slice(1, 2)
        terms = [d4[:, x] + d6[:, x], d4[:, y], d6[:, y], d2[:, y] + d8[:, y], d2[:, x], d8[:, x]]
        for side, end, corner in ((d4, d2, d1), (d6, d2, d3), (d4, d8, d7), (d6, d8, d9)):
            terms.append(side + end - d5 - corner if form == "parallelogram" else side + end - d5)
    with no_autocast(offset):
        loss = torch.cat([d5, *terms], 1).square().sum(1)
        return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()
