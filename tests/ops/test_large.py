"""Sizes at which a 32-bit offset would wrap. The last rows are checked, since they lie beyond it."""

import torch
import torch.nn.functional as F

import crowdops
from crowdops import ops

from ..harness import allocations, error


def test_over_2_to_the_31_column_entries(large):
    x = torch.randn(1, 700, 700, 512, device=large).permute(0, 3, 1, 2)
    weight, offset, found = torch.randn(512, 128, 3, 3, device=large), x.new_zeros(1, 18, 700, 700), []
    largest = max(allocations(lambda: found.append(crowdops.deform_conv2d(x, offset, weight, padding=1))))
    assert largest <= 9 * (512 // 9 + 8) * x[:, 0].nbytes + (2 << 20)  # a ninth of the channels, to a whole vector
    expected = F.conv2d(x[..., -4:, :].double(), weight.double(), padding=1, groups=4)
    assert error(found[0][..., -3:, :], expected[..., 1:, :]) <= 1e-5


def test_over_2_to_the_31_elements(large):
    """All rows are alike but the last, so that a small map tells the answers."""
    small = torch.randn(1, 2, 4096, 512, device=large).bfloat16()
    x = small[:, :1].repeat(1, 1030, 1, 1)
    x[:, -1] = small[:, 1]
    x, small = x.permute(0, 3, 1, 2), small.permute(0, 3, 1, 2).double()
    bias, weight = torch.randn(512, device=large), torch.randn(1, device=large) * 50

    assert error(crowdops.strip_pool(x)[0][:, :, -2:], small.mean(3, keepdim=True)) <= 1e-2
    assert error(ops.norm_act(x, bias, pool=True)[:, :, -1:], ops.norm_act(small, bias.double(), pool=True)) <= 1e-2
    means = (1029 * small[:, :, :1] + small[:, :, 1:]).mean(3, keepdim=True) / 1030
    assert error(crowdops.eca(x, weight)[:, :, -2:], small * (weight * means).sigmoid()) <= 1e-2
