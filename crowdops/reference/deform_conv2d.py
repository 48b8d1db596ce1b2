"""Deformable convolution as one matrix product and one weighted gather.

Sampling acts on pixels and the weights act on channels, so the two commute: the gather runs on whichever
side of the product is narrower.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ._autograd import differentiate, needs_plain_ops
from ._tensors import like, no_autocast, widen

Pair = tuple[int, int]

WORKSPACE = 1 << 26  # elements; larger problems run a few taps at a time
FAR = float(1 << 30)  # off every image, yet exact as an integer


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> Tensor:
    n, channels, height, width = input.shape
    out_channels, _, kh, kw = weight.shape
    out_h, out_w = offset.shape[2:]
    taps = kh * kw
    with no_autocast(input):
        # One row a pixel, and a last row of zeros for the corners that lie off the image.
        rows = widen(input).permute(0, 2, 3, 1).reshape(-1, channels)
        rows = torch.cat([rows, rows.new_zeros(1, channels)])
        pixel, share = _corners(offset.to(rows.dtype), mask, (height, width), (kh, kw), stride, padding, dilation)
        filters = weight.to(input.dtype).to(rows.dtype).flatten(2)

        narrows = weight.size(1) == channels > out_channels and pixel.size(2) == 1 and tuple(stride) == (1, 1)
        convolve = _project_then_sample if narrows else _sample_then_project
        step = taps
        if not needs_plain_ops():
            step = max(1, WORKSPACE // max(1, pixel.size(0) * (out_channels if narrows else channels)))
        if step >= taps:
            y = convolve(rows, filters, pixel, share)
        else:
            passes = zip(filters.split(step, 2), pixel.split(step, 1), share.split(step, 1), strict=True)
            y = sum(checkpoint(convolve, rows, *part, use_reentrant=False) for part in passes)  # type: ignore[assignment]
        if bias is not None:
            y = y + bias.to(y.dtype)
    return like(y.view(n, out_h, out_w, out_channels).permute(0, 3, 1, 2), input)


def _corners(
    offset: Tensor, mask: Tensor | None, size: Pair, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair
) -> tuple[Tensor, Tensor]:
    """The row and the weight of each sample's corners, both as (output pixels, taps, offset groups, 4)."""
    n, _, out_h, out_w = offset.shape
    taps = kernel[0] * kernel[1]
    groups = offset.size(1) // (2 * taps)

    def arange(count: int, dim: int) -> Tensor:
        return torch.arange(count, device=offset.device).view([-1] + [1] * (5 - dim))

    # The position is never added to the offset in floating point: that would flip cells on large maps.
    shift = offset.reshape(n, groups, taps, 2, out_h, out_w).permute(3, 0, 4, 5, 2, 1).contiguous().clamp(-FAR, FAR)
    whole = shift.detach().floor()
    fy, fx = (shift - whole).unsqueeze(-1).unbind()
    dy, dx = torch.where(whole.isnan(), FAR, whole).long().unsqueeze(-1).unbind()

    tap, side = arange(taps, 3), arange(2, 5)
    y = dy + (arange(out_h, 1) * stride[0] - padding[0] + tap // kernel[1] * dilation[0] + side)
    x = dx + (arange(out_w, 2) * stride[1] - padding[1] + tap % kernel[1] * dilation[1] + side)
    zeros = n * size[0] * size[1]
    y = torch.where((y >= 0) & (y < size[0]), (arange(n, 0) * size[0] + y) * size[1], zeros)
    x = torch.where((x >= 0) & (x < size[1]), x, zeros)
    pixel = (y.unsqueeze(-1) + x.unsqueeze(-2)).clamp(max=zeros)

    share = torch.cat([(1 - fy) * (1 - fx), (1 - fy) * fx, fy * (1 - fx), fy * fx], -1)
    if mask is not None:
        share = share * mask.to(share.dtype).reshape(n, groups, taps, out_h, out_w, 1).permute(0, 3, 4, 2, 1, 5)
    return pixel.reshape(-1, taps, groups, 4), share.reshape(-1, taps, groups, 4)


def _project_then_sample(rows: Tensor, filters: Tensor, pixel: Tensor, share: Tensor) -> Tensor:
    out_channels, channels, taps = filters.shape
    projected = F.linear(rows, filters.permute(2, 0, 1).reshape(-1, channels)).view(-1, out_channels)
    index = pixel * taps + torch.arange(taps, device=rows.device).view(-1, 1, 1)
    return _gather(projected, index.flatten(1), share.flatten(1))


def _sample_then_project(rows: Tensor, filters: Tensor, pixel: Tensor, share: Tensor) -> Tensor:
    channels, (_, taps, offset_groups, _) = rows.size(1), pixel.shape
    index = pixel * offset_groups + torch.arange(offset_groups, device=rows.device).view(-1, 1)
    columns = _gather(rows.view(-1, channels // offset_groups), index.flatten(0, 2), share.flatten(0, 2))
    out_channels, per_group, _ = filters.shape
    groups = channels // per_group
    if out_channels == groups == channels:
        return (columns.view(-1, taps, channels) * filters[:, 0].t().contiguous()).sum(1)
    columns = columns.view(-1, taps, groups, per_group).permute(2, 0, 1, 3).flatten(2)
    filters = filters.transpose(1, 2).reshape(groups, out_channels // groups, taps * per_group)
    return (columns @ filters.transpose(1, 2)).transpose(0, 1).flatten(1)


def _gather(table: Tensor, index: Tensor, share: Tensor) -> Tensor:
    """`out[i] = Σ_j share[i, j] · table[index[i, j]]`."""
    if needs_plain_ops() or index.size(0) == 0 or table.device.type not in ("cpu", "cuda"):
        return _gather_by_indexing(table, index, share)
    return _GatherByBag.apply(table, index, share)


def _gather_by_indexing(table: Tensor, index: Tensor, share: Tensor) -> Tensor:
    corners = zip(index.unflatten(1, (-1, 4)).unbind(2), share.unflatten(1, (-1, 4)).unbind(2), strict=True)
    return sum((F.embedding(i, table) * s.unsqueeze(-1)).sum(1) for i, s in corners)  # type: ignore[return-value]


def _gather_by_bag(table: Tensor, index: Tensor, share: Tensor) -> Tensor:
    return F.embedding_bag(index, table, per_sample_weights=share, mode="sum")


class _GatherByBag(torch.autograd.Function):
    """`embedding_bag` is several times faster than indexing, but has no second derivative."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor, share: Tensor) -> Tensor:
        ctx.save_for_backward(table, index, share)
        return _gather_by_bag(table.detach(), index, share.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gather = _gather_by_indexing if torch.is_grad_enabled() else _gather_by_bag
        return tuple(differentiate(gather, ctx.saved_tensors, ctx.needs_input_grad, [grad.contiguous()]))
