"""Argument checks. Each error names the argument, its value and what was expected."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference._tensors import autocast_dtype

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
LARGEST = 1 << 24  # of a stride, padding or dilation; with it every position fits 32 bits


def tensor(name: str, value: Any, beside: Tensor | None = None) -> None:
    """`value` is a floating-point tensor, on the device of `beside`, and fp64 only if that is."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {value.dtype}")
    if beside is None:
        return
    if value.device != beside.device:
        raise ValueError(f"{name} is on {value.device}, expected {beside.device} like the input")
    if value.dtype == torch.float64 != beside.dtype:
        raise TypeError(f"{name} is float64, expected at most float32 beside an input of {beside.dtype}")


def maps(name: str, value: Any, beside: Tensor | None = None) -> None:
    """`value` is a batch of maps; only the batch may be empty."""
    tensor(name, value, beside)
    size = value.shape
    if len(size) != 4 or size[1] == 0 or size[2] == 0 or size[3] == 0:
        raise ValueError(f"{name} must have shape (N, C, H, W) with C, H and W above 0, got {tuple(size)}")


def shaped(name: str, value: Any, shape: tuple[int, ...], beside: Tensor) -> None:
    tensor(name, value, beside)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(value.shape)}")


def sized(name: str, value: Any, count: int, beside: Tensor) -> None:
    """`value` holds `count` numbers along one axis, as the parameter of a convolution to one channel does."""
    tensor(name, value, beside)
    if value.numel() != count or (count > 1 and count not in value.shape):
        raise ValueError(f"{name} must hold {count} value(s) along one axis, got shape {tuple(value.shape)}")


def integer(name: str, value: Any, least: int, most: int = LARGEST) -> int:
    try:
        number = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be between {least} and {most}, got {value!r}")
    return number  # type: ignore[return-value]


def pair(name: str, value: Any, least: int) -> tuple[int, int]:
    if not isinstance(value, (tuple, list)):
        number = integer(name, value, least)
        return number, number
    if len(value) != 2:
        raise ValueError(f"{name} must be an integer or a pair of them, got {value!r}")
    return integer(name, value[0], least), integer(name, value[1], least)


def real(name: str, value: Any, *, positive: bool = True) -> float:
    if not isinstance(value, (float, int)) and (isinstance(value, Tensor) or not hasattr(value, "__float__")):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (0 if positive else -math.inf) < value < math.inf:
        raise ValueError(f"{name} must be a finite number{' above 0' if positive else ''}, got {value!r}")
    return float(value)


def choice(name: str, value: Any, options: Sequence[str]) -> int:
    """The position of `value` among `options`."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return options.index(value)


def convolved(x: Tensor, weight: Tensor) -> Tensor:
    """`x` in the dtype that `Conv2d` would compute in. The kernels cast the weights as they arrange them."""
    dtype = autocast_dtype(x)
    if dtype is not None and x.dtype != torch.float64:
        return x if x.dtype == dtype else x.to(dtype)
    if weight.dtype != x.dtype:
        raise TypeError(f"weight is {weight.dtype}, expected {x.dtype} like the input (or use autocast)")
    return x
