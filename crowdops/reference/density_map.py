"""Density maps: each head is a Gaussian, cut at four sigmas and at the image's edges, that adds exactly 1."""

import math

import torch
from torch import Tensor

from ._tensors import no_autocast, widen

REACH = 4.0  # sigmas
NEIGHBOURS = 3
SPREAD = 0.3  # of the mean distance to the neighbours
LONE_SIGMA = 15.0
TILE = 128  # cells; a head costs time only in the tiles that it reaches


def adaptive_sigma(points: Tensor, low: float, high: float) -> Tensor:
    points = widen(points)
    if len(points) < 2:
        return torch.full_like(points[:, 0], LONE_SIGMA).clamp(low, high)
    from scipy.spatial import KDTree

    finite = points.cpu().double().nan_to_num(0.0, 1e30, -1e30).numpy()
    distances, _ = KDTree(finite).query(finite, min(NEIGHBOURS + 1, len(points)))
    return (SPREAD * torch.from_numpy(distances)[:, 1:].mean(1)).clamp(low, high).to(points.dtype).to(points.device)


def density_map(points: Tensor, sigma: Tensor, height: int, width: int, stride: int) -> Tensor:
    """One image's map, (1, h, w). A head with a NaN position or a sigma that is not positive makes it NaN."""
    points = widen(points)
    x, y, sigma = points[:, 0].clamp(0, width), points[:, 1].clamp(0, height), sigma.to(points.dtype)
    density = points.new_zeros(1, -(-height // stride), -(-width // stride))
    if not (sigma.isfinite() & (sigma > 0) & ~(x + y).isnan()).all():
        return density.fill_(math.nan)
    with no_autocast(points):
        for top in range(0, density.size(1), TILE):
            band = _reaching(y, sigma, top, stride)
            for left in range(0, density.size(2), TILE):
                heads = band[_reaching(x[band], sigma[band], left, stride)]
                tile = density[0, top : top + TILE, left : left + TILE]
                down = _shares(y[heads], sigma[heads], top, tile.size(0), stride, height)
                tile += down.t() @ _shares(x[heads], sigma[heads], left, tile.size(1), stride, width)
    return density


def _reaching(centre: Tensor, sigma: Tensor, first: int, stride: int) -> Tensor:
    reach = REACH * sigma
    return ((centre + reach >= first * stride) & (centre - reach <= (first + TILE) * stride)).nonzero().flatten()


def _shares(centre: Tensor, sigma: Tensor, first: int, cells: int, stride: int, size: int) -> Tensor:
    """(heads, cells): the part of each head that falls into each cell of one axis."""

    def mass_before(edge: Tensor) -> Tensor:
        z = (edge.to(centre.dtype) - centre[:, None]) / sigma[:, None]
        return torch.erf(z.clamp(-REACH, REACH) * math.sqrt(0.5))

    edges = (torch.arange(first, first + cells + 1, device=centre.device) * stride).clamp(max=size)
    return mass_before(edges).diff() / mass_before(edges.new_tensor([0, size])).diff()
