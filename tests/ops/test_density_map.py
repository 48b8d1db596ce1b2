import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import truncnorm

import crowdops

from ..harness import assert_same_bits, error, kernel_calls


def heads(device, *points):
    return torch.tensor(points, dtype=torch.float32, device=device).view(-1, 2)


def count(density):
    return density.double().sum().item()


@pytest.mark.parametrize("stride", [1, 3, 8])
@pytest.mark.parametrize("sigma", [None, 0.3, 4.0, 60.0])
def test_agrees_with_fp64(sigma, stride, either):
    batch = [(torch.rand(n, 2) * 180 - 10).to(either) for n in (300, 0, 1, 17)]
    found = crowdops.density_map(batch, (131, 150), sigma, stride)
    assert found.shape == (4, 1, -(-131 // stride), -(-150 // stride))
    assert error(found, crowdops.density_map([p.double() for p in batch], (131, 150), sigma, stride)) <= 1e-5
    assert_same_bits([found], [crowdops.density_map(batch, (131, 150), sigma, stride)])


def test_runs_its_kernels(device):
    calls = kernel_calls(lambda: crowdops.density_map(heads(device, (1, 2)), (9, 9)))
    assert calls == ["adaptive_sigma", "density_map"]


def test_is_scipys_truncated_normal(either):
    def shares(centre, size):
        low, high = max(-centre / 5, -4), min((size - centre) / 5, 4)
        return np.diff(truncnorm(low, high, centre, 5).cdf(np.arange(0, size + 4, 4)))

    found = crowdops.density_map(heads(either, (50.25, 6.5)), (39, 59), 5.0, 4)
    assert error(found[0].cpu(), torch.from_numpy(np.outer(shares(6.5, 39), shares(50.25, 59)))) <= 1e-6


def test_adaptive_sigma_by_brute_force(either):
    points = torch.rand(500, 2, device=either) ** 3 * 900
    nearest = (points.double()[:, None] - points.double()).norm(dim=2).topk(4, largest=False).values[:, 1:]
    assert error(crowdops.adaptive_sigma(points), (0.3 * nearest.mean(1)).clamp(1, 32)) <= 1e-6
    assert crowdops.adaptive_sigma(heads(either, (1, 1))).tolist() == [15]
    assert crowdops.adaptive_sigma(heads(either, (0, 0), (6, 8))).tolist() == pytest.approx([3, 3])


@pytest.mark.parametrize("point", [(0, 0), (48, 20), (-1.5, 20), (1e9, -torch.inf)])
def test_a_head_on_or_beyond_an_edge_stays_there(point, either):
    density = crowdops.density_map(heads(either, point), (40, 48), 2.0)[0]
    assert count(density) == pytest.approx(1, abs=1e-6)
    assert count(density[:, :9] if point[0] <= 0 else density[:, -9:]) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("points", [[], [(5, 5)], [(5, 5), (9, 7)], [(5, 5), (9, 7), (20, 1)], [(8, 8)] * 4])
def test_few_heads(points, either):
    assert count(crowdops.density_map(heads(either, *points), (30, 30))) == pytest.approx(len(points), abs=1e-5)


def test_a_narrow_head_slid_across_a_cell(either):
    batch = [heads(either, (16 + step / 4, 20)) for step in range(33)]
    assert crowdops.density_map(batch, (48, 48), 1.0, 8).sum((1, 2, 3)).tolist() == pytest.approx([1] * 33, abs=1e-6)


def test_a_head_in_a_last_partial_cell(either):
    density = crowdops.density_map(heads(either, (35, 70.5)), (71, 71), 0.5, 8)
    assert density.shape == (1, 9, 9)
    assert count(density[0, -1]) == pytest.approx(1, abs=1e-6)


def test_takes_an_array_as_scipy_loads_it():
    points = np.array([[3.0, 4.0], [20.5, 9.0]])[::-1]
    assert_same_bits(
        [crowdops.density_map(points, (30, 30))], [crowdops.density_map(heads("cpu", *points.tolist()), (30, 30))]
    )


def test_25000_heads(either):
    points = torch.rand(25_000, 2, device=either) * 1024
    assert count(crowdops.density_map(points, (1024, 1024), 2.0, 8)) == pytest.approx(25_000, rel=1e-6)


def test_half_points_give_an_fp32_map(either):
    density = crowdops.density_map(torch.full((70_000, 2), 4, device=either, dtype=torch.float16), (8, 8), 1.0, 8)
    assert density.dtype == torch.float32
    assert density.item() == 70_000


def test_a_sigma_for_each_head_and_more_images_than_one_launch(either):
    batch = [torch.rand(i % 3, 2, device=either) * 16 for i in range(300)]
    sigmas = [1 + torch.rand(len(points), device=either) for points in batch]
    found = crowdops.density_map(batch, (16, 16), sigmas, 4)
    assert found.sum((1, 2, 3)).tolist() == pytest.approx([i % 3 for i in range(300)], abs=1e-5)
    assert error(found[299], crowdops.density_map(batch[299], (16, 16), sigmas[299], 4)) <= 1e-6


@pytest.mark.parametrize(("x", "sigma"), [(torch.nan, 1.0), (3.0, 0.0), (3.0, -1.0), (3.0, torch.inf)])
def test_a_senseless_head_makes_its_map_nan(x, sigma, either):
    good, sigmas = heads(either, (3, 3)), [torch.tensor([s], device=either) for s in (sigma, 1.0)]
    bad, fine = crowdops.density_map([heads(either, (x, 3)), good], (70, 70), sigmas)
    assert bad.isnan().all()
    assert count(fine) == pytest.approx(1)


@given(
    points=st.lists(st.tuples(st.floats(-20, 120, width=32), st.floats(-20, 120, width=32)), max_size=12),
    size=st.tuples(st.integers(1, 100), st.integers(1, 100)),
    sigma=st.none() | st.floats(0.01, 500),
    stride=st.integers(1, 20),
)
def test_each_head_adds_one(points, size, sigma, stride, either):
    density = crowdops.density_map(heads(either, *points), size, sigma, stride)
    assert count(density) == pytest.approx(len(points), abs=1e-5)
    assert (density >= 0).all()


def test_compiles_whole_with_dynamic_shapes(either):
    torch.compiler.reset()
    draw = torch.compile(crowdops.density_map, fullgraph=True, dynamic=True, backend="aot_eager")
    for counts, size in (((5, 9), (40, 50)), ((7, 3), (33, 61))):
        batch = [torch.rand(n, 2, device=either) * 30 for n in counts]
        assert_same_bits([draw(batch, size, None, 4)], [crowdops.density_map(batch, size, None, 4)])
