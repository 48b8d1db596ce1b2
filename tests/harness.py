"""Judges a function on the kernels against the same function in fp64, on the same rounded inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import crowdops

BARS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
LOOSE_FP32 = 1e-4  # SSIM and the strip block

each_dtype = pytest.mark.parametrize("dtype", BARS, ids=["fp32", "fp16", "bf16"])


@dataclass
class Case:
    function: Callable
    inputs: list  # tensors, or None
    fp32_bar: float = BARS[torch.float32]
    rounds_inside: bool = False  # a block of layers, which in half precision is held to plain PyTorch's error

    @property
    def bar(self):
        dtype = self.inputs[0].dtype
        return self.fp32_bar if dtype == torch.float32 else BARS[dtype]

    def to(self, device, dtype=None, view=None):
        """Its inputs moved and cast, and the maps among them seen through `view`."""
        moved = [x if x is None else x.to(device, dtype) for x in self.inputs]
        inputs = [VIEWS[view](x) if view and x is not None and x.dim() == 4 else x for x in moved]
        return replace(self, inputs=inputs)


def _misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def _sliced(x):
    wide = x.new_full((x.size(0), x.size(1) + 3, x.size(2) + 1, 2 * x.size(3)), torch.nan)
    return wide[:, 2:-1, 1:, ::2].copy_(x)


def _last(view):
    return lambda x: view(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


VIEWS = {
    "nchw": torch.Tensor.contiguous,
    "channels_last": _last(torch.Tensor.contiguous),
    "misaligned": _misaligned,
    "misaligned_last": _last(_misaligned),
    "sliced": _sliced,
    "sliced_last": lambda x: torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)[:, : x.size(1)],
    "transposed": lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
}
each_layout = pytest.mark.parametrize("layout", ["nchw", "channels_last"])


def error(found, expected):
    """The relative L2 error; infinite for a NaN."""
    found, expected = found.detach().double(), expected.detach().double()
    gap = (found - expected).norm().nan_to_num(torch.inf).item()
    return gap and gap / max(expected.norm().item(), 1e-300)


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def evaluate(function, inputs, needs=None):
    """The results, and then the gradients of the inputs in `needs` (all by default) for a fixed upstream gradient."""
    leaves = [x if x is None else x.detach().requires_grad_(needs is None or i in needs) for i, x in enumerate(inputs)]
    results = as_tuple(function(*leaves))
    wanted = [x for x in leaves if x is not None and x.requires_grad]
    outputs = [y for y in results if y.requires_grad]
    if not outputs:
        return list(results)
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/16, which every dtype holds exactly.
    upstream = [((torch.randn(y.shape, generator=generator) + 0.5) * 16).round().div(16).to(y) for y in outputs]
    upstream = [grad + (grad == 0) for grad in upstream]
    return [*results, *torch.autograd.grad(outputs, wanted, upstream)]


def exact(case):
    with crowdops.use_reference():
        return evaluate(case.function, [x if x is None else x.double() for x in case.inputs])


def joined(case, values):
    """For a block, all parameters' gradients as one: a norm makes some of them zero but for rounding."""
    parameters = len(case.inputs) - 1
    if not case.rounds_inside or len(values) <= parameters:
        return values
    return [*values[:-parameters], torch.cat([x.flatten() for x in values[-parameters:]])]


def errors(case, found, expected):
    assert [x.shape for x in found] == [x.shape for x in expected]
    return [error(*pair) for pair in zip(joined(case, found), joined(case, expected), strict=True)]


def judge(case, expected):
    """Each result's error, with its bar."""
    found = errors(case, evaluate(case.function, case.inputs), expected)
    bars = [case.bar] * len(found)
    if case.rounds_inside and case.inputs[0].dtype != torch.float32:
        with crowdops.use_reference():
            bars = [max(case.bar, 1.5 * e) for e in errors(case, evaluate(case.function, case.inputs), expected)]
    return list(zip(found, bars, strict=True))


def assert_agrees(case):
    assert not [(i, e, bar) for i, (e, bar) in enumerate(judge(case, exact(case))) if e > bar]


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)


def record_calls(function):
    """The crowdops operators that `function()` runs, each with its arguments."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "crowdops":
                calls.append((operator, arguments))
            return operator(*arguments, **keywords or {})

    with Recorder():
        function()
    return calls


def kernel_calls(function):
    return [operator.name().split("::")[1] for operator, _ in record_calls(function)]


def allocations(function):
    """The sizes in bytes of all that `function()` allocates, inside the bindings too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = profile.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0]
