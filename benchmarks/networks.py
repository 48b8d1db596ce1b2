"""A training step and an inference of each network."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from crowdops.bench import plain
from crowdops.bench.case import DTYPES, OURS, Case, Contender
from crowdops.bench.cases import Shape, WithNDLoss, label
from crowdops.engine.inference import for_inference
from crowdops.models import DensityModel, MGANet, SPCANet
from crowdops.nn import CountingLoss
from crowdops.reference._tensors import no_autocast

from .floors import convolutions_alone
from .rivals import compiled

PLAIN_FP32 = "plain PyTorch fp32"


class _Step(nn.Module):
    """Returns the paper's loss, with the NDloss of any NDConv in it, and the density."""

    def __init__(self, model: nn.Module, criterion: nn.Module) -> None:
        super().__init__()
        self.model, self.criterion = WithNDLoss(model), criterion

    def forward(self, images: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        density, *nd_loss = self.model(images)
        density = density.to(torch.promote_types(density.dtype, torch.float32))
        with no_autocast(images):
            loss = self.criterion(density, target.to(density.dtype))
        return loss + 1e-3 * nd_loss[0] if nd_loss else loss, density.detach()


def _plain(kind: type[DensityModel], nchw: bool) -> nn.Module:
    model = kind()
    plain.twin(model)
    if nchw:  # our networks begin by going to channels_last
        model.trunk[0].register_forward_pre_hook(lambda _, arguments: arguments[0].contiguous())
    return model


def network(kind: type[DensityModel], shape: Shape, *, training: bool, dtype: str, layout: str) -> Case:
    def job(model: Callable[[], nn.Module], counting_loss: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
        criterion = counting_loss if kind is MGANet else partial(nn.MSELoss, reduction="sum")
        return (lambda: _Step(model(), criterion())) if training else model

    def draw() -> list[Tensor]:
        target = 0.01 * torch.rand(shape[0], 1, -(-shape[2] // kind.stride), -(-shape[3] // kind.stride))
        return [torch.randn(shape), target] if training else [torch.randn(shape)]

    def rival(name: str, dtype: str, layout: str) -> Contender:
        build = job(partial(_plain, kind, layout == "nchw"), plain.CountingLoss)
        return Contender(name, build, dtype=dtype, layout=layout, capturable=kind is not SPCANet)  # as torchvision

    ready = None if training else partial(for_inference, dtype=DTYPES[dtype], patience=0)  # with graphs of its own
    contenders = (
        Contender(OURS, job(kind, CountingLoss), finish=ready, capturable=training),
        rival(PLAIN_FP32, "fp32", "nchw"),
        compiled(rival("", dtype, layout)),
        convolutions_alone(kind, shape, dtype),
    )
    return Case(
        kind.__name__,
        label(shape),
        draw,
        contenders,
        constants=2 if training else 1,
        dtype=dtype,
        layout=layout,
        backward=training,
        optimise=True,
        autocast=True,
        fp32_bar=1e-4,
        kinks=True,
    )
