import importlib

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import crowdops

from .. import cases
from ..harness import allocations, assert_agrees, assert_same_bits, each_dtype, each_layout, error, evaluate

GEOMETRIES = {
    "narrowing": {"out": 8},
    "widening": {"out": 48},
    "v1": {"out": 8, "mask": False, "bias": False},
    "dilated": {"out": 16, "padding": 2, "dilation": 2},
    "strided": {"out": 3, "stride": 2},
    "uneven": {"out": 24, "kernel": (2, 5), "stride": (2, 1), "padding": (0, 3), "dilation": (3, 1)},
    "pointwise": {"out": 8, "kernel": 1, "padding": 0},
    "groups": {"out": 16, "groups": 2},
    "offset groups": {"out": 8, "offset_groups": 4},
    "crossing groups": {"out": 9, "groups": 3, "offset_groups": 2},
    "depthwise": {"out": 48, "groups": 48, "offset_groups": 3, "stride": 2},
    "depth multiplier": {"out": 96, "groups": 48},
}
each_geometry = pytest.mark.parametrize("options", GEOMETRIES.values(), ids=GEOMETRIES)


def set_workspace(monkeypatch, size):
    monkeypatch.setattr(importlib.import_module("crowdops.ops.deform_conv2d"), "WORKSPACE", size)
    monkeypatch.setattr(importlib.import_module("crowdops.reference.deform_conv2d"), "WORKSPACE", size // 4)


@each_geometry
@each_dtype
def test_agrees_with_fp64(options, dtype, device):
    assert_agrees(cases.deform(2, 48, 9, 11, **options).to(device, dtype))


@each_geometry
def test_agrees_with_torchvision(options, either):
    case = cases.deform(2, 48, 9, 11, **options)
    geometry = [options.get(name, 1) for name in ("stride", "padding", "dilation")]
    expected = evaluate(
        lambda x, offset, weight, bias, mask: torchvision.ops.deform_conv2d(x, offset, weight, bias, *geometry, mask),
        case.to("cpu", torch.float64).inputs,
    )
    for dtype, bar in ((torch.float64, 1e-12), (torch.float32, 1e-5)):
        found = evaluate(case.function, case.to(either, dtype).inputs)
        assert max(error(a.cpu(), b) for a, b in zip(found, expected, strict=True)) <= bar


@each_geometry
@pytest.mark.parametrize("workspace", [0, 60_000, 400_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_in_pieces(options, workspace, dtype, either, monkeypatch):
    case = cases.deform(3, 48, 9, 11, **{**options, "out": 40} if options["out"] == 8 else options)
    set_workspace(monkeypatch, workspace)
    assert_agrees(case.to(either, dtype))


@each_layout
@pytest.mark.parametrize("workspace", [0, 100_000, 1 << 27])
@pytest.mark.parametrize(
    "options",
    [{"form": "collinear", "out": 24}, {"form": "printed", "stride": 2, "out": 17}, {"form": None, "padding": 0}],
    ids=str,
)
def test_nd_conv2d(options, workspace, layout, device, monkeypatch):
    set_workspace(monkeypatch, workspace)
    case = cases.nd_conv(3, 16, 9, 11, **options).to(device, view=layout)
    if options["form"] is None:
        both, case.function = case.function, lambda *inputs: both(*inputs)[0]
    assert_agrees(case)


def test_nd_conv2d_with_only_its_loss_used(device):
    case = cases.nd_conv(2, 16, 6, 7).to(device)
    x, offset_weight, *rest = case.inputs
    assert_agrees(
        cases.Case(lambda *inputs: case.function(*inputs, *(p.to(inputs[0]) for p in rest))[1], [x, offset_weight])
    )


@pytest.mark.parametrize(
    ("y", "x", "expected"),
    [
        (1, 1, (16, 112, 16)),
        (0.5, 0.5, (6.75, 10.5, 4.5)),
        (2.5, 1, (64, -128, 64)),
        (-1, 1, (0, 2, 0)),
        (1, -1, (0, 0, 8)),
        *[(y, 1, (0, 0, 0)) for y in (-1.0001, 3, 1e10, -1e10, torch.inf, -torch.inf)],
    ],
)
@pytest.mark.parametrize("channels", [(1, 1), (2, 1), (1, 2)], ids=["depthwise", "project", "sample"])
def test_borders(y, x, expected, channels, either):
    image = torch.tensor([[1.0, 2, 4], [8, 16, 32], [64, 128, 256]], device=either).expand(1, channels[0], 3, 3)
    offset = torch.zeros(1, 2, 3, 3, device=either)
    offset[0, :, 0, 0] = torch.tensor([y, x])
    weight = torch.full((channels[1], channels[0], 1, 1), 1 / channels[0], device=either)
    value = crowdops.deform_conv2d(image, offset.requires_grad_(), weight)[0, 0, 0, 0]
    (slope,) = torch.autograd.grad(value, offset)
    assert (value.item(), *slope[0, :, 0, 0].tolist()) == expected


@pytest.mark.parametrize("batch", [0, 1, 37, 80])
def test_zero_offsets_give_conv2d(batch, either):
    x, _, weight, bias, _ = cases.deform(batch, 8, 5, 6, out=4).to(either).inputs
    offset = x.new_zeros(batch, 18, 5, 6)
    found = evaluate(lambda x, w, b: crowdops.deform_conv2d(x, offset, w, b, padding=1), [x, weight, bias])
    expected = evaluate(lambda x, w, b: F.conv2d(x, w, b, padding=1), [x.double(), weight.double(), bias.double()])
    assert max(error(*pair) for pair in zip(found, expected, strict=True)) <= 1e-5
    assert batch or not found[2].any()


def test_half_input_with_fp32_offsets(either):
    case = cases.deform(2, 16, 7, 8).to(either)
    case.inputs = [x if i in (1, 4) else x.bfloat16() for i, x in enumerate(case.inputs)]
    assert_agrees(case)
    assert [x.dtype for x in evaluate(case.function, case.inputs)[1:]] == [x.dtype for x in case.inputs]


def test_autocast_lowers_all_but_offset_and_mask(either):
    case = cases.deform(2, 16, 7, 8).to(either)
    x, offset, weight, bias, mask = case.inputs
    bias.copy_(bias.bfloat16())
    with torch.autocast(either.type, torch.bfloat16):
        y = case.function(*case.inputs)
    assert_same_bits([y], [case.function(x.bfloat16(), offset, weight.bfloat16(), bias.bfloat16(), mask)])


def test_position_and_offset_are_not_added_in_half(either):
    row = (torch.arange(2100, device=either) % 2).half().view(1, 1, 1, -1)
    offset = torch.tensor([0, 0.25], device=either).half().view(1, 2, 1, 1).expand(1, 2, 1, 2100)
    assert (crowdops.deform_conv2d(row, offset, row.new_ones(1, 1, 1, 1))[..., ::2] == 0.25).all()


def test_a_tiny_negative_offset_keeps_its_cell(either):
    row = torch.arange(3000.0, device=either).square().view(1, 1, 1, -1) / 4
    offset = torch.tensor([0, -1e-6], device=either).view(1, 2, 1, 1).repeat(1, 1, 1, 3000).requires_grad_()
    crowdops.deform_conv2d(row, offset, row.new_ones(1, 1, 1, 1)).sum().backward()
    torch.testing.assert_close(offset.grad[0, 1, 0, 1:], row.flatten().diff(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"out": 4}, {"out": 16}, {"out": 8, "groups": 8}], ids=str)
def test_a_nan_offset_spoils_one_pixel(options, either):
    case = cases.deform(2, 8, 6, 7, **options).to(either)
    case.inputs[1][1, 5, 2, 3] = torch.nan
    y = evaluate(case.function, case.inputs)[0]
    assert y[1, :, 2, 3].isnan().all()
    assert y.isnan().sum() == y.size(1)


def test_more_than_65535_planes(device):
    assert_agrees(cases.deform(1030, 64, 1, 2, kernel=1, padding=0).to(device))


@pytest.mark.parametrize("out", [4, 8])
def test_every_sample_at_one_pixel(out, device):
    case = cases.deform(1, 8, 40, 50, out=out).to(device)
    y, x, tap = torch.arange(40.0).view(-1, 1), torch.arange(50.0), torch.arange(9).view(-1, 1, 1)
    dy, dx = torch.broadcast_tensors(20.25 - (y + tap // 3 - 1), 7.5 - (x + tap % 3 - 1))
    case.inputs[1] = torch.stack([dy, dx], 1).view(1, 18, 40, 50).to(device)
    assert_agrees(case)
    assert_same_bits(evaluate(case.function, case.inputs), evaluate(case.function, case.inputs))


def test_twenty_backward_passes_give_the_same_bits(either, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    case = cases.deform(2, 16, 9, 11).to(either)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [evaluate(case.function, case.inputs) for _ in range(20)]
    finally:
        torch.use_deterministic_algorithms(False)
    for run in runs[1:]:
        assert_same_bits(run, runs[0])


def test_second_derivatives():
    case = cases.deform(1, 2, 3, 4, out=1, kernel=2).to("cpu", torch.float64)
    inputs = [x.requires_grad_() for x in case.inputs]
    assert torch.autograd.gradcheck(case.function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(case.function, inputs, fast_mode=True)


@pytest.mark.parametrize("out", [56, 64])
def test_the_workspace_is_bounded(out, either, monkeypatch):
    case = cases.deform(1, 64, 20, 20, out=out).to(either)
    evaluate(case.function, case.inputs)  # cuBLAS allocates on first use
    unbounded = max(allocations(lambda: evaluate(case.function, case.inputs)))
    set_workspace(monkeypatch, 1 << 16)
    assert max(allocations(lambda: evaluate(case.function, case.inputs))) < unbounded / 3


def test_no_work_for_gradients_that_nobody_needs(device):
    case = cases.deform(2, 16, 7, 8).to(device, view="channels_last")

    def work(*needs):
        return len(allocations(lambda: evaluate(case.function, case.inputs, needs)))

    work(0, 1, 2)  # cuBLAS allocates on first use
    assert work(3) < work(1) < work(1, 2) < work(0, 1, 2)  # bias, offset, and weight, and input


@given(dy=st.integers(-3, 3), dx=st.integers(-3, 3), seed=st.integers(0, 99))
def test_whole_offsets_shift_the_image(dy, dx, seed, device):
    torch.manual_seed(seed)
    x, _, weight, _, _ = cases.deform(1, 8, 6, 7, out=4).to(device).inputs
    offset = x.new_tensor([dy, dx]).repeat(9).view(1, 18, 1, 1).expand(1, 18, 6, 7)
    expected = F.conv2d(F.pad(x, (1 - dx, 1 + dx, 1 - dy, 1 + dy)).double(), weight.double())
    assert error(crowdops.deform_conv2d(x, offset, weight, padding=1), expected) <= 1e-5
