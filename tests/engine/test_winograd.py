"""The CPU's fast convolution against `F.conv2d` in fp64, alone and inside training and counting."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from crowdops.engine import winograd
from crowdops.engine.inference import for_inference
from crowdops.engine.recipes import PAPERS
from crowdops.engine.train import train
from crowdops.engine.winograd import WinogradConv2d, use_winograd
from crowdops.models import CSRNet, MGANet, SPCANet
from crowdops.nn import ConvNormAct

from ..harness import error
from . import tiny


def exact_results(conv, x, grad):
    x, weight, bias = (value.detach().double().requires_grad_() for value in (x, conv.weight, conv.bias))
    y = F.conv2d(x, weight, bias, padding=conv.padding, dilation=conv.dilation)
    return y, *torch.autograd.grad(y, (x, weight, bias), grad.double())


def our_results(conv, x, grad):
    y = conv(x.requires_grad_())
    return y, *torch.autograd.grad(y, (x, conv.weight, conv.bias), grad)


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, WinogradConv2d)]


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 27), st.integers(1, 27)),
    outputs=st.integers(1, 5),
    dilation=st.integers(1, 2),
    piece=st.integers(1, 60),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_any_shape_in_any_pieces_is_the_convolution(shape, outputs, dilation, piece, layout):
    torch.manual_seed(0)
    conv = WinogradConv2d(shape[1], outputs, 3, padding=dilation, dilation=dilation).double()
    x = torch.randn(shape, dtype=torch.float64).contiguous(memory_format=layout)
    grad = torch.randn(shape[0], outputs, *shape[2:], dtype=torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "PIECE", piece)
        patch.setattr(winograd, "MIN_PIXELS", 0)
        results = our_results(conv, x, grad)
    for ours, exact in zip(results, exact_results(conv, x, grad), strict=True):
        torch.testing.assert_close(ours, exact, rtol=0, atol=1e-11)


@pytest.mark.parametrize("dilation", [1, 2])
def test_fp32_rounds_within_a_few_millionths(dilation):
    torch.manual_seed(0)
    conv = WinogradConv2d(512, 128, 3, padding=dilation, dilation=dilation)
    x, grad = torch.randn(2, 512, 24, 25).relu(), torch.randn(2, 128, 24, 25)
    for ours, exact in zip(our_results(conv, x, grad), exact_results(conv, x, grad), strict=True):
        assert error(ours, exact) < 3e-6


def test_a_frozen_input_or_filter_leaves_the_other_gradient_right():
    torch.manual_seed(0)
    conv = WinogradConv2d(3, 2, 3, padding=1).double()
    x, grad = torch.randn(1, 3, 32, 33).double(), torch.randn(1, 2, 32, 33).double()
    _, grad_x, grad_weight, _ = exact_results(conv, x, grad)
    torch.testing.assert_close(torch.autograd.grad(conv(x), conv.weight, grad)[0], grad_weight)
    conv.requires_grad_(False)
    torch.testing.assert_close(torch.autograd.grad(conv(x.requires_grad_()), x, grad)[0], grad_x)


def test_only_plain_wide_fp32_convolutions_are_taken():
    hooked = nn.Conv2d(128, 128, 3, padding=1)
    hooked.register_forward_hook(lambda *_: None)
    convs = [
        nn.Conv2d(128, 128, 3, padding=1),
        nn.Conv2d(128, 128, 3, padding=2, dilation=2),
        nn.Conv2d(64, 128, 3, padding=1),
        nn.Conv2d(128, 128, 3),
        nn.Conv2d(128, 128, 3, padding=1, stride=2),
        nn.Conv2d(128, 128, 3, padding=1, groups=2),
        nn.Conv2d(128, 128, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(128, 128, 3, padding=1, dtype=torch.bfloat16),
        nn.Conv2d(128, 128, 3, padding=1, device="meta"),
        hooked,
    ]
    model = nn.Sequential(*map(ConvNormAct, convs))
    before = model.state_dict(keep_vars=True)
    use_winograd(model)
    assert converted(model) == ["0.conv", "1.conv"]
    assert all(value is before[name] for name, value in model.state_dict(keep_vars=True).items())


@pytest.mark.parametrize("network", [SPCANet, MGANet, CSRNet])
def test_a_network_keeps_its_density_and_gradients(network, monkeypatch):
    monkeypatch.setattr(winograd, "MIN_PIXELS", 0)
    torch.manual_seed(0)
    plain, images = network(width=0.25).eval(), torch.randn(2, 3, 41, 56)
    fast = copy.deepcopy(plain)
    use_winograd(fast)
    assert converted(fast)
    densities = [model(images) for model in (fast, plain)]
    assert error(*densities) < 1e-5
    assert error(for_inference(plain)(images), densities[1]) < 1e-5
    assert not converted(plain)
    gradients = [
        torch.cat([grad.flatten() for grad in torch.autograd.grad(density.sum(), list(model.parameters()))])
        for model, density in zip((fast, plain), densities, strict=True)
    ]
    assert error(*gradients) < 1e-4


def test_a_run_trains_through_it_and_hands_back_a_plain_model(dataset, tmp_path, monkeypatch):
    plan = tiny.plan(dataset, replace(PAPERS["csrnet"], rate=0.01), 3, architecture="csrnet")
    plain = train(plan, tmp_path / "plain", "cpu").model
    monkeypatch.setattr(winograd, "MIN_PIXELS", 0)
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 0)
    with mock.patch.object(winograd, "_add_overlapping", wraps=winograd._add_overlapping) as backward:
        fast = train(plan, tmp_path / "fast", "cpu").model
    assert backward.called and not converted(fast)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
