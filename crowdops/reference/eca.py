"""Efficient channel attention: each channel is gated by the means of its neighbouring channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._tensors import like, no_autocast


def eca(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with no_autocast(x):
        # Not `mean`, whose backward would fill a whole map in fp32.
        means = x.sum((2, 3), dtype=torch.promote_types(x.dtype, torch.float32)) / (x.size(2) * x.size(3))
        taps, channels = weight.numel(), x.size(1)
        # Not `conv1d`, which may round to TF32.
        neighbours = F.pad(means, (taps // 2, taps // 2))
        logit = sum(neighbours[:, j : j + channels] * w for j, w in enumerate(weight.to(means.dtype).flatten()))
        if bias is not None:
            logit = logit + bias.to(means.dtype).flatten()
        return like(x * logit.sigmoid().to(x.dtype)[:, :, None, None], x)  # type: ignore[union-attr]
