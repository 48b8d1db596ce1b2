"""SSIM, and MGANet's counting loss in the same pass."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from . import _checks as check
from ._operator import Operator, floats
from .backend import takes_kernel

PADDINGS = ("same", "valid")
REDUCTIONS = ("mean", "image", "none")
LARGEST_WINDOW = 31  # kLargestWindow in csrc/ssim/ssim.h


def ssim(
    x: Tensor,
    y: Tensor,
    *,
    data_range: float,
    window_size: int = 11,
    sigma: float = 1.5,
    padding: str = "same",
    reduction: str = "mean",
) -> Tensor:
    """The structural similarity of two batches of images (N, C, H, W), in fp32, differentiable in both.

    Args:
        data_range: the span of possible values, such as 1 or 255.
        window_size: the side of the Gaussian window: odd, at most 31.
        padding: "same" pads with zeros; "valid" uses whole windows only, as scikit-image does.
        reduction: the "mean" of all, a mean for each "image", or "none" for the map.
    """
    return _ssim(x, y, data_range, window_size, sigma, padding, reduction, loss=False)


def ssim_loss(
    x: Tensor,
    y: Tensor,
    *,
    data_range: float,
    window_size: int = 11,
    sigma: float = 1.5,
    padding: str = "same",
    reduction: str = "mean",
) -> Tensor:
    """`1 - ssim(...)`, with its full precision near zero."""
    return _ssim(x, y, data_range, window_size, sigma, padding, reduction, loss=True)


def counting_loss(
    pred: Tensor,
    target: Tensor,
    alpha: float = 1e-3,
    beta: float = 1e-3,
    *,
    data_range: float = 0.01,
    window_size: int = 11,
    sigma: float = 1.5,
    padding: str = "same",
) -> Tensor:
    """`mean_n Σ(pred - target)² + alpha (1 - SSIM) + beta mean_n |Σpred - Σtarget|` of maps (N, C, H, W), in fp32.

    The default `data_range` is about the peak of one head, since density maps lie far below 1.
    """
    pred, target, window = _checked(("pred", "target"), pred, target, data_range, window_size, sigma, padding)
    alpha, beta = check.real("alpha", alpha, positive=False), check.real("beta", beta, positive=False)
    if not takes_kernel(pred):
        return reference.counting_loss(pred, target, alpha, beta, *window, padding)
    return _counting((pred, target), alpha, beta, *window, padding == "valid", _expected(pred, target))[0]


def _ssim(
    x: Tensor, y: Tensor, data_range: float, window_size: int, sigma: float, padding: str, reduction: str, loss: bool
) -> Tensor:
    x, y, window = _checked(("x", "y"), x, y, data_range, window_size, sigma, padding)
    index = check.choice("reduction", reduction, REDUCTIONS)
    if not takes_kernel(x):
        return reference.ssim(x, y, *window, padding, reduction, loss)
    return _similarity((x, y), *window, padding == "valid", index, loss, _expected(x, y))[0]


def _checked(
    names: tuple[str, str], x: Tensor, y: Tensor, data_range: float, window_size: int, sigma: float, padding: str
) -> tuple[Tensor, Tensor, tuple[float, int, float]]:
    check.maps(names[0], x)
    check.tensor(names[1], y)
    if x.dtype != y.dtype:
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(dtype), y.to(dtype)
    check.shaped(names[1], y, tuple(x.shape), x)
    window_size = check.integer("window_size", window_size, 1, LARGEST_WINDOW)
    if window_size % 2 == 0:
        raise ValueError(f"window_size must be odd, got {window_size}")
    if check.choice("padding", padding, PADDINGS) and (x.size(2) < window_size or x.size(3) < window_size):
        raise ValueError(
            f"padding='valid' needs images of at least window_size={window_size} a side, got {tuple(x.shape[2:])}"
        )
    return x, y, (check.real("data_range", data_range), window_size, check.real("sigma", sigma))


def _expected(x: Tensor, y: Tensor) -> int:
    """Which gradients the forward pass should prepare for, one bit each."""
    return (1 if x.requires_grad else 0) + (2 if y.requires_grad else 0) if torch.is_grad_enabled() else 0


def _slopes(x: Tensor, expected: int) -> Tensor:
    return floats(x, (0, 3, 3, 4)[expected], *x.shape)


def _fake_ssim(x: Tensor, y: Tensor, *options: Any) -> list[Tensor]:
    _, window_size, _, valid, reduction, _, expected = options
    n, channels, height, width = x.shape
    cut = window_size - 1 if valid else 0
    return [floats(x, *((), (n,), (n, channels, height - cut, width - cut))[reduction]), _slopes(x, expected)]


def _fake_counting(pred: Tensor, target: Tensor, *options: Any) -> list[Tensor]:
    return [floats(pred), _slopes(pred, options[-1]), floats(pred, pred.size(0))]


def _reference_ssim(x: Tensor, y: Tensor, *options: Any) -> Tensor:
    data_range, window_size, sigma, valid, reduction, loss, _ = options
    return reference.ssim(x, y, data_range, window_size, sigma, PADDINGS[valid], REDUCTIONS[reduction], loss)


def _reference_counting(pred: Tensor, target: Tensor, *options: Any) -> Tensor:
    alpha, beta, data_range, window_size, sigma, valid, _ = options
    return reference.counting_loss(pred, target, alpha, beta, data_range, window_size, sigma, PADDINGS[valid])


_similarity = Operator("ssim", 2, _reference_ssim, _fake_ssim)
_counting = Operator("counting_loss", 2, _reference_counting, _fake_counting)
