"""What no implementation gets far below: cuDNN's ordinary convolutions, memory's bandwidth, and autograd's overhead."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crowdops.bench.case import DTYPES, Case, Contender
from crowdops.bench.meters import eager_time
from crowdops.nn import ConvNormAct

ORDINARY = "ordinary convolution"


def ordinary_convolution(geometry: dict[str, Any]) -> Contender:
    def run(x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(x, weight, bias, groups=x.size(1) // weight.size(1), **geometry)

    return Contender(ORDINARY, lambda: run, floor=True)


class _Convolutions(nn.Module):
    """The 3×3 convolutions of a network as ordinary ones, each on a random input of its own."""

    def __init__(self, model: nn.Module, shape: tuple[int, int, int, int]) -> None:
        super().__init__()
        self.convs, self.inputs = nn.ModuleList(), nn.ParameterList()
        probe = 32  # pixels; any multiple of the coarsest stride

        def note(layer: Any, arguments: tuple[Tensor]) -> None:
            conv, stride = layer.conv, probe // arguments[0].size(2)
            self.convs.append(
                nn.Conv2d(conv.in_channels, conv.out_channels, 3, 1, conv.padding, conv.dilation, bias=False)
            )
            self.inputs.append(torch.randn(shape[0], conv.in_channels, -(-shape[2] // stride), -(-shape[3] // stride)))

        for layer in model.modules():
            if isinstance(layer, ConvNormAct):
                layer.register_forward_pre_hook(note)
        model.eval()(torch.zeros(1, 3, probe, probe))

    def forward(self, *_: Tensor) -> list[Tensor]:
        inputs = [self.inputs[0].detach(), *list(self.inputs)[1:]]  # images get no gradient
        return [conv(x) for conv, x in zip(self.convs, inputs, strict=True)]


def convolutions_alone(network: Callable[[], nn.Module], shape: tuple[int, int, int, int], dtype: str) -> Contender:
    def build() -> nn.Module:
        return _Convolutions(network(), shape)

    # Cast here, or autocast would add a pass over every input.
    return Contender("its convolutions alone", build, finish=lambda module: module.to(DTYPES[dtype]), floor=True)


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def measure_limits(device: torch.device) -> dict[str, float]:
    """The bytes that a large copy reads and writes in a second, and the seconds of an empty `autograd.Function`."""
    source = torch.rand(1 << (28 if device.type == "cuda" else 25), device=device)
    target = source.clone()
    x = torch.ones(8, device=device, requires_grad=True)
    return {
        "bandwidth": 2 * source.nbytes / eager_time(lambda: target.copy_(source), device, 0.2),
        "empty forward": eager_time(lambda: _Empty.apply(x), device, 0.2),
        "empty forward+backward": eager_time(lambda: torch.autograd.grad(_Empty.apply(x), x, x), device, 0.2),
    }


def memory_floor(case: Case, limits: dict[str, float]) -> float | None:
    """The seconds that the case's passes over memory take at the measured bandwidth."""
    if case.traffic is None:
        return None
    return case.traffic[case.backward] * DTYPES[case.dtype].itemsize / limits["bandwidth"]
