"""A fused module notices any part that its operator would not compute, and calls it."""

import pytest
import torch
from torch import nn

import crowdops
from crowdops.nn import ECA, MFG, ConvNormAct, NDConv2d

from ..harness import error


def doubled(module):
    """As libraries do that move modules between devices: a new `forward` on the instance."""
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)
    return module


def without(norm, *buffers):
    for name in buffers:
        setattr(norm, name, None)
    return norm


def layer():
    return ConvNormAct(nn.Conv2d(8, 8, 1))


SWAPS = {
    "circular ECA": (lambda: ECA(8), "conv", lambda: nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular")),
    "dilated ECA": (lambda: ECA(8), "conv", lambda: nn.Conv1d(1, 1, 3, padding=2, dilation=2)),
    "wrapped ECA": (lambda: ECA(8), "conv", lambda: doubled(nn.Conv1d(1, 1, 3, padding=1))),
    "reflected offsets": (
        lambda: NDConv2d(8, 4),
        "offset_conv",
        lambda: nn.Conv2d(8, 18, 3, 1, 1, padding_mode="reflect"),
    ),
    "grouped offsets": (lambda: NDConv2d(8, 4), "offset_conv", lambda: nn.Conv2d(8, 18, 3, 1, 1, groups=2)),
    "offsets without bias": (lambda: NDConv2d(8, 4), "offset_conv", lambda: nn.Conv2d(8, 18, 3, 1, 1, bias=False)),
    "strided density": (lambda: MFG(8), "density", lambda: nn.Conv2d(8, 1, 1, stride=2)),
    "two densities": (lambda: MFG(8), "density", lambda: nn.Conv2d(8, 2, 1)),
    "density with a ReLU": (lambda: MFG(8), "density", lambda: nn.Sequential(nn.Conv2d(8, 1, 1), nn.ReLU())),
    "wide gate": (lambda: MFG(8), "spatial.conv", lambda: nn.Conv2d(8, 1, 7, padding=3)),
    "no counter": (layer, "norm", lambda: without(nn.BatchNorm2d(8), "num_batches_tracked")),
    "no statistics": (layer, "norm", lambda: without(nn.BatchNorm2d(8), "running_mean", "running_var")),
    "no weight": (layer, "norm", lambda: nn.BatchNorm2d(8, affine=False)),
}


@pytest.mark.parametrize(("build", "name", "part"), SWAPS.values(), ids=SWAPS)
def test_is_called(build, name, part, device):
    module, x = build(), torch.randn(2, 8, 6, 7, device=device) + 1
    module.set_submodule(name, part()) if "." in name else setattr(module, name, part())
    found = module.to(device)(x)
    module.get_submodule(name).register_forward_hook(lambda *_: None)  # now it is called for certain
    with crowdops.use_reference():
        assert error(found, module(x)) <= 1e-5


def test_an_image_without_a_batch(device):
    module, x = layer().to(device), torch.randn(8, 6, 7, device=device)
    assert error(module(x), module(x[None])[0]) <= 1e-6
