from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from crowdops.data.region import Region
from crowdops.data.sample import Sample
from crowdops.engine.counter import Counter
from crowdops.engine.evaluate import choose_settings, evaluate
from crowdops.engine.losses import poisson_and_block_counts
from crowdops.engine.metrics import Metrics, Score, grid_error
from crowdops.models.counting import Count

from . import tiny


def score(true, predicted, scene=None):
    return Score(Path(), scene, true, predicted, (abs(true - predicted),) * 4)


def test_means_by_hand():
    metrics = Metrics.of([score(10, 13, "a"), score(0, 4, "a"), score(100, 88, "b")])
    assert (metrics.mae, metrics.rmse, metrics.nae) == pytest.approx((19 / 3, 13 / 3**0.5, 0.21))
    assert (metrics.scenes, metrics.scene_mae) == ({"a": 3.5, "b": 12}, 7.75)
    empty = Metrics.of([score(0, 1)])
    assert (empty.nae, empty.scenes, empty.scene_mae) == (None, {}, None)


def test_game_sees_a_right_count_in_the_wrong_place():
    density = torch.zeros(8, 8)
    density[0, 0] = 1
    errors = [grid_error(Count(density, (64, 64), (8, 8)), np.array([[20.0, 4]]), level) for level in range(4)]
    assert errors == [0, 0, 2, 2]


def test_game_shares_a_cut_cell_by_its_area_inside_the_photo():
    result = Count(torch.tensor([[8.0, 4.0]]), (8, 12), (8, 8))
    assert grid_error(result, np.repeat([[3.0, 2], [9, 2], [3, 6], [12, 8]], 3, axis=0), 1) == 0


@settings(max_examples=40, derandomize=True, deadline=None)
@given(height=st.integers(1, 90), width=st.integers(1, 90), heads=st.integers(0, 30), seed=st.integers(0, 99))
def test_game_starts_at_the_count_error_and_never_falls(height, width, heads, seed):
    random = np.random.default_rng(seed)
    result = Count(torch.from_numpy(random.random((-(-height // 8), -(-width // 8)))), (height, width), (8, 8))
    game = Score.of(Path(), None, random.uniform(-3, 93, (heads, 2)), result).game
    assert game[0] == pytest.approx(abs(result.count - heads))
    assert (np.diff(game) > -1e-9).all()


def test_a_region_limits_both_the_truth_and_the_prediction(tmp_path):
    Image.new("RGB", (16, 8), "red").save(tmp_path / "a.png")
    sample = Sample(tmp_path / "a.png", np.float32([[2, 2], [12, 2]]), tmp_path, Region.box(0, 0, 8, 8))
    (result,) = evaluate(Counter(tiny.Brightness()), [sample])
    assert (result.true, result.predicted) == (1, 64)


def test_held_back_photos_choose_the_settings(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    model = tiny.Brightness()
    candidates = [replace(model.settings, scale=scale) for scale in (1, 0.5, 2)]
    (metrics,) = choose_settings(model, candidates, [[Sample(tmp_path / "a.png", np.ones((15, 2)), tmp_path)]])
    assert (model.settings.scale, metrics.mae) == (0.5, 1)


def test_the_default_loss_by_hand_and_at_its_minimum():
    target = torch.zeros(1, 1, 8, 8)
    target[..., 0, 0] = 1
    moved = target.flip(3) + 1e-3
    # Poisson: 1.064 - log(0.001). Blocks of 4 cells: 0.984 + 1.016 + 2 * 0.016. The three larger ones: 0.064 each.
    assert poisson_and_block_counts(moved, target, 8).item() == pytest.approx(1.064 + 6.907755 + 2.224 / 4, abs=1e-4)
    assert poisson_and_block_counts(target, target, 8).item() == pytest.approx(1)
