"""NDConv: a convolution predicts the offsets, `tanh` bounds them, and a deformable convolution uses them."""

import torch.nn.functional as F
from torch import Tensor

from ._tensors import no_autocast, widen
from .deform_conv2d import Pair, deform_conv2d
from .nd_loss import nd_loss


def nd_conv2d(
    input: Tensor,
    offset_weight: Tensor,
    offset_bias: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    form: str | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the summed NDloss of the offsets (zero where `form` is None)."""
    with no_autocast(input):
        x = widen(input)
        filters = offset_weight.to(input.dtype).to(x.dtype)
        offset = F.conv2d(x, filters, offset_bias.to(x.dtype), stride, padding, dilation).tanh()
    y = deform_conv2d(input, offset, weight, bias, None, stride, padding, dilation)
    return y, nd_loss(offset, form, "sum") if form else offset.new_zeros(())
