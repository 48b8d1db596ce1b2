"""Each operator as a user would write it in PyTorch, in the tensor's own dtype.

These are rivals, not specifications: `crowdops.reference` is more exact, and has tricks of its own.
"""

import math
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import ECA, MFG, ConvNormAct, NDConv2d, StripPooling
from ..reference._tensors import no_autocast


def deform_conv2d(x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, **geometry: Any) -> Tensor:
    """`grid_sample` for all taps, then a 1×1 convolution. Strides, paddings and dilations are pairs."""
    n, channels, height, width = x.shape
    (kh, kw), (out_h, out_w) = weight.shape[2:], offset.shape[2:]

    def positions(axis: int, taps: int, outputs: int) -> Tensor:
        stride, padding, dilation = (geometry[name][axis] for name in ("stride", "padding", "dilation"))
        tap, output = (torch.arange(count, device=x.device, dtype=x.dtype) for count in (taps, outputs))
        return tap[:, None] * dilation + output * stride - padding

    dy, dx = offset.to(x.dtype).reshape(n, kh, kw, 2, out_h, out_w).unbind(3)
    down = dy + positions(0, kh, out_h).view(kh, 1, out_h, 1)
    across = dx + positions(1, kw, out_w).view(1, kw, 1, out_w)
    grid = torch.stack([(2 * across + 1) / width - 1, (2 * down + 1) / height - 1], -1)
    columns = F.grid_sample(x, grid.reshape(n, -1, out_w, 2), align_corners=False).reshape(n, -1, out_h, out_w)
    return F.conv2d(columns, weight.reshape(len(weight), -1, 1, 1), bias, groups=channels // weight.size(1))


def nd_loss(offset: Tensor) -> Tensor:
    d1, d2, d3, d4, d5, d6, d7, d8, d9 = offset.split(2, 1)
    row = (d4[:, 1] + d6[:, 1]) ** 2 + d4[:, 0] ** 2 + d6[:, 0] ** 2
    column = (d2[:, 0] + d8[:, 0]) ** 2 + d2[:, 1] ** 2 + d8[:, 1] ** 2
    top, bottom = d2 - d5, d8 - d5
    corners = (d4 + top - d1) ** 2 + (d6 + top - d3) ** 2 + (d4 + bottom - d7) ** 2 + (d6 + bottom - d9) ** 2
    return (row + column).sum() + (d5**2 + corners).sum()


def strip_pool(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean(3, keepdim=True), x.mean(2, keepdim=True)


class SSIM(nn.Module):
    """Five separable blurs. The window is a buffer, so that no call pays for making it."""

    window: Tensor

    def __init__(self, data_range: float = 1.0, padding: str = "same") -> None:
        super().__init__()
        self.register_buffer("window", torch.softmax(-((torch.arange(11.0) - 5) ** 2) / (2 * 1.5**2), 0))
        self.c1, self.c2, self.pad = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2, 5 if padding == "same" else 0

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        channels = x.size(1)
        window = self.window.to(x.dtype).repeat(channels, 1, 1, 1)

        def blur(image: Tensor) -> Tensor:
            image = F.conv2d(image, window, padding=(0, self.pad), groups=channels)
            return F.conv2d(image, window.view(channels, 1, -1, 1), padding=(self.pad, 0), groups=channels)

        mean_x, mean_y = blur(x), blur(y)
        product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
        structure = (2 * (blur(x * y) - product) + self.c2) / (blur(x * x) + blur(y * y) - squares + self.c2)
        return ((2 * product + self.c1) / (squares + self.c1) * structure).mean()


class CountingLoss(SSIM):
    def __init__(self) -> None:
        super().__init__(data_range=0.01)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        counts = (x.sum((1, 2, 3)) - y.sum((1, 2, 3))).abs().mean()
        return F.mse_loss(x, y, reduction="sum") / len(x) + 1e-3 * (1 - super().forward(x, y)) + 1e-3 * counts


def density_map(points: Tensor, size: tuple[int, int]) -> Tensor:
    """All heads at once, as a product of two matrices of one-dimensional Gaussians."""
    sigma = (0.3 * torch.cdist(points, points).topk(4, largest=False).values[:, 1:].mean(1)).clamp(1, 32)

    def shares(centre: Tensor, cells: int) -> Tensor:
        edges = torch.arange(cells + 1, device=points.device)
        mass = torch.erf((edges - centre[:, None]) / (math.sqrt(2) * sigma[:, None])).diff()
        return mass / mass.sum(1, keepdim=True)

    return (shares(points[:, 1], size[0]).t() @ shares(points[:, 0], size[1]))[None]


class Twin(nn.Module):
    """Holds the parts and parameters of a module of ours, and gives them a plain forward."""

    def __init__(self, ours: nn.Module) -> None:
        super().__init__()
        self._parameters.update(ours._parameters)
        self._modules.update({name: twin(part) for name, part in ours.named_children()})
        self.__dict__ = vars(ours) | vars(self)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class PlainECA(Twin):
    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv(F.adaptive_avg_pool2d(x, 1).view(x.size(0), 1, -1)).sigmoid().view(x.size(0), -1, 1, 1)


class PlainConvNormAct(Twin):
    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x)
        y = F.relu(y if self.norm is None else self.norm(y), inplace=True)
        return F.max_pool2d(y, 2, ceil_mode=True) if self.pool else y


class PlainNDConv2d(Twin):
    """Appends its NDloss to `_losses` where that is a list, as ours does."""

    def __init__(self, ours: nn.Module) -> None:
        super().__init__(ours)
        self.convolve = torchvision_deform_conv2d() or deform_conv2d

    def forward(self, x: Tensor) -> Tensor:
        offset = self.offset_conv(x).tanh()
        if self._losses is not None:
            self._losses.append(nd_loss(offset.float()))
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        wide = self.weight.dtype  # torchvision's rule under autocast, which it applies only on a GPU
        with no_autocast(x):
            return self.convolve(x.to(wide), offset.to(wide), self.weight, self.bias, **geometry).to(x.dtype)


class PlainStripPooling(Twin):
    def forward(self, x: Tensor) -> Tensor:
        def pooled(layer: nn.Module, maps: Tensor, size: Any) -> Tensor:
            small = layer(F.adaptive_avg_pool2d(maps, size))
            return F.interpolate(small, (x.size(2), x.size(3)), mode="bilinear", align_corners=True)

        a, b = self.conv1_1(x).relu_(), self.conv1_2(x).relu_()
        fine, coarse = self.pool_size
        a = (self.conv2_0(a) + pooled(self.conv2_1, a, fine) + pooled(self.conv2_2, a, coarse)).relu_()
        b = (pooled(self.conv2_3, b, (1, None)) + pooled(self.conv2_4, b, (None, 1))).relu_()
        return (x + self.conv3(torch.cat([self.conv2_5(a).relu_(), self.conv2_6(b).relu_()], 1))).relu_()


class PlainMFG(Twin):
    def forward(self, x: Tensor) -> Tensor:
        features = x.flatten(2)
        with no_autocast(x):
            wide = features.to(self.density.weight.dtype)
            affinity = torch.softmax(wide @ wide.transpose(1, 2), -1)
        channel = self.channel.gamma.to(x.dtype) * (affinity.to(x.dtype) @ features).view_as(x) + x
        return self.density(x * self.spatial.conv(x).sigmoid() + channel)


TWINS: dict[type, type[Twin]] = {
    ECA: PlainECA,
    ConvNormAct: PlainConvNormAct,
    NDConv2d: PlainNDConv2d,
    StripPooling: PlainStripPooling,
    MFG: PlainMFG,
}


def twin(module: nn.Module) -> nn.Module:
    """`module`, which this consumes, with every fused layer in it made plain."""
    if type(module) in TWINS:
        return TWINS[type(module)](module)
    module._modules.update({name: twin(part) for name, part in module.named_children()})
    return module


def torchvision_deform_conv2d() -> Any:
    """torchvision's function, or None if that is not installed or was built for another torch."""
    try:
        from torchvision.ops import deform_conv2d
    except (ImportError, RuntimeError, AttributeError):
        return None
    return deform_conv2d
