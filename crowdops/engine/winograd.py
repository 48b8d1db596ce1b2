"""Wide 3×3 convolutions in fp32 on a CPU, with a quarter of the multiplications: Winograd's F(4×4, 3×3).

A filter and each 6×6 window of the input are polynomials, and their product is found from its values at 36 points.
So a convolution is 36 matrix products over the channels, between three small linear maps. cuDNN has this on a GPU;
PyTorch's CPU convolutions do not use it.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from crowdops.nn import ConvNormAct
from crowdops.nn._fusing import is_plain_conv

TILE, WINDOW = 4, 6  # the sides of the outputs that are computed together, and of the inputs that they read
POINTS = (0.0, 0.75, -0.75, 1.5, -1.5)  # and infinity; near 1 in size, so that their powers add little rounding
PIECE = 600  # tiles that are transformed at once, which bounds the scratch memory
MIN_CHANNELS, MIN_PIXELS = 128, 1024  # with fewer, the maps cost as much as the products save


def _powers(count: int) -> Tensor:
    """Maps a polynomial's `count` coefficients to its values at the six points."""
    finite = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(count)
    return torch.cat([finite, torch.eye(count, dtype=torch.float64)[-1:]])


def _on_both_axes(matrix: Tensor) -> Tensor:
    matrix = matrix.where(matrix.abs() > 1e-9, 0).contiguous()  # An inverse's nearly zero entries would give denormals.
    return torch.kron(matrix, matrix)


_INPUT, _FILTER, _OUTPUT = map(_on_both_axes, (_powers(WINDOW).inverse().T, _powers(3), _powers(TILE).T))


class WinogradConv2d(nn.Conv2d):
    """A dense 3×3 convolution that keeps its input's size. It differs from `Conv2d` by about 1e-6 of the result."""

    fixed_filters: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() < MIN_PIXELS * self.in_channels:
            return super().forward(x)
        filters = _transform_filters(self.weight) if self.fixed_filters is None else self.fixed_filters
        y = _Convolve.apply(x.permute(0, 2, 3, 1), filters, self.dilation[0]).permute(0, 3, 1, 2)
        return y if self.bias is None else y + self.bias[:, None, None]


def use_winograd(model: nn.Module, fixed: bool = False) -> None:
    """Turn the convolutions of `model` that gain by it into `WinogradConv2d`, in place and keeping their parameters.

    `fixed` promises that the weights will not change, so that they are transformed only once.
    """
    for layer in model.modules():
        if isinstance(layer, ConvNormAct) and _gains(layer.conv):
            layer.conv.__class__ = WinogradConv2d
            if fixed:
                layer.conv.fixed_filters = _transform_filters(layer.conv.weight.detach())


def _gains(conv: Any) -> bool:
    return (
        any(is_plain_conv(conv, (3, 3), (step, step), dilation=(step, step)) for step in (1, 2))
        and min(conv.in_channels, conv.out_channels) >= MIN_CHANNELS
        and conv.weight.is_cpu
        and conv.weight.dtype == torch.float32
    )


def _transform_filters(weight: Tensor) -> Tensor:
    """(O,C,3,3) to (36,O,C)."""
    return _mix(_FILTER, weight.permute(2, 3, 0, 1).contiguous().flatten(0, 1))


def _mix(matrix: Tensor, x: Tensor) -> Tensor:
    """Apply `matrix` (P,Q) along the first axis of `x` (Q,A,B), as A small products, which stay in the cache."""
    matrices = matrix.to(x.dtype).contiguous().expand(x.size(1), -1, -1)
    return torch.bmm(matrices, x.transpose(0, 1)).transpose(0, 1)


def _blocks(x: Tensor, side: int, dilation: int) -> Tensor:
    """View `x` (N,H,W,C) as each tile's block of `side`² dilated pixels: (side, side, N, rows, ..., C)."""
    grids = x.unflatten(2, (-1, dilation)).unflatten(1, (-1, dilation))
    return grids.unfold(1, side, TILE).unfold(3, side, TILE).permute(6, 7, 0, 1, 2, 3, 4, 5)


def _pieces(blocks: Tensor) -> Iterator[Tensor]:
    """Views of `blocks` with about `PIECE` tiles each: several images, or some rows of one."""
    rows = max(1, PIECE // blocks.shape[4:7].numel())
    for images in blocks.split(max(1, rows // blocks.size(3)), 2):
        yield from images.split(rows, 3)


def _columns(blocks: Tensor) -> Tensor:
    """Copy `blocks` to (side², tiles, C)."""
    return blocks.reshape(len(blocks) ** 2, -1, blocks.size(-1))


def _pad(x: Tensor, border: int, dilation: int) -> Tensor:
    """Fill `x` (N,H,W,C) with zeros to whole tiles, and put a `border` around them."""
    below, right = (-side % (TILE * dilation) + border for side in x.shape[1:3])
    return F.pad(x, (0, 0, border, right, border, below)) if below or right else x


class _Convolve(torch.autograd.Function):
    """Convolves (N,H,W,C) with transformed filters (36,O,C). The backward pass applies each map's transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, dilation: int) -> Tensor:
        padded = _pad(x, dilation, dilation)
        y = x.new_empty(len(x), *(side - 2 * dilation for side in padded.shape[1:3]), filters.size(1))
        kept = []
        sources, targets = _pieces(_blocks(padded, WINDOW, dilation)), _pieces(_blocks(y, TILE, dilation))
        for windows, tiles in zip(sources, targets, strict=True):
            values = _mix(_INPUT, _columns(windows))
            tiles.copy_(_mix(_OUTPUT, values @ filters.mT).view(tiles.shape))
            if ctx.needs_input_grad[1]:
                kept.append(values)
        ctx.save_for_backward(filters, *kept)
        ctx.dilation, ctx.padded = dilation, padded.shape
        return y[:, : x.size(1), : x.size(2)]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (filters, *kept), dilation = ctx.saved_tensors, ctx.dilation
        products = [
            _mix(_OUTPUT.T, _columns(tiles)) for tiles in _pieces(_blocks(_pad(grad, 0, dilation), TILE, dilation))
        ]
        grad_x = grad_filters = None
        if ctx.needs_input_grad[0]:
            padded = grad.new_zeros(ctx.padded)
            for product, windows in zip(products, _pieces(_blocks(padded, WINDOW, dilation)), strict=True):
                _add_overlapping(windows, _mix(_INPUT.T, product @ filters).view(windows.shape))
            grad_x = padded.narrow(1, dilation, grad.size(1)).narrow(2, dilation, grad.size(2))
        if ctx.needs_input_grad[1]:
            grad_filters = products[0].mT @ kept[0]
            for product, values in zip(products[1:], kept[1:], strict=True):
                grad_filters.baddbmm_(product.mT, values)
        return grad_x, grad_filters, None


def _add_overlapping(windows: Tensor, values: Tensor) -> None:
    """`windows += values`, in four parts, since a window shares its last two rows and columns with the next."""
    for rows in (slice(TILE), slice(TILE, WINDOW)):
        for columns in (slice(TILE), slice(TILE, WINDOW)):
            windows[rows, columns].add_(values[rows, columns])
