"""What holds for every operator."""

import pytest
import torch

import crowdops

from ..cases import OPERATORS
from ..harness import (
    VIEWS,
    as_tuple,
    assert_agrees,
    assert_same_bits,
    each_dtype,
    each_layout,
    error,
    evaluate,
    kernel_calls,
)

pytestmark = pytest.mark.parametrize("name", OPERATORS)
SHAPE = (2, 32, 10, 14)


def assert_close(found, expected, bar):
    assert max(error(*pair) for pair in zip(found, expected, strict=True)) <= bar


def test_runs_its_kernels_both_ways(name, device):
    case = OPERATORS[name](*SHAPE).to(device)
    calls = kernel_calls(lambda: evaluate(case.function, case.inputs))
    assert f"{calls[0]}_backward" in calls
    with crowdops.use_reference():
        assert not kernel_calls(lambda: evaluate(case.function, case.inputs))


@each_dtype
@each_layout
def test_agrees_with_fp64(name, dtype, layout, device):
    assert_agrees(OPERATORS[name](*SHAPE).to(device, dtype, layout))


@each_dtype
def test_reference_agrees_with_fp64(name, dtype, device):
    case = OPERATORS[name](*SHAPE).to(device, dtype)
    with crowdops.use_reference():
        if dtype != torch.float32 and name in ("norm_act", "bias_act"):  # rounding before a ReLU or a pool moves kinks
            found, expected = (as_tuple(case.function(*(x.to(d) for x in case.inputs))) for d in (dtype, torch.float64))
            assert_close(found, expected, case.bar)
        else:
            assert_agrees(case)


@each_layout
@pytest.mark.parametrize(
    "shape", [(2, 1, 6, 5), (3, 3, 5, 7), (2, 17, 9, 4), (2, 513, 3, 4), (3, 8, 1, 9), (3, 8, 9, 1), (2, 8, 45, 52)]
)
def test_no_size_is_special(name, shape, layout, device):
    assert_agrees(OPERATORS[name](*shape).to(device, view=layout))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("view", list(VIEWS)[2:])
def test_any_strides(name, view, dtype, device):
    assert_agrees(OPERATORS[name](*SHAPE).to(device, dtype, view))


def test_expanded_input_and_gradient(name, device):
    case = OPERATORS[name](*SHAPE).to(device)

    def run(prepare):
        x = prepare(case.inputs[0][:1].expand(case.inputs[0].shape)).detach().requires_grad_()
        y = as_tuple(case.function(x, *case.inputs[1:]))[0]
        return y, *torch.autograd.grad(y, x, prepare(y.new_ones(()).expand(y.shape)))

    assert_same_bits(run(lambda x: x), run(torch.Tensor.contiguous))


@each_layout
def test_keeps_the_layout(name, layout, either):
    case = OPERATORS[name](*SHAPE).to(either, view=layout)
    y = as_tuple(case.function(*case.inputs))[0]
    last = layout == "channels_last" and y.dim() == 4 and name != "ssim"
    assert y.is_contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


def test_each_gradient_alone(name, device):
    case = OPERATORS[name](*SHAPE).to(device)
    given = [i for i, x in enumerate(case.inputs) if x is not None]
    together = evaluate(case.function, case.inputs)[-len(given) :]
    for i, expected in zip(given, together, strict=True):
        assert error(evaluate(case.function, case.inputs, needs=[i])[-1], expected) <= 1e-5


def test_repeats_bit_for_bit(name, device):
    case = OPERATORS[name](*SHAPE).to(device, view="channels_last")
    first = evaluate(case.function, case.inputs)
    for _ in range(3):
        assert_same_bits(evaluate(case.function, case.inputs), first)


def test_a_graph_can_be_used_twice(name, device):
    case = OPERATORS[name](*SHAPE).to(device)
    leaves = [x.requires_grad_() for x in case.inputs]
    loss = as_tuple(case.function(*leaves))[0].square().sum()
    assert_same_bits(torch.autograd.grad(loss, leaves, retain_graph=True), torch.autograd.grad(loss, leaves))


def test_empty_batch(name, either):
    case = OPERATORS[name](0, 8, 6, 6).to(either)
    y = as_tuple(case.function(*case.inputs))[0]
    assert y.numel() == 0 if y.dim() else y == 0 or y.isnan()  # a sum, or a mean


def test_gradient_of_a_gradient(name, device):
    case = OPERATORS[name](2, 8, 6, 7).to(device)

    def run(dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in case.inputs]
        loss = as_tuple(case.function(*leaves))[0].square().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), leaves)
        return [torch.cat([g.flatten() for g in grads]) for grads in (first, second)]

    assert_close(run(torch.float32), run(torch.float64), 1e-4)


def test_torch_func(name, device):
    frozen = {"training": False} if name in ("norm_act", "strip_block") else {}
    case = OPERATORS[name](2, 8, 6, 7, **frozen).to(device)
    x, direction = case.inputs[0], torch.randn_like(case.inputs[0])

    def loss(x):
        return as_tuple(case.function(x, *case.inputs[1:]))[0].square().sum()

    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(leaf), leaf)
    assert error(torch.func.grad(loss)(x), gradient) <= 1e-4
    assert error(torch.func.jvp(loss, (x,), (gradient,))[1], gradient.square().sum()) <= 1e-4
    assert error(torch.func.vmap(loss)(torch.stack([x, direction])), torch.stack([loss(x), loss(direction)])) <= 1e-4


def test_on_a_side_stream(name, gpu):
    case = OPERATORS[name](*SHAPE).to(gpu)
    expected = evaluate(case.function, case.inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.zeros_like(x) for x in case.inputs]
        torch.cuda._sleep(10_000_000)  # a kernel on another stream would read the zeros
        found = evaluate(case.function, [to.copy_(x) for to, x in zip(late, case.inputs, strict=True)])
    torch.cuda.synchronize()
    assert_close(found[:1], expected[:1], case.bar)
    assert error(found[-len(late)], expected[-len(late)]) <= case.bar


def test_replays_in_a_cuda_graph(name, gpu):
    case = OPERATORS[name](*SHAPE).to(gpu)
    x = case.inputs[0].requires_grad_()

    def run():
        y = as_tuple(case.function(x, *case.inputs[1:]))[0]
        return y.detach(), *torch.autograd.grad(y.square().sum(), x)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        replayed = run()
    x.data.copy_(x.data.flip(3))
    graph.replay()
    assert_close(replayed, run(), case.bar)


def test_on_another_gpu_than_the_current(name, gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        assert_agrees(OPERATORS[name](*SHAPE).to("cuda:1"))
