"""The losses as modules. They hold the options of their functions, and no parameters."""

from typing import Any

from torch import Tensor, nn

from ..ops.nd_loss import nd_loss
from ..ops.ssim import counting_loss, ssim_loss


class _Loss(nn.Module):
    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class NDLoss(_Loss):
    """`crowdops.nd_loss` of offsets. For the `NDConv2d` layers of a model see `collect_nd_loss`."""

    def __init__(self, form: str = "parallelogram", reduction: str = "sum") -> None:
        super().__init__(form=form, reduction=reduction)

    def forward(self, offset: Tensor) -> Tensor:
        return nd_loss(offset, **self.options)


class SSIMLoss(_Loss):
    """`crowdops.ssim_loss`."""

    def __init__(
        self,
        data_range: float,
        window_size: int = 11,
        sigma: float = 1.5,
        padding: str = "same",
        reduction: str = "mean",
    ) -> None:
        super().__init__(
            data_range=data_range, window_size=window_size, sigma=sigma, padding=padding, reduction=reduction
        )

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return ssim_loss(x, y, **self.options)


class CountingLoss(_Loss):
    """`crowdops.counting_loss`."""

    def __init__(
        self,
        alpha: float = 1e-3,
        beta: float = 1e-3,
        *,
        data_range: float = 0.01,
        window_size: int = 11,
        sigma: float = 1.5,
        padding: str = "same",
    ) -> None:
        super().__init__(
            alpha=alpha, beta=beta, data_range=data_range, window_size=window_size, sigma=sigma, padding=padding
        )

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        return counting_loss(pred, target, **self.options)
