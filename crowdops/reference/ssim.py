"""SSIM (Wang, Bovik, Sheikh and Simoncelli, 2004), and MGANet's counting loss, which contains it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._autograd import needs_plain_ops
from ._tensors import no_autocast, widen


def ssim(
    x: Tensor, y: Tensor, data_range: float, window_size: int, sigma: float, padding: str, reduction: str, loss: bool
) -> Tensor:
    """SSIM or, with `loss`, one less SSIM."""
    with no_autocast(x):
        gap = _dissimilarity(x, y, data_range, window_size, sigma, padding)
        gap = gap if reduction == "none" else gap.mean((1, 2, 3)) if reduction == "image" else gap.mean()
        return (gap if loss else 1 - gap).to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def counting_loss(
    pred: Tensor,
    target: Tensor,
    alpha: float,
    beta: float,
    data_range: float,
    window_size: int,
    sigma: float,
    padding: str,
) -> Tensor:
    error = (widen(pred) - widen(target)).flatten(1)
    structure = ssim(pred, target, data_range, window_size, sigma, padding, "mean", loss=True)
    return error.square().sum(1).mean() + alpha * structure + beta * error.sum(1).abs().mean()


def _dissimilarity(x: Tensor, y: Tensor, data_range: float, window_size: int, sigma: float, padding: str) -> Tensor:
    """The map of 1 - SSIM, from the moments of s = x + y and d = x - y: a form that is never negative."""
    # In fp32, E[x²] - E[x]² loses the variance of a bright image. MPS has no fp64.
    dtype = torch.float32 if x.is_mps else torch.float64
    s, d = x.to(dtype) + y.to(dtype), x.to(dtype) - y.to(dtype)
    radius = window_size // 2
    window = torch.exp(-0.5 * (torch.arange(-radius, radius + 1, dtype=dtype, device=x.device) / sigma) ** 2)
    window = window / window.sum()
    pad = radius if padding == "same" else 0

    def blur(image: Tensor) -> Tensor:
        if image.is_cpu and not needs_plain_ops():
            return _BlurByShifts.apply(image, window, pad)
        planes = F.conv2d(image.flatten(0, 1).unsqueeze(1), window.view(1, 1, 1, -1), padding=(0, pad))
        planes = F.conv2d(planes, window.view(1, 1, -1, 1), padding=(pad, 0))
        return planes.view(*image.shape[:2], *planes.shape[2:])

    mean_s2, mean_d2 = blur(s).square(), blur(d).square()
    var_s, var_d = (blur(s * s) - mean_s2).clamp(min=0), (blur(d * d) - mean_d2).clamp(min=0)
    luminance = 2 * mean_d2 / (mean_s2 + mean_d2 + 2 * (0.01 * data_range) ** 2)
    structure = 2 * var_d / (var_s + var_d + 2 * (0.03 * data_range) ** 2)
    return luminance + structure - luminance * structure


class _BlurByShifts(torch.autograd.Function):
    """A CPU has no fast convolution in fp64, so this adds shifted images. Its adjoint is the same blur."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, window: Tensor, pad: int) -> Tensor:
        ctx.window, ctx.pad = window, pad
        image = F.pad(image, (pad,) * 4)
        first, *others = window.unbind()
        for dim in (2, 3):
            length = image.size(dim) - len(others)
            total = image.narrow(dim, 0, length) * first
            for shift, weight in enumerate(others, 1):
                total.addcmul_(image.narrow(dim, shift, length), weight)
            image = total
        return image

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _BlurByShifts.apply(grad, ctx.window, len(ctx.window) - 1 - ctx.pad), None, None
