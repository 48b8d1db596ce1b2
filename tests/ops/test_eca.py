import pytest
import torch
import torch.nn.functional as F

import crowdops

from .. import cases
from ..harness import assert_agrees, error


def test_known_values(either):
    x = torch.arange(1.0, 5, device=either).view(1, 4, 1, 1)
    found = crowdops.eca(x, torch.tensor([1.0, 0, 0], device=either))
    assert found.flatten().tolist() == pytest.approx([0.5, 1.4621, 2.6424, 3.8103], abs=1e-4)


@pytest.mark.parametrize(("channels", "taps"), [(40, 1), (40, 5), (3, 9)])
def test_is_a_convolution_along_the_channels(channels, taps, either):
    case = cases.eca(3, channels, 6, 7, taps).to(either)
    x, weight, bias = (t.double() for t in case.inputs)
    gate = F.conv1d(x.mean((2, 3))[:, None], weight, bias, padding=taps // 2).sigmoid()
    assert error(case.function(*case.inputs), x * gate[:, 0, :, None, None]) <= 1e-6
    assert_agrees(case)


def test_many_partial_sums(device):
    assert_agrees(cases.eca(1, 64, 70, 80).to(device, view="channels_last"))


def test_a_half_sum_does_not_overflow(either):
    x = torch.full((1, 2, 1, 4096), 100, dtype=torch.float16, device=either)
    assert error(crowdops.eca(x, torch.tensor([0.01], device=either)), x * torch.tensor(1.0).sigmoid()) <= 2e-3


@pytest.mark.parametrize(("channels", "taps"), [(1, 1), (16, 3), (64, 3), (128, 5), (512, 5), (2048, 7)])
def test_the_default_kernel(channels, taps):
    assert crowdops.nn.ECA(channels).conv.weight.shape == (1, 1, taps)


def test_an_even_kernel_is_refused_when_the_layer_is_built():
    with pytest.raises(ValueError, match="kernel_size must be odd, got 4"):
        crowdops.nn.ECA(8, 4)
