import copy

import pytest
import torch
import torch.nn.functional as F

from crowdops import ops

from .. import cases
from ..harness import assert_agrees, each_dtype, each_layout, error, evaluate


@each_dtype
@each_layout
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [(8, 6), (7, 9), (1, 5)], ids=str)
def test_with_a_pool(size, training, layout, dtype, device):
    assert_agrees(cases.norm_act(3, 16, *size, training, pool=True).to(device, dtype, layout))


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"momentum": 0.5, "eps": 0.1}], ids=str)
def test_running_statistics_follow_batch_norm(options, device):
    norm = torch.nn.BatchNorm2d(300, **options).to(device)
    twin = copy.deepcopy(norm).double()
    for step in range(3):
        x = torch.randn(2, 300, 3, 4, device=device) * (step + 1) + step
        assert error(ops.norm_act(x, norm), twin(x.double()).relu()) <= 1e-6
    assert all(error(*pair) <= 1e-6 for pair in zip(norm.buffers(), twin.buffers(), strict=True))


def test_a_norm_that_tracks_nothing_uses_the_batch_in_eval(device):
    assert_agrees(cases.norm_act(2, 8, 5, 6, training=False, track_running_stats=False).to(device))


@each_layout
def test_a_mean_far_from_zero_and_a_wild_first_pixel(layout, device):
    x = torch.randn(2, 8, 30, 30) + 1000
    x[0, :, 0, 0] = 0
    norm = torch.nn.BatchNorm2d(8, momentum=1.0).to(device)
    ops.norm_act(cases.Case(None, [x]).to(device, view=layout).inputs[0], norm)
    assert error(norm.running_var.cpu(), x.double().var((0, 2, 3))) <= 1e-6


def test_ties_and_nans_in_a_pool_go_as_in_pytorch(device):
    x = torch.randint(-1, 3, (2, 8, 7, 7), device=device).float()
    x[0, 0, 3, 3] = torch.nan
    inputs = [x, x.new_zeros(8)]
    found = evaluate(lambda x, bias: ops.norm_act(x, bias, pool=True), inputs)
    expected = evaluate(lambda x, bias: F.max_pool2d((x + bias[:, None, None]).relu(), 2, ceil_mode=True), inputs)
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a, b, equal_nan=True)


def test_an_infinite_input_that_the_relu_cuts_gets_no_gradient(device):
    x = torch.tensor([-torch.inf, 1], device=device).view(1, 1, 1, 2)
    assert evaluate(ops.norm_act, [x, x.new_zeros(1)], needs=[0])[1][0, 0, 0, 0] == 0
