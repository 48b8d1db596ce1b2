"""NDConv in one operator: the offsets' convolution, `tanh`, the deformable convolution and NDloss."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import reference
from ..reference.nd_loss import FORMS
from . import _checks as check
from ._operator import Operator, empty, floats
from .backend import takes_kernel
from .deform_conv2d import check_convolution, output_size, workspace

NO_LOSS = -1


def nd_conv2d(
    input: Tensor,
    offset_weight: Tensor,
    offset_bias: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    form: str | None = "parallelogram",
) -> tuple[Tensor, Tensor]:
    """`deform_conv2d(input, offset, weight, ...)` and `nd_loss(offset, form)` for `offset = tanh(conv2d(input, ...))`.

    Both convolutions are 3×3 and share stride, padding and dilation. With `form=None` the loss is zero.
    """
    geometry, _ = check_convolution(input, weight, bias, stride, padding, dilation)
    check.shaped("weight", weight, (weight.size(0), input.size(1), 3, 3), input)
    check.shaped("offset_weight", offset_weight, (18, input.size(1), 3, 3), input)
    check.shaped("offset_bias", offset_bias, (18,), input)
    index = NO_LOSS if form is None else check.choice("form", form, FORMS)
    tensors = check.convolved(input, weight), offset_weight, offset_bias, weight, bias
    if not takes_kernel(input):
        return reference.nd_conv2d(*tensors, *geometry, form)
    y, loss = _operator(tensors, *geometry, index, *workspace())
    return y, loss


def _reference(*arguments: Any) -> tuple[Tensor, Tensor]:
    *common, form, _, _ = arguments
    return reference.nd_conv2d(*common, None if form == NO_LOSS else FORMS[form])  # type: ignore[call-arg]


def _fake(input: Tensor, _weight: Tensor, _bias: Tensor, weight: Tensor, _: object, *options: Any) -> list[Tensor]:
    batch, size = input.size(0), output_size(input, weight, *options[:3])
    return [empty(input, (batch, weight.size(0), *size)), floats(input), floats(input, batch, *size, 18)]


_operator = Operator("nd_conv2d", 5, _reference, _fake, results=2)
