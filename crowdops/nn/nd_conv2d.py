"""NDConv: a deformable convolution that predicts its own bounded offsets."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops import _checks as check
from ..ops.deform_conv2d import deform_conv2d
from ..ops.nd_conv2d import nd_conv2d
from ..ops.nd_loss import nd_loss
from ..reference._tensors import widen
from ..reference.nd_loss import FORMS
from ._fusing import is_plain_conv
from ._reentrant import Relay
from .deform_conv2d import reset_like_conv2d


class NDConv2d(nn.Module):
    """Stands in for a 3×3 `Conv2d`, and equals it until `offset_conv` has learnt something.

    `padding` defaults to `dilation`, which keeps the size. `form` is that of the NDloss which
    `collect_nd_loss` gathers.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] = 3,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | None = None,
        dilation: int | tuple[int, int] = 1,
        *,
        bias: bool = True,
        form: str = "parallelogram",
    ) -> None:
        super().__init__()
        if check.pair("kernel_size", kernel_size, 1) != (3, 3):
            raise ValueError(f"kernel_size must be 3, for which NDloss is defined, got {kernel_size!r}")
        check.choice("form", form, FORMS)
        self.in_channels = check.integer("in_channels", in_channels, 1)
        self.out_channels = check.integer("out_channels", out_channels, 1)
        self.stride = check.pair("stride", stride, 1)
        self.dilation = check.pair("dilation", dilation, 1)
        self.padding = self.dilation if padding is None else check.pair("padding", padding, 0)
        self.form = form
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, 3, 3))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.offset_conv: Any = nn.Conv2d(in_channels, 18, 3, self.stride, self.padding, self.dilation)
        self._losses: list[Tensor] | None = None  # the open collector's list
        self._relay: Relay | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_like_conv2d(self.weight, self.bias)
        nn.init.zeros_(self.offset_conv.weight)
        nn.init.zeros_(self.offset_conv.bias)

    def forward(self, x: Tensor) -> Tensor:
        # A checkpoint's second run has no collector, yet must save the same tensors as the first.
        form = self.form if self._losses is not None or torch.is_grad_enabled() else None
        predictor, geometry = self.offset_conv, (self.stride, self.padding, self.dilation)
        if is_plain_conv(predictor, (3, 3), self.padding, self.stride, self.dilation) and predictor.bias is not None:
            y, loss = nd_conv2d(x, predictor.weight, predictor.bias, self.weight, self.bias, *geometry, form)
        else:
            offset = widen(predictor(x)).tanh()
            y, loss = deform_conv2d(x, offset, self.weight, self.bias, *geometry), nd_loss(offset, self.form)
        if self._losses is not None:
            self._losses.append(loss)
        elif self._relay is not None:
            y = self._relay.attach(y, loss)
        return y

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_losses": None, "_relay": None}

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, stride={self.stride}, padding={self.padding}, "
            f"dilation={self.dilation}, bias={self.bias is not None}, form={self.form!r}"
        )
