"""A case for each operator, at any shape, with the rivals that need no more than torchvision."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..nn import ECA, MFG, ConvNormAct, NDConv2d, StripPooling
from . import plain
from .case import OURS, PLAIN, Case, Contender

Shape = tuple[int, int, int, int]


def label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _passes(shape: Shape, forward: int, both: int) -> tuple[int, int]:
    return forward * math.prod(shape), both * math.prod(shape)


def _noise(shape: Shape, scale: float = 1.0) -> Callable[[], list[Tensor]]:
    return lambda: [scale * torch.randn(shape)]


def _functions(ours: Callable[..., Any], theirs: Callable[..., Any]) -> tuple[Contender, ...]:
    return Contender(OURS, lambda: ours), Contender(PLAIN, lambda: theirs)


def _module(operator: str, shape: Shape, build: Callable[[], nn.Module], scale: float = 1.0, **fields: Any) -> Case:
    contenders = Contender(OURS, build), Contender(PLAIN, lambda: plain.twin(build()))
    return Case(operator, label(shape), _noise(shape, scale), contenders, autocast=True, **fields)


def geometry(stride: int = 1, dilation: int = 2) -> dict[str, Any]:
    return {"stride": (stride, stride), "padding": (dilation, dilation), "dilation": (dilation, dilation)}


def deform_conv2d(shape: Shape, out_channels: int, stride: int = 1, dilation: int = 2, groups: int = 1) -> Case:
    """3×3, with offsets drawn from N(0, 1)."""
    n, channels, height, width = shape
    options = geometry(stride, dilation)

    def draw() -> list[Tensor]:
        offset = torch.randn(n, 18, (height - 1) // stride + 1, (width - 1) // stride + 1)
        weight = torch.randn(out_channels, channels // groups, 3, 3) / (9 * channels // groups) ** 0.5
        return [torch.randn(shape), offset, weight, torch.randn(out_channels)]

    def torchvision(name: str, dtype: str, tf32: bool = False) -> Contender:
        # Some releases launch on the default stream whatever the current one is, where no graph can record it.
        return Contender(
            f"torchvision {name}",
            lambda: partial(plain.torchvision_deform_conv2d(), **options),
            dtype=dtype,
            layout="nchw",
            tf32=tf32,
            needs="torchvision",
            capturable=False,
        )

    contenders = (
        *_functions(partial(ops.deform_conv2d, **options), partial(plain.deform_conv2d, **options)),
        torchvision("fp32", "fp32"),
        torchvision("tf32", "fp32", tf32=True),
        torchvision("fp16", "fp16"),
    )
    unusual = ("stride", stride, 1), ("dilation", dilation, 2), ("groups", groups, 1)
    notes = "".join(f",{name}={value}" for name, value, usual in unusual if value != usual)
    return Case("deform_conv2d", f"{label(shape)}->{out_channels}{notes}", draw, contenders)


class WithNDLoss(nn.Module):
    """Returns the output of `model` and the NDloss of its layers, be they ours or plain."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.layers: list[Any] = [
            layer for layer in model.modules() if isinstance(layer, NDConv2d | plain.PlainNDConv2d)
        ]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if not (self.training and self.layers):
            return (self.model(x),)
        losses: list[Tensor] = []
        for layer in self.layers:
            layer._losses = losses
        y = self.model(x)
        for layer in self.layers:
            layer._losses = None
        return y, sum(losses[1:], losses[0])


def nd_conv2d(shape: Shape, out_channels: int) -> Case:
    def build() -> nn.Module:
        layer = NDConv2d(shape[1], out_channels, dilation=2)
        layer.offset_conv.reset_parameters()
        return layer

    contenders = (
        Contender(OURS, lambda: WithNDLoss(build())),
        Contender(PLAIN, lambda: WithNDLoss(plain.twin(build())), capturable=False),  # for torchvision inside it
    )
    return Case("nd_conv2d", f"{label(shape)}->{out_channels}", _noise(shape), contenders, autocast=True, kinks=True)


def nd_loss(shape: Shape) -> Case:
    return Case(
        "nd_loss", label(shape), _noise(shape), _functions(ops.nd_loss, plain.nd_loss), traffic=_passes(shape, 1, 3)
    )


def strip_pool(shape: Shape) -> Case:
    return Case(
        "strip_pool",
        label(shape),
        _noise(shape),
        _functions(ops.strip_pool, plain.strip_pool),
        traffic=_passes(shape, 1, 2),
    )


def strip_block(shape: Shape) -> Case:
    return _module(
        "strip_block", shape, lambda: StripPooling(shape[1]), fp32_bar=1e-4, kinks=True, traffic=_passes(shape, 2, 5)
    )


def eca(shape: Shape) -> Case:
    return _module("eca", shape, lambda: ECA(shape[1], 3), traffic=_passes(shape, 2, 5))


def norm_act(shape: Shape) -> Case:
    """BatchNorm, ReLU and max-pool."""

    def build() -> nn.Module:
        return ConvNormAct(nn.Identity(), nn.BatchNorm2d(shape[1]), pool=True)

    return _module("norm_act", shape, build, kinks=True, traffic=_passes(shape, 1, 3))


def mfg_head(shape: Shape) -> Case:
    def build() -> nn.Module:
        head = MFG(shape[1])
        nn.init.constant_(head.channel.gamma, 0.5)
        return head

    # At this scale the softmax is not one-hot, so that its gradient is checked too.
    return _module("mfg_head", shape, build, scale=2 / (shape[2] * shape[3]) ** 0.5, traffic=_passes(shape, 1, 3))


def _similar(shape: Shape, peak: float) -> Callable[[], list[Tensor]]:
    def draw() -> list[Tensor]:
        target = torch.rand(shape)
        return [peak * (0.6 * target + 0.3 * torch.rand(shape)), peak * target]

    return draw


def ssim(shape: Shape, padding: str = "same") -> Case:
    """Of a prediction, which gets a gradient, and a target."""
    contenders = (
        Contender(OURS, lambda: partial(ops.ssim, data_range=1.0, padding=padding)),
        Contender(PLAIN, lambda: plain.SSIM(1.0, padding)),
    )
    name = label(shape) + (",valid" if padding == "valid" else "")
    return Case(
        "ssim", name, _similar(shape, 1.0), contenders, constants=1, fp32_bar=1e-4, traffic=_passes(shape, 2, 5)
    )


def counting_loss(shape: Shape) -> Case:
    contenders = Contender(OURS, lambda: ops.counting_loss), Contender(PLAIN, plain.CountingLoss)
    draw = _similar(shape, 0.01)
    return Case(
        "counting_loss", label(shape), draw, contenders, constants=1, fp32_bar=1e-4, traffic=_passes(shape, 2, 5)
    )


def density_map(heads: int, size: tuple[int, int]) -> Case:
    """Geometry-adaptive, at stride 1, of heads spread evenly at random."""

    def draw() -> list[Tensor]:
        return [torch.rand(heads, 2) * torch.tensor(size[::-1])]

    contenders = _functions(partial(ops.density_map, size=size), partial(plain.density_map, size=size))
    return Case("density_map", f"{heads}@{label(size)}", draw, contenders, constants=1, backward=False)
