"""The modules and the networks inside the usual machinery of a training loop."""

import copy
import io
import pickle

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import crowdops
from crowdops import models
from crowdops.nn import collect_nd_loss

from ..cases import randomise_norms
from ..harness import error, kernel_calls


class Deformable(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets, self.conv = nn.Conv2d(8, 18, 1), crowdops.nn.DeformConv2d(8, 4, 3, padding=1)

    def forward(self, x):
        return self.conv(x, self.offsets(x))


class Loss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.conv, self.loss = nn.Conv2d(8, 18, 1), loss

    def forward(self, x):
        y = self.conv(x)
        return (self.loss(y) if isinstance(self.loss, crowdops.nn.NDLoss) else self.loss(y[:, :8], x)).log()


MODULES = {
    "DeformConv2d": Deformable,
    "NDConv2d": lambda: crowdops.nn.NDConv2d(8, 4, dilation=2),
    "StripPooling": lambda: crowdops.nn.StripPooling(8),
    "ECA": lambda: crowdops.nn.ECA(8),
    "MFG": lambda: crowdops.nn.MFG(8),
    "SpatialAttention": lambda: crowdops.nn.SpatialAttention(8),
    "ChannelAttention": crowdops.nn.ChannelAttention,
    "ConvNormAct": lambda: crowdops.nn.ConvNormAct(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), pool=True),
    "NDLoss": lambda: Loss(crowdops.nn.NDLoss(reduction="mean")),
    "SSIMLoss": lambda: Loss(crowdops.nn.SSIMLoss(data_range=1)),
    "CountingLoss": lambda: Loss(crowdops.nn.CountingLoss(data_range=1)),
}
NETWORKS = {name: lambda name=name: getattr(models, name)(width=1 / 32) for name in ("SPCANet", "MGANet", "CSRNet")}
# torch 2.11 ties every graph with a max_pool2d in it to even or to odd sizes.
OTHER_IMAGES = (3, 3, 75, 58) if torch.__version__ >= "2.14" else (3, 3, 82, 51)
BUILDERS = MODULES | NETWORKS
everything = pytest.mark.parametrize("name", BUILDERS)


def build(name, device):
    """The module, and a source of inputs of a smaller (0) and a larger (1) size."""
    module = randomise_norms(BUILDERS[name]())
    for key, parameter in module.named_parameters():
        if "offset_conv" in key or "gamma" in key:
            nn.init.normal_(parameter, std=0.1)
    shapes = [(2, 3, 50, 67), OTHER_IMAGES] if name in NETWORKS else [(2, 8, 9, 12), (3, 8, 13, 10)]
    return module.to(device), lambda size=0: torch.randn(shapes[size], device=device) / 2


def step(module, x, call=None):
    """The output, all gradients and all buffers after one forward and backward."""
    module.zero_grad()
    y = (module if call is None else call)(x.detach().requires_grad_())
    y.float().square().mean().backward()
    gradients = torch.cat([p.grad.flatten() for p in module.parameters()])
    return y, gradients, torch.cat([y.new_zeros(1), *(b.flatten() for b in module.buffers())])


def assert_close(found, expected, bar=1e-4):
    assert max(error(*pair) for pair in zip(found, expected, strict=True)) <= bar


@everything
def test_compiles_whole_with_dynamic_shapes(name, either):
    torch.compiler.reset()
    module, draw = build(name, either)
    twin = copy.deepcopy(module)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    x, larger = draw(), draw(1)
    assert_close(step(module, x, compiled), step(twin, x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(step(module, larger, compiled), step(twin, larger))


@pytest.mark.parametrize("name", ["StripPooling", "NDConv2d", "ConvNormAct"])
def test_inductor_finds_the_strides_that_the_fake_kernels_promise(name, device):
    torch.compiler.reset()
    module, draw = build(name, device)
    twin, x = copy.deepcopy(module), draw().contiguous(memory_format=torch.channels_last)
    assert_close(step(module, x, torch.compile(module, fullgraph=True)), step(twin, x))


@everything
def test_exports_with_a_dynamic_size(name, either):
    module, draw = build(name, either)
    size = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program, file = torch.export.export(module.eval(), (draw(),), dynamic_shapes=(size,)), io.BytesIO()
    torch.export.save(program, file)
    x = draw(1)
    assert error(torch.export.load(file).module()(x), module(x)) <= 1e-5


def test_an_exported_block_under_an_autocast_that_it_was_not_traced_in(device):
    module, draw = build("StripPooling", device)
    x = draw()
    exported = torch.export.export(module.eval(), (x,)).module()
    with torch.autocast(device.type, torch.bfloat16):
        y = exported(x)
    assert error(y, module(x)) <= 1e-2


@everything
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(name, reentrant, either):
    module, draw = build(name, either)
    twin, x = copy.deepcopy(module), draw()
    assert_close(step(module, x, lambda x: checkpoint(module, x, use_reentrant=reentrant))[:2], step(twin, x)[:2])


@everything
def test_copies_and_pickles_after_a_step(name, device):
    module, draw = build(name, device)
    x = draw()
    with collect_nd_loss(module):
        step(module, x)
        twins = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    expected = step(module, x)
    for twin in twins:
        assert_close(step(twin, x), expected)


@everything
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_autocast_with_a_grad_scaler(name, dtype, either):
    module, draw = build(name, either)
    x, before = draw(), copy.deepcopy(module.eval())
    optimiser, scaler = torch.optim.SGD(module.parameters(), 1.0), torch.amp.GradScaler(either.type, init_scale=256.0)
    with torch.autocast(either.type, dtype):
        y = module(x)
    scaler.scale(y.float().square().mean()).backward()
    scaler.step(optimiser)
    moved = torch.cat(
        [(old - new).flatten() for old, new in zip(before.parameters(), module.parameters(), strict=True)]
    )
    expected, gradients, _ = step(before, x)
    assert error(y, expected) <= 3e-2
    assert torch.cosine_similarity(moved, gradients, 0) > 0.98
    assert y.dtype == torch.float32 or not (name in NETWORKS or "Loss" in name)


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@everything
def test_distributed_data_parallel(name, device, process_group):
    module, draw = build(name, device)
    twin, parallel = copy.deepcopy(module), nn.parallel.DistributedDataParallel(module)
    for x in (draw(), draw(1)):  # the second step fails if the first left a parameter without a gradient
        with collect_nd_loss(parallel) as found, collect_nd_loss(twin) as expected:
            assert_close(step(module, x, parallel), step(twin, x))
        assert_close([found.total], [expected.total])


@pytest.mark.parametrize("name", ["StripPooling", "MFG", "NDConv2d"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_gradients_have_the_exact_strides_that_ddp_expects(name, layout, device):
    module, draw = build(name, device)
    parameters = list(module.to(memory_format=layout).parameters())
    gradients = torch.autograd.grad(module(draw()).sum(), parameters)
    assert [gradient.stride() for gradient in gradients] == [parameter.stride() for parameter in parameters]


@pytest.mark.parametrize("name", ["StripPooling", "ConvNormAct", "SPCANet"])
def test_sync_batch_norm_is_called_and_not_fused(name, device):
    module, draw = build(name, device)
    synced, x = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(module)), draw()
    assert_close(step(synced, x), step(module, x))
    assert not {"norm_act", "strip_block"} & set(kernel_calls(lambda: synced(x)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["script", "trace", "fx"])
def test_deform_conv2d_scripts_and_traces(how, either):
    module, draw = build("DeformConv2d", either)
    twin, file = copy.deepcopy(module), io.BytesIO()
    if how == "fx":
        converted = torch.fx.symbolic_trace(module)
    else:
        torch.jit.save(torch.jit.script(module) if how == "script" else torch.jit.trace(module, draw()), file)
        converted = torch.jit.load(io.BytesIO(file.getvalue()))
    x = draw(1)
    assert error(step(converted, x)[1].norm(), step(twin, x)[1].norm()) <= 1e-5
    assert error(converted(x), twin(x)) <= 1e-5


def test_deform_conv2d_starts_as_torchvisions_does():
    layers = []
    for kind in (crowdops.nn.DeformConv2d, torchvision.ops.DeformConv2d):
        torch.manual_seed(3)
        layers.append(kind(6, 4, (3, 2), 2, 1, 2, 2))
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))
