import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import crowdops
from crowdops.nn import NDConv2d, collect_nd_loss

from ..harness import error, kernel_calls


@pytest.fixture
def model(either):
    shared = NDConv2d(4, 4, form="collinear")
    layers = nn.Sequential(NDConv2d(3, 4, dilation=2), shared, nn.Tanh(), shared)
    for name, parameter in layers.named_parameters():
        if "offset_conv" in name:
            nn.init.normal_(parameter, std=0.2)
    return layers.to(either)


@pytest.fixture
def x(either):
    return torch.randn(2, 3, 7, 8, device=either, requires_grad=True)


def by_hand(model, x):
    total = 0
    for layer in model:
        if isinstance(layer, NDConv2d):
            total = total + crowdops.nd_loss(layer.offset_conv(x).tanh(), layer.form)
        x = layer(x)
    return x, total


def collected(model, x, call):
    with collect_nd_loss(model) as nd:
        y = call(x)
    return y, nd.total


def gradients(model, y, total):
    model.zero_grad()
    (y.square().sum() + 0.3 * total).backward()
    return torch.cat([total[None], *(p.grad.flatten() for p in model.parameters())])


def test_starts_as_an_ordinary_convolution(either):
    layer, x = NDConv2d(5, 6, stride=2, dilation=2).to(either), torch.randn(2, 5, 9, 10, device=either)
    assert error(layer(x), F.conv2d(x, layer.weight, layer.bias, 2, 2, 2)) <= 1e-5


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def compiled_checkpoint(model):
    torch.compiler.reset()
    return torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager")


CALLS = {
    "plain": lambda model: model,
    "compiled": compiled,
    "checkpointed": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model: lambda x: checkpoint(model, x, use_reentrant=True),
    "reentrant by layer": lambda model: (
        lambda x: checkpoint(model[2:], checkpoint(model[:2], x, use_reentrant=True), use_reentrant=True)
    ),
    "compiled checkpoint": compiled_checkpoint,
}


@pytest.mark.parametrize("wrap", CALLS.values(), ids=CALLS)
def test_collects_every_call_of_every_layer(wrap, model, x):
    twin, call = copy.deepcopy(model), wrap(model)
    expected = gradients(twin, *by_hand(twin, x))
    for _ in range(2):
        assert error(gradients(model, *collected(model, x, call)), expected) <= 1e-5


def test_a_step_without_the_loss_is_not_touched_by_an_earlier_one(model, x):
    call, nothing = CALLS["reentrant"](model), x.new_zeros(())
    expected = gradients(model, model(x), nothing)
    gradients(model, *collected(model, x, call))
    assert error(gradients(model, call(x), nothing), expected) <= 1e-5


def test_without_gradients(model, x):
    with torch.no_grad():
        assert error(collected(model.eval(), x, model)[1], by_hand(model, x)[1]) <= 1e-5


def test_a_model_without_such_layers_has_no_loss():
    assert collected(nn.ReLU(), torch.ones(1), torch.relu)[1] == 0


def test_an_exception_ends_the_collection(model, x):
    with pytest.raises(RuntimeError, match="already being collected"), collect_nd_loss(model), collect_nd_loss(model):
        pass
    assert collected(model, x, model)[1] > 0


def test_a_hook_on_the_offsets_is_called(model, x):
    expected, seen = gradients(model, *collected(model, x, model)), []
    model[0].offset_conv.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    assert error(gradients(model, *collected(model, x, model)), expected) <= 1e-5
    assert seen == [(2, 18, 7, 8)]
    assert "nd_conv2d" not in kernel_calls(lambda: model[0](x))
