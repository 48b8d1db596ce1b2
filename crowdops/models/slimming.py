"""Fit a narrow convolutional trunk to a wide, trained one, on a few batches and without gradients.

From the last layer back, each layer keeps the channels that best predict, linearly, what the next layer's kept
channels read from it. From the first layer on, each narrow layer is then refitted by least squares to give the wide
layer's output in those channels, which also makes up for the errors of the layers before it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ROWS_PER_BATCH = 8192
RIDGE = 1e-3


class Layer(NamedTuple):
    """A padded 3×3 convolution, a ReLU and perhaps a 2×2 max-pool."""

    weight: Tensor
    bias: Tensor
    pool: bool

    def convolve(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, padding=1)

    def activate(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 2, ceil_mode=True).relu() if self.pool else x.relu()


def slim(layers: Sequence[Layer], widths: Sequence[int], batches: Sequence[Tensor]) -> list[Layer]:
    """Layers of `widths` channels that imitate `layers` on images like `batches`."""
    kept = _choose_channels(layers, widths, batches)
    wide, narrow, fitted = list(batches), list(batches), []
    for layer, inputs, outputs in zip(layers, [torch.arange(batches[0].shape[1]), *kept], kept, strict=False):
        cut = Layer(layer.weight[outputs][:, inputs], layer.bias[outputs], layer.pool)
        errors = []
        for index, x in enumerate(wide):
            output = layer.convolve(x)
            errors.append(output[:, outputs] - cut.convolve(narrow[index]))
            wide[index] = layer.activate(output)
        # Fitting the correction, not the layer, keeps the trained weights where the batches say nothing.
        weight, bias = _least_squares(narrow, errors)
        fitted.append(Layer(cut.weight + weight, cut.bias + bias, layer.pool))
        narrow = [fitted[-1].activate(fitted[-1].convolve(x)) for x in narrow]
    return fitted


def _choose_channels(layers: Sequence[Layer], widths: Sequence[int], batches: Sequence[Tensor]) -> list[Tensor]:
    covariances = [layer.weight.new_zeros(len(layer.weight), len(layer.weight)) for layer in layers]
    for x in batches:
        for layer, covariance in zip(layers, covariances, strict=True):
            x = layer.activate(layer.convolve(x))
            centred = (x - x.mean((0, 2, 3), keepdim=True)).transpose(0, 1).flatten(1)
            covariance += centred @ centred.T / centred.shape[1]
    kept = []
    readers = torch.eye(len(covariances[-1]))
    for layer, covariance, width in reversed(list(zip(layers, covariances, widths, strict=True))):
        kept.append(_most_informative(covariance.cpu().double(), readers.cpu().double(), width).to(covariance.device))
        readers = layer.weight[kept[-1]].permute(0, 2, 3, 1).flatten(0, 2)
    return kept[::-1]


def _most_informative(covariance: Tensor, readers: Tensor, count: int) -> Tensor:
    """Greedily pick the `count` channels that leave the least variance of `readers @ channels` unexplained."""
    floor = 1e-6 * covariance.diagonal().mean() + 1e-30
    read = readers @ covariance
    free = torch.ones(len(covariance), dtype=torch.bool)
    for _ in range(count):
        variance = covariance.diagonal().clamp(min=0) + floor
        best = int((read.square().sum(0) / variance).where(free, -1).argmax())
        explained = covariance[best] / variance[best]
        read = read - read[:, best, None] * explained
        covariance = covariance - covariance[:, best, None] * explained
        free[best] = False
    return (~free).nonzero()[:, 0]


def _least_squares(inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The weight and bias of the 3×3 convolution that best maps `inputs` to `targets`, on a sample of pixels."""
    generator = torch.Generator().manual_seed(0)
    patches, values = [], []
    for x, target in zip(inputs, targets, strict=True):
        n, row, column = (torch.randint(x.shape[axis], (ROWS_PER_BATCH,), generator=generator) for axis in (0, 2, 3))
        patches.append(F.pad(x, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)[n, :, row, column].flatten(1))
        values.append(target[n, :, row, column])
    a, b = torch.cat(patches), torch.cat(values)
    a_mean, b_mean = a.mean(0), b.mean(0)
    a -= a_mean
    gram, moment = (a.T @ a).cpu().double(), (a.T @ (b - b_mean)).cpu().double()
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-12)
    weight = torch.linalg.solve(gram, moment).T.float().to(a.device)
    return weight.reshape(len(weight), -1, 3, 3), b_mean - weight @ a_mean
