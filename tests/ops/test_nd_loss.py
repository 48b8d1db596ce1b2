import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import crowdops

from .. import cases
from ..harness import assert_agrees, each_layout

each_form = pytest.mark.parametrize("form", ["printed", "parallelogram", "collinear"])


@each_form
@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
def test_forms_and_reductions(form, reduction, device):
    assert_agrees(cases.nd_loss(3, 18, 17, 19, form, reduction).to(device))


@each_layout
@pytest.mark.parametrize(("dtype", "reduction"), [(torch.float32, "none"), (torch.bfloat16, "sum")])
def test_a_map_large_enough_for_vector_accesses(layout, dtype, reduction, device):
    assert_agrees(cases.nd_loss(3, 18, 130, 170, reduction=reduction).to(device, dtype, layout))


@pytest.mark.parametrize(
    ("form", "by_tap"),
    [
        ("printed", [0, 3, 0, 3, 5, 3, 0, 3, 0]),
        ("parallelogram", [1, 3, 1, 3, 5, 3, 1, 3, 1]),
        ("collinear", [2, 5, 2, 5, 9, 5, 2, 5, 2]),
    ],
)
def test_one_moved_tap_costs_its_squared_coefficients(form, by_tap, either):
    offsets = torch.eye(18, device=either).view(18, 18, 1, 1)
    assert crowdops.nd_loss(offsets, form, "none").flatten().tolist() == [cost for cost in by_tap for _ in "yx"]


def test_no_gradient_flows_through_a_doubled_tap(either):
    offset = torch.zeros(1, 18, 1, 1, device=either)
    offset[0, 8] = 1  # dy of the centre
    crowdops.nd_loss(offset.requires_grad_(), "collinear").backward()
    assert offset.grad[0, ::2].flatten().tolist() == [0, -4, 0, -4, 2, -4, 0, -4, 0]


@pytest.mark.parametrize("form", ["parallelogram", "collinear"])
@given(tall=st.integers(-8, 8), wide=st.integers(-8, 8))
def test_a_stretched_grid_is_free(form, tall, wide, device):
    rows, columns = torch.meshgrid(torch.arange(-1.0, 2), torch.arange(-1.0, 2), indexing="ij")
    offset = torch.stack([rows * tall / 8, columns * wide / 8], -1).view(1, 18, 1, 1)
    assert crowdops.nd_loss(offset.to(device), form) == 0
