import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

import crowdops

from .. import cases
from ..harness import LOOSE_FP32, Case, assert_agrees, error

Y, X = torch.meshgrid(torch.arange(32.0), torch.arange(32.0), indexing="ij")
A = (0.5 + 0.4 * torch.sin(X / 3) * torch.cos(Y / 5))[None, None]
K = ((X + Y) % 2)[None, None]
B = 0.8 * A + 0.1 * K


def valid(x, y, device, data_range=1):
    return crowdops.ssim(x.to(device), y.to(device), data_range=data_range, padding="valid")


@pytest.mark.parametrize(
    ("x", "y", "expected", "within"),
    [(A, B, 0.833241, 1e-6), (K, 1 - K, -0.996406, 1e-6), (A + 100, B + 100, 0.83754, 1e-5)],
)
def test_known_values(x, y, expected, within, either):
    assert valid(x, y, either).item() == pytest.approx(expected, abs=within)


@pytest.mark.parametrize("level", [0.0, 0.3, 0.77, 1.0, 200.0])
def test_flat_images_give_one_and_never_more(level, either):
    flat = torch.full_like(A, level)
    assert 1 - 1e-6 <= valid(flat, flat + 1e-6, either) <= 1


def test_fp16_at_range_255(either):
    result = valid((255 * A).half(), (255 * B).half(), either, data_range=255)
    assert result.dtype == torch.float32
    assert result.item() == pytest.approx(0.8332, abs=1e-4)


def test_a_nan_reaches_exactly_its_windows(either):
    x = A.clone()
    x[0, 0, 14, 17] = torch.nan
    assert valid(x, B, either).isnan()
    spoilt = crowdops.ssim(x.to(either), B.to(either), data_range=1, reduction="none").isnan()[0, 0].cpu()
    assert torch.equal(spoilt, ((Y - 14).abs() <= 5) & ((X - 17).abs() <= 5))


def test_an_image_smaller_than_the_window(either):
    assert_agrees(cases.ssim(1, 1, 8, 8).to(either))
    with pytest.raises(ValueError, match=r"window_size=11 .*\(8, 8\)"):
        valid(A[..., :8, :8], B[..., :8, :8], either)


def test_one_head_against_nothing(either):
    head = crowdops.density_map(torch.tensor([[32.0, 32.0]]), (64, 64), 4.0)[None]
    assert valid(torch.zeros_like(head), head, either, 0.01).item() == pytest.approx(0.817, abs=1e-3)


@pytest.mark.parametrize(("window_size", "sigma"), [(11, 1.5), (7, 0.8), (15, 2.0)])
def test_agrees_with_scikit_image(window_size, sigma, either):
    x, y = cases.ssim(1, 3, 45, 70).inputs
    options = {"data_range": 1, "sigma": sigma}
    expected = structural_similarity(
        x[0].double().numpy(),
        y[0].double().numpy(),
        gaussian_weights=True,
        use_sample_covariance=False,
        channel_axis=0,
        **options,
    )
    found = crowdops.ssim(x.to(either), y.to(either), window_size=window_size, padding="valid", **options)
    assert found.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("reduction", ["mean", "image", "none"])
@pytest.mark.parametrize(("window_size", "sigma"), [(11, 1.5), (11, 0.5), (1, 1.0), (31, 5.0)])
def test_options(padding, reduction, window_size, sigma, device):
    options = {"padding": padding, "reduction": reduction, "window_size": window_size, "sigma": sigma}
    assert_agrees(cases.ssim(2, 2, 37, 66, loss=reduction == "image", **options).to(device))


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_counting_loss_is_its_three_terms(padding, either):
    pred, target = (x.to(either) / 100 for x in cases.ssim(3, 1, 40, 33).inputs)
    structure = 1 - crowdops.ssim(pred.double(), target.double(), data_range=0.01, padding=padding)
    difference = (pred.double() - target.double()).flatten(1)
    expected = difference.square().sum(1).mean() + 0.02 * structure + 0.03 * difference.sum(1).abs().mean()
    assert error(crowdops.counting_loss(pred, target, 0.02, 0.03, padding=padding), expected) <= 1e-6
    assert_agrees(cases.counting_loss(35, 1, 12, 40, padding=padding).to(either))


def test_a_dense_crowd_beside_empty_ground(device):
    """Values of hundreds of ranges and exact zeros in one tile."""
    x, y = (image * (X < 12) * 3 + 1e-4 * torch.rand(32, 32) for image in (A, B))
    case = Case(lambda x, y: crowdops.ssim(x, y, data_range=0.01, reduction="none"), [x, y], LOOSE_FP32)
    assert_agrees(case.to(device))


def test_mixed_dtypes(either):
    case = cases.counting_loss(2, 1, 20, 20).to(either)
    case.inputs[0] = case.inputs[0].bfloat16()
    assert_agrees(case)


@given(seed=st.integers(0, 999), scale=st.sampled_from([1e-3, 1.0, 1e3]))
def test_is_symmetric_bounded_and_one_for_equal_images(seed, scale, device):
    torch.manual_seed(seed)
    x, y = scale * torch.randn(2, 1, 1, 13, 17, device=device)
    found = crowdops.ssim(x, y, data_range=1, reduction="none")
    assert torch.equal(found, crowdops.ssim(y, x, data_range=1, reduction="none"))
    assert found.abs().max() <= 1 + 1e-6
    assert crowdops.ssim(x, x, data_range=1) == 1
