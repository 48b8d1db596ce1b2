import pytest
import torch

import crowdops

from .. import cases
from ..harness import assert_agrees, each_dtype, each_layout, error, evaluate, kernel_calls


def spelled_out(x, gate_weight, gate_bias, gamma, weight, bias):
    features = x.flatten(2)
    spatial = x * torch.conv2d(x, gate_weight, gate_bias).sigmoid()
    channel = gamma * (features @ features.mT).softmax(-1) @ features + features
    return torch.conv2d(spatial + channel.view_as(x), weight, bias)


@pytest.mark.parametrize("logits", [0.5, 5.0, 5e5])
def test_equals_the_two_attentions_spelled_out(logits, either):
    case = cases.mfg_head(2, 24, 9, 12, logits).to(either)
    found, expected = evaluate(case.function, case.inputs), evaluate(spelled_out, [x.double() for x in case.inputs])
    assert max(error(*pair) for pair in zip(found, expected, strict=True)) <= 1e-5


@each_dtype
@each_layout
def test_positive_features_as_after_a_relu(dtype, layout, device):
    case = cases.mfg_head(2, 136, 20, 18, logits=4.0)
    case.inputs[0] = case.inputs[0].relu()
    assert_agrees(case.to(device, dtype, layout))


def test_half_features_whose_products_overflow_half(either):
    assert_agrees(cases.mfg_head(1, 16, 30, 30, logits=5e5).to(either, torch.float16))


def test_a_hook_makes_the_module_run_its_parts(device):
    head, x = crowdops.nn.MFG(16).to(device), torch.randn(2, 16, 5, 6, device=device) / 4
    head.channel.gamma.data.fill_(0.5)
    fused, seen = head(x), []
    assert kernel_calls(lambda: head(x)) == ["mfg_head"]
    head.spatial.register_forward_hook(lambda *_: seen.append(True))
    assert error(head(x), fused) <= 1e-5
    assert seen
