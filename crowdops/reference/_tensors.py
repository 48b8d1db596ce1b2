"""The conventions for precision and layout that references and kernels share."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` in the precision that sums are taken in: fp32, or fp64 if it has that already."""
    return x if x.dtype == torch.float64 else x.float()


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if autocast_dtype(x) else nullcontext()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives convolutions on the device of `x`, if it is on."""
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def layout(x: Tensor) -> torch.memory_format:
    """The layout of results made from `x`. `is_channels_last` in csrc/common/tensor.h is the same rule."""
    last = x.dim() == 4 and x.size(1) > 1 and x.stride(1) == 1
    return torch.channels_last if last else torch.contiguous_format


def like(y: Tensor, x: Tensor) -> Tensor:
    """`y` in the dtype and layout of `x`."""
    y = y.to(x.dtype)
    return y if torch._C._are_functorch_transforms_active() else y.contiguous(memory_format=layout(x))
