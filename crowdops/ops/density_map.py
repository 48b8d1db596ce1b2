"""Density maps from head positions."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from . import _checks as check
from . import backend
from ._operator import floats

SIGMA_RANGE = (1.0, 32.0)


def adaptive_sigma(points: Tensor, sigma_range: tuple[float, float] = SIGMA_RANGE) -> Tensor:
    """For each of the points (P, 2): 0.3 × the mean distance to its three nearest, or 15 for a lone one."""
    points = _checked_points("points", points)
    return _sigmas([points], points, _checked_range(sigma_range), backend.takes_kernel(points))


def density_map(
    points: Tensor | Sequence[Tensor],
    size: int | Sequence[int],
    sigma: float | Tensor | Sequence[Tensor] | None = None,
    stride: int = 1,
    *,
    sigma_range: tuple[float, float] = SIGMA_RANGE,
) -> Tensor:
    """A map to which each head adds exactly 1. It has no gradient.

    Args:
        points: (P, 2) as x, y in pixels, a tensor or an array, or a list of them. Points outside move to the edge.
        size: the image's (H, W).
        sigma: in pixels: None for `adaptive_sigma`, a number, or one value a head (a list of them for a batch).
        stride: pixels to a cell's side.
        sigma_range: the bounds of adaptive sigmas.

    Returns:
        (1, h, w), or (N, 1, h, w) for a list, with h = ceil(H / stride), in fp32 (fp64 for fp64 points). The
        values in tensors are not checked, since that would wait for the GPU: a NaN position, or a sigma that is
        not a finite positive number, makes its image's map NaN.
    """
    height, width = check.pair("size", size, 1)
    stride = check.integer("stride", stride, 1)
    if not isinstance(points, (list, tuple)):
        spreads = [sigma] if isinstance(sigma, Tensor) and sigma.dim() else sigma
        return _maps([_checked_points("points", points)], spreads, sigma_range, height, width, stride)[0]
    if not points:
        raise ValueError("points must hold at least one image; an image with no heads is a tensor of shape (0, 2)")
    images = [_checked_points(f"points[{i}]", heads) for i, heads in enumerate(points)]
    if any(image.device != images[0].device for image in images):
        raise ValueError(f"points must all be on one device, got {[str(image.device) for image in images]}")
    return _maps(images, sigma, sigma_range, height, width, stride)


def _maps(images: list[Tensor], sigma: Any, sigma_range: Any, height: int, width: int, stride: int) -> Tensor:
    heads = torch.cat(images) if len(images) > 1 else images[0]
    kernel = backend.takes_kernel(heads, empty_ok=True)
    if sigma is None:
        sigmas = _sigmas(images, heads, _checked_range(sigma_range), kernel)
    else:
        sigmas = _given_sigmas(sigma, images, heads)
    if kernel:
        return torch.ops.crowdops.density_map.default(heads, sigmas, _counts(images), height, width, stride)
    draw = torch.ops.crowdops.density_map_reference if torch.compiler.is_compiling() else reference.density_map
    pairs = zip(images, sigmas.split(_counts(images)), strict=True)
    return torch.stack([draw(image.to(heads.dtype), spread, height, width, stride) for image, spread in pairs])


def _counts(images: Sequence[Tensor]) -> list[int]:
    return [image.size(0) for image in images]


def _sigmas(images: Sequence[Tensor], heads: Tensor, bounds: tuple[float, float], kernel: bool) -> Tensor:
    if kernel:
        return torch.ops.crowdops.adaptive_sigma.default(heads, _counts(images), *bounds)
    find = torch.ops.crowdops.adaptive_sigma_reference if torch.compiler.is_compiling() else reference.adaptive_sigma
    return torch.cat([find(image, *bounds) for image in images])


def _given_sigmas(sigma: Any, images: Sequence[Tensor], heads: Tensor) -> Tensor:
    if isinstance(sigma, numbers.Real):
        return heads.new_full((heads.size(0),), check.real("sigma", sigma))
    if not isinstance(sigma, (list, tuple)) or len(sigma) != len(images):
        raise ValueError(f"sigma must be None, a number, or a tensor (P,) for each of the {len(images)} image(s)")
    spreads = []
    for spread, image in zip(sigma, images, strict=True):
        check.tensor("sigma", spread)
        spreads.append(spread.detach().to(heads.dtype))
        check.shaped("sigma", spreads[-1], (image.size(0),), heads)
    return torch.cat(spreads)


def _checked_points(name: str, points: Any) -> Tensor:
    if not isinstance(points, Tensor) and hasattr(points, "__array__"):
        points = torch.from_numpy(points.__array__().astype("float32"))
    if not isinstance(points, Tensor):
        raise TypeError(f"{name} must be a tensor or an array (P, 2) of x, y, got {type(points).__name__}")
    if points.shape == (0,):
        points = points.view(0, 2)
    if points.dim() != 2 or points.size(1) != 2 or points.is_complex():
        raise ValueError(f"{name} must be a real tensor (P, 2) of x, y, got {points.dtype} {tuple(points.shape)}")
    return points.detach() if points.dtype == torch.float64 else points.detach().float()


def _checked_range(sigma_range: Any) -> tuple[float, float]:
    if not isinstance(sigma_range, (tuple, list)) or len(sigma_range) != 2 or sigma_range[0] > sigma_range[1]:
        raise ValueError(f"sigma_range must be (lowest, highest), got {sigma_range!r}")
    return check.real("sigma_range", sigma_range[0]), check.real("sigma_range", sigma_range[1])


def _fake_sigmas(points: Tensor, *_: object) -> Tensor:
    return points.new_empty(points.size(0))


def _fake_reference_map(points: Tensor, sigma: Tensor, height: int, width: int, stride: int) -> Tensor:
    return points.new_empty(1, (height + stride - 1) // stride, (width + stride - 1) // stride)


def _fake_maps(points: Tensor, sigma: Tensor, counts: list[int], *size: int) -> Tensor:
    return floats(points, len(counts), *_fake_reference_map(points, sigma, *size).shape)


# The references branch on the data, so a compiled graph holds each as one opaque node.
for _name, _schema, _fake in (
    ("adaptive_sigma", "(Tensor points, float low, float high)", _fake_sigmas),
    ("density_map", "(Tensor points, Tensor sigma, SymInt height, SymInt width, SymInt stride)", _fake_reference_map),
):
    torch.library.define(f"crowdops::{_name}_reference", f"{_schema} -> Tensor")
    torch.library.impl(f"crowdops::{_name}_reference", "CompositeExplicitAutograd", getattr(reference, _name))
    torch.library.register_fake(f"crowdops::{_name}_reference", _fake)
if backend.extension is not None:
    torch.library.register_fake("crowdops::adaptive_sigma", _fake_sigmas)
    torch.library.register_fake("crowdops::density_map", _fake_maps)
