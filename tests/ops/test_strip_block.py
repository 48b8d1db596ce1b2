import pytest
import torch
import torch.nn.functional as F

import crowdops
from crowdops.reference.strip_block import _bin_matrix

from .. import cases
from ..harness import allocations, assert_agrees, each_dtype, each_layout, error, kernel_calls


def as_published(block, x):
    """The block in the words of its paper, with no shortcut."""

    def up(small):
        return F.interpolate(small, x.shape[2:], mode="bilinear", align_corners=True)

    a, b = block.conv1_1(x).relu(), block.conv1_2(x).relu()
    fine, coarse = (F.adaptive_avg_pool2d(a, bins) for bins in block.pool_size)
    a = (block.conv2_0(a) + up(block.conv2_1(fine)) + up(block.conv2_2(coarse))).relu()
    columns, rows = F.adaptive_avg_pool2d(b, (1, None)), F.adaptive_avg_pool2d(b, (None, 1))
    b = (up(block.conv2_3(columns)) + up(block.conv2_4(rows))).relu()
    return (x + block.conv3(torch.cat([block.conv2_5(a).relu(), block.conv2_6(b).relu()], 1))).relu()


@pytest.mark.parametrize("training", [True, False])
def test_equals_the_published_block(training, either):
    block = cases.randomise_norms(crowdops.nn.StripPooling(32)).to(either).train(training)
    x = torch.randn(2, 32, 27, 45, device=either)
    assert error(block(x), as_published(block.double(), x.double())) <= 1e-5


def test_has_the_published_keys():
    state = crowdops.nn.StripPooling(16).state_dict()
    layers = ["conv1_1", "conv1_2", *(f"conv2_{i}" for i in range(7)), "conv3"]
    tensors = ["0.weight", "1.weight", "1.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked"]
    assert list(state) == [f"{layer}.{tensor}" for layer in layers for tensor in tensors]
    assert (state["conv2_3.0.weight"].shape, state["conv2_4.0.weight"].shape) == ((4, 4, 1, 3), (4, 4, 3, 1))


@each_layout
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(1, 32, 23, 31), (2, 16, 7, 9), (2, 32, 20, 12)], ids=str)
def test_with_live_relus(shape, training, layout, device):
    """At batch 1 and below 20×20 too, running statistics included."""
    assert_agrees(cases.strip_block(*shape, training, (20, 12), clear=False).to(device, view=layout))


@each_dtype
def test_frozen_statistics(dtype, device):
    assert_agrees(cases.strip_block(2, 32, 10, 14, training=False).to(device, dtype))


def test_one_value_a_channel_is_refused_as_batch_norm_does(either):
    with pytest.raises(ValueError, match=r"more than (1|one) value per channel"):
        crowdops.nn.StripPooling(8).to(either)(torch.randn(1, 8, 1, 9, device=either))


def test_the_backward_stops_at_frozen_layers(device):
    block, x = crowdops.nn.StripPooling(8).to(device), torch.randn(2, 8, 5, 5, device=device)
    everything = len(allocations(block(x).sum().backward))
    block.requires_grad_(False).conv3.requires_grad_()
    assert len(allocations(block(x).sum().backward)) < everything / 3


def hook(block):
    block.conv2_3[0].register_forward_hook(lambda module, inputs, output: output * 2)


def other_norm(block):
    block.conv2_0[1] = torch.nn.GroupNorm(1, 2)


def one_frozen_norm(block):
    block.conv3.eval()


def dilated(block):
    block.conv2_5[0].dilation = block.conv2_5[0].padding = (2, 2)


@pytest.mark.parametrize("change", [hook, other_norm, one_frozen_norm, dilated])
def test_steps_aside_for_its_parts(change, device):
    block, x = crowdops.nn.StripPooling(8), torch.randn(2, 8, 6, 7, device=device)
    change(block)
    block.to(device)
    assert "strip_block" not in kernel_calls(lambda: block(x))
    assert error(block(x), as_published(block, x)) <= 1e-5


@pytest.mark.parametrize(("values", "expected"), [([0, 1, 2, 3, 4], [0.5, 2, 3.5]), ([0, 1], [0, 0.5, 1])])
def test_the_bins_of_an_exported_pool(values, expected):
    row = torch.tensor(values).float().view(1, 1, 1, -1)
    assert (row @ _bin_matrix(row, 3, 3).t()).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("width", [2, 5])
def test_bins_that_overlap_or_repeat(width, device):
    assert_agrees(cases.strip_block(3, 8, 4, width, pool_size=(3, 1), clear=False).to(device))


@each_layout
def test_strip_pool_of_a_long_half_row(layout, either):
    (x,) = cases.Case(None, [torch.full((1, 2, 2, 4096), 100.0)]).to(either, torch.float16, layout).inputs
    rows, columns = crowdops.strip_pool(x)
    assert (rows.shape, columns.shape) == ((1, 2, 2, 1), (1, 2, 1, 4096))
    assert (rows == 100).all()
    assert (columns == 100).all()


@each_dtype
@pytest.mark.parametrize("which", [0, 1])
def test_strip_pool_with_one_result_used(which, dtype, device):
    case = cases.Case(lambda x: crowdops.strip_pool(x)[which], [torch.randn(2, 3, 70, 88)])
    assert_agrees(case.to(device, dtype))
