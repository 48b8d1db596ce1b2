import copy
import pickle
import random
import subprocess
import sys

import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d

import crowdops
from crowdops.nn import ECA, StripPooling

from ..harness import assert_same_bits, each_layout, error, kernel_calls
from .lookalikes import ForeignNet, MeanECA, MixedPooling, PooledECA

SWAPPED = ["deform", "tail.0", "tail.1", "tail.2"]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def decisions(model):
    found = []
    crowdops.convert(model, report=found.append)
    return found


def run(model, images):
    images = images.clone().requires_grad_()
    y = model(images)
    gradients = torch.autograd.grad(y.square().sum(), [images, *model.parameters()])
    return y, gradients[0], torch.cat([gradient.flatten() for gradient in gradients[1:]])


def train(model, optimiser, images):
    optimiser.zero_grad()
    model(images).square().mean().backward()
    optimiser.step()


@each_layout
@pytest.mark.parametrize("training", [True, False])
def test_outputs_gradients_and_statistics_stay_the_same(either, layout, training):
    model = ForeignNet().to(either).train(training)
    original = copy.deepcopy(model).double()
    assert crowdops.convert(model) is model
    images = torch.randn(2, 3, 17, 22, device=either)
    found = run(model, images.to(memory_format=torch.channels_last) if layout == "channels_last" else images)
    expected = run(original, images.double())
    for ours, theirs in zip((*found, *model.buffers()), (*expected, *original.buffers()), strict=True):
        assert error(ours, theirs) < 1e-4


def test_converted_layers_run_the_fused_kernels(device):
    model = crowdops.convert(ForeignNet().to(device))
    calls = kernel_calls(lambda: model(torch.randn(2, 3, 9, 9, device=device)))
    assert {"deform_conv2d", "eca", "strip_block"} <= set(calls)


@pytest.mark.parametrize("order", [1, -1], ids=["published order", "another order"])
def test_checkpoints_and_optimisers_carry_over(order):
    model, images = ForeignNet(order).double(), torch.randn(2, 3, 12, 12, dtype=torch.float64)
    original = copy.deepcopy(model)
    optimisers = [torch.optim.SGD(each.parameters(), 0.01, momentum=0.9) for each in (model, original)]
    for each, optimiser in zip((model, original), optimisers, strict=True):
        train(each, optimiser, images)
    tensors = [id(tensor) for tensor in (*model.parameters(), *model.buffers())]

    assert [decision.name for decision in decisions(model) if decision.swapped] == SWAPPED
    assert [id(tensor) for tensor in (*model.parameters(), *model.buffers())] == tensors
    assert list(model.state_dict()) == list(original.state_dict())
    for each, optimiser in zip((model, original), optimisers, strict=True):
        train(each, optimiser, images)
    torch.testing.assert_close(model.state_dict(), original.state_dict())

    checkpoint = ForeignNet(order).double().state_dict()
    model.load_state_dict(checkpoint, strict=True)
    original.load_state_dict(model.state_dict(), strict=True)
    assert_same_bits(original.state_dict().values(), checkpoint.values())


def test_the_check_disturbs_nothing():
    model = ForeignNet()
    model.tail.append(variant(lambda self, x: nn.functional.dropout(x * self.weights(x), 0.1 * random.random())))
    model.tail[1].conv2_0.eval()
    model.tail[0].eval().requires_grad_(False)
    state, modes = copy.deepcopy(model.state_dict()), {name: part.training for name, part in model.named_modules()}
    dice = torch.get_rng_state(), random.getstate()

    assert [decision.name for decision in decisions(model) if decision.swapped] == SWAPPED
    assert torch.equal(torch.get_rng_state(), dice[0]) and random.getstate() == dice[1]
    assert_same_bits(model.state_dict().values(), state.values())
    assert all(part.training == modes[name] for name, part in model.named_modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model.tail[0].conv.weight.requires_grad


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_callers_modes_do_not_matter(mode):
    with mode():
        assert [decision.name for decision in decisions(ForeignNet().half()) if decision.swapped] == SWAPPED


def variant(forward, base=PooledECA, *arguments):
    return type("Variant", (base,), {"forward": forward})(*arguments)


def changed(module, change):
    change(module)
    return module


def stores_its_weights(self, x):
    self.shown = self.weights(x)
    return x * self.shown


def takes_volumes(self, x):
    flat = x.flatten(2)
    return (flat * self.conv(flat.mean(2).unsqueeze(1)).sigmoid().transpose(1, 2)).view_as(x)


class FrozenNorms(MixedPooling):
    def train(self, mode=True):
        return super().train(False)


class OwnState(PooledECA):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)


class ModulatedDeformConv(nn.Conv2d):
    pass


def nothing(*_):
    return None


NEAR_MISSES = {
    "unaligned corners": (lambda: MixedPooling(align_corners=False), "other outputs"),
    "nearest upsampling": (lambda: MixedPooling(mode="nearest", align_corners=None), "other outputs"),
    "leaky ReLU": (lambda: MixedPooling(act=nn.LeakyReLU), "other outputs"),
    "ReLU6": (lambda: MixedPooling(act=nn.ReLU6), "other outputs"),
    "oblong bins": (lambda: MixedPooling(bins=((20, 10), 12)), "other outputs"),
    "frozen norms": (FrozenNorms, "in training mode"),
    "SyncBatchNorm": (lambda: MixedPooling(norm=nn.SyncBatchNorm), "plain Conv2d and BatchNorm2d"),
    "a difference behind zero weights": (
        lambda: changed(MixedPooling(align_corners=False), lambda m: nn.init.zeros_(m.conv3[1].weight)),
        "other outputs",
    ),
    "hard sigmoid": (lambda: PooledECA(gate=nn.Hardsigmoid), "other outputs"),
    "max-pool": (lambda: PooledECA(pool=nn.AdaptiveMaxPool2d), "other outputs"),
    "circular padding": (lambda: PooledECA(padding_mode="circular"), "pads with zeros"),
    "even kernel": (lambda: PooledECA(4), "must be odd"),
    "a shortcut": (lambda: variant(lambda self, x: x + x * self.weights(x)), "other outputs"),
    "only the weights": (lambda: variant(PooledECA.weights), "input's shape"),
    "a detached mean": (lambda: variant(lambda self, x: x * self.weights(x.detach())), "other gradients"),
    "in place": (lambda: variant(lambda self, x: x.mul_(self.weights(x.clone()))), "overwrites its input"),
    "a rare skip": (lambda: variant(lambda self, x: x if random.random() < 1e-6 else x * self.weights(x)), "random"),
    "large inputs": (lambda: variant(lambda self, x: x if x.size(2) > 999 else x * self.weights(x)), "branches"),
    "an option": (lambda: variant(lambda self, x, gain=1: gain * x * self.weights(x)), "more than one argument"),
    "a side effect": (lambda: variant(stores_its_weights), "stores something"),
    "volumes too": (lambda: variant(takes_volumes), "volumes"),
    "sequences only": (lambda: variant(lambda self, x: self.conv(x)), "could not be checked"),
    "another name": (lambda: nn.Sequential(nn.Conv1d(1, 1, 3)), "named conv"),
    "one more parameter": (lambda: PooledECA(gate=nn.PReLU), "gate.weight"),
    "its own loading": (OwnState, "its own way"),
    "a hook": (lambda: changed(PooledECA(), lambda m: m.register_forward_hook(nothing)), "it has hooks"),
    "a hook on a part": (
        lambda: changed(MixedPooling(), lambda m: m.pool3.register_full_backward_hook(nothing)),
        "pool3 has hooks",
    ),
    "a loading hook": (
        lambda: changed(DeformConv2d(2, 2, 3), lambda m: m.register_load_state_dict_pre_hook(nothing)),
        "has hooks",
    ),
    "a patched forward": (lambda: changed(DeformConv2d(2, 2, 3), lambda m: setattr(m, "forward", nothing)), "replaced"),
    "a subclass's forward": (lambda: variant(nothing, DeformConv2d, 2, 2, 3), "another forward"),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(DeformConv2d(2, 2, 3)), "parameters|hooks"),
    "another library's": (lambda: ModulatedDeformConv(2, 2, 3), "not torchvision's"),
}


@pytest.mark.parametrize(("make", "reason"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_is_left_with_its_reason(make, reason):
    module = make()
    model = nn.ModuleDict({"layer": module})
    (decision,) = decisions(model)
    assert model["layer"] is module and not decision.swapped
    assert str(decision).startswith(f"left layer ({type(module).__name__}): ")
    assert any(part in decision.reason for part in reason.split("|")), decision.reason


def test_a_layer_by_itself_is_returned_with_its_settings():
    class Initialised(DeformConv2d):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    deform = crowdops.convert(Initialised(4, 6, (1, 3), (2, 1), bias=False))
    assert type(deform) is crowdops.nn.DeformConv2d and deform.bias is None and deform.stride == (2, 1)
    block = crowdops.convert(MixedPooling(bins=(7, (4, 4))))
    assert type(block) is StripPooling and block.pool_size == (7, 4)
    gate = crowdops.convert(PooledECA(7, bias=True))
    assert type(gate) is ECA and gate.k_size == 7 and gate.conv.bias is not None


def test_tied_modules_stay_tied():
    shared, other = MeanECA(8), MeanECA(8)
    other.conv = shared.conv
    model = nn.Sequential(shared, nn.ModuleList([shared]), shared, other)
    assert [str(decision) for decision in decisions(model)] == ["swapped 0 (MeanECA)", "swapped 3 (MeanECA)"]
    assert type(model[0]) is ECA and model[0] is model[1][0] is model[2]
    assert model[3].conv is model[0].conv


def test_a_converted_model_copies_and_is_not_converted_twice():
    model = crowdops.convert(ForeignNet()).eval()
    assert decisions(model) == decisions(crowdops.models.SPCANet(width=0.05)) == []
    images = torch.randn(1, 3, 8, 8)
    assert torch.equal(pickle.loads(pickle.dumps(model))(images), model(images))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="model must be"):
        crowdops.convert(ForeignNet().state_dict())
    with pytest.raises(TypeError, match="report must be a function such as print"):
        crowdops.convert(ForeignNet(), report=True)
    with pytest.raises(TypeError, match="before scripting"):
        crowdops.convert(torch.jit.script(nn.ReLU()))


def test_torchvision_is_never_imported():
    code = "import sys, crowdops; crowdops.convert(crowdops.nn.MFG(4)); assert 'torchvision' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
