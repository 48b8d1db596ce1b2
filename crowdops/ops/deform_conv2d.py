"""Deformable convolution, v1 and v2, with torchvision's contract."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import reference
from ..reference.deform_conv2d import Pair
from . import _checks as check
from ._operator import Operator, empty
from .backend import takes_kernel

WORKSPACE = 128 << 20  # bytes. A problem whose taps × channels buffer is larger runs in pieces.


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps are moved by `offset`, read bilinearly, and scaled by `mask`.

    Args:
        input: (N, C, H, W).
        offset: (N, 2·G·kh·kw, Ho, Wo): (dy, dx) of each tap of each of G offset groups. It and `mask` may be
            fp32 beside a half-precision input.
        weight: (Cout, C / groups, kh, kw).
        bias: (Cout,).
        mask: (N, G·kh·kw, Ho, Wo).

    Returns:
        (N, Cout, Ho, Wo), in the dtype and layout of `input`.
    """
    geometry, size = check_convolution(input, weight, bias, stride, padding, dilation)
    check.maps("offset", offset, input)
    taps = weight.size(2) * weight.size(3)
    batch, samples, height, width = offset.shape
    if samples % (2 * taps) or input.size(1) % (samples // (2 * taps)) or (batch, height, width) != size:
        raise ValueError(
            f"offset must have shape ({size[0]}, {2 * taps}·G, {size[1]}, {size[2]}) for a number G of offset groups "
            f"that divides the {input.size(1)} input channels, got {tuple(offset.shape)}"
        )
    if mask is not None:
        check.shaped("mask", mask, (batch, samples // 2, height, width), input)
    input = check.convolved(input, weight)
    if not takes_kernel(input):
        return reference.deform_conv2d(input, offset, weight, bias, mask, *geometry)
    return _operator((input, offset, weight, bias, mask), *geometry, *workspace())[0]


def check_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int],
) -> tuple[tuple[Pair, Pair, Pair], tuple[int, int, int]]:
    """Stride, padding and dilation as pairs, and the output's (N, Ho, Wo)."""
    check.maps("input", input)
    check.maps("weight", weight, input)
    geometry = check.pair("stride", stride, 1), check.pair("padding", padding, 0), check.pair("dilation", dilation, 1)
    channels, out_channels, per_group = input.size(1), weight.size(0), weight.size(1)
    if channels % per_group or out_channels == 0 or out_channels % (channels // per_group):
        raise ValueError(
            f"weight must have shape (Cout, {channels} / groups, kh, kw) for a number of groups that divides Cout, "
            f"got {tuple(weight.shape)}"
        )
    if bias is not None:
        check.shaped("bias", bias, (out_channels,), input)
    height, width = output_size(input, weight, *geometry)
    if height < 1 or width < 1:
        raise ValueError(
            f"weight's kernel {tuple(weight.shape[2:])} at dilation {geometry[2]} must fit into the input's "
            f"{tuple(input.shape[2:])} with padding {geometry[1]}"
        )
    return geometry, (input.size(0), height, width)


def output_size(input: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair) -> Pair:
    (_, _, height, width), (_, _, kh, kw) = input.shape, weight.shape
    return (
        (height + 2 * padding[0] - dilation[0] * (kh - 1) - 1) // stride[0] + 1,
        (width + 2 * padding[1] - dilation[1] * (kw - 1) - 1) // stride[1] + 1,
    )


def workspace() -> tuple[int, bool]:
    """The workspace's limit, and whether to keep it for the backward.

    The binding keeps it only if the problem ran in one piece, which a traced graph cannot know.
    """
    return WORKSPACE, torch.is_grad_enabled() and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def _fake(input: Tensor, offset: Tensor, weight: Tensor, *_: object) -> list[Tensor]:
    return [empty(input, (input.size(0), weight.size(0), offset.size(2), offset.size(3)))]


_operator = Operator("deform_conv2d", 5, lambda *arguments: reference.deform_conv2d(*arguments[:8]), _fake)

# TorchScript cannot compile the function above, so a scripted module reaches it through the dispatcher.
torch.library.define(
    "crowdops::scripted_deform_conv2d",
    "(Tensor input, Tensor offset, Tensor weight, Tensor? bias, int[2] stride, int[2] padding, int[2] dilation,"
    " Tensor? mask) -> Tensor",
)
torch.library.impl("crowdops::scripted_deform_conv2d", "CompositeImplicitAutograd", deform_conv2d)
