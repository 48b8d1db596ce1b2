from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crowdops.data.augment import Augmentation, CropSampler
from crowdops.data.errors import InputError
from crowdops.data.focus import Focus
from crowdops.data.sample import Sample
from crowdops.models.base import CountSettings

from .synthetic import write_photo

FOCUSED = Augmentation(crop=32, zoom=1.4, colour=False, sigma=2.0, focus=0.9)


@pytest.fixture(scope="module")
def streets(tmp_path_factory):
    """Photos of 0, 0, 10 and 60 heads, all in one corner."""
    folder = tmp_path_factory.mktemp("streets")
    write_photo(folder / "a.png", size=(96, 128))
    random = np.random.default_rng(0)
    return [Sample(folder / "a.png", np.float32(random.uniform(0, 40, (n, 2))), folder) for n in (0, 0, 10, 60)]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(densities=st.lists(st.integers(0, 1000), min_size=1, max_size=5), focus=st.floats(0, 0.9))
def test_draws_times_weights_are_even_over_the_photos(densities, focus):
    places = (np.arange(1000 * len(densities)) + 0.5) / 1000
    numbers, weights = zip(*map(Focus(densities, focus).photo, places), strict=True)
    assert np.bincount(numbers, weights) / 1000 == pytest.approx([1] * len(densities), abs=0.011)


def test_draws_times_weights_are_even_over_the_windows():
    focus, random = Focus([2.0], 0.5), np.random.default_rng(0)
    numbers, weights = zip(*(focus.window(np.array([0, 2, 10]), random) for _ in range(9000)), strict=True)
    assert np.bincount(numbers) == pytest.approx([1000, 2000, 6000], rel=0.1)
    assert np.bincount(numbers, weights) == pytest.approx([3000] * 3, rel=0.1)


def test_crops_hold_more_heads_and_their_weighted_count_keeps_its_mean_with_less_noise(streets):
    even, focused = (
        CropSampler([streets], replace(FOCUSED, focus=focus), CountSettings(), 0).batch(0, 3000) for focus in (0, 0.9)
    )
    assert (even.weights == 1).all()
    weighted = focused.weights.flatten().numpy() * focused.counts
    assert np.mean(focused.counts) > 5 * np.mean(even.counts)
    assert weighted.mean() == pytest.approx(np.mean(even.counts), abs=3 * np.std(even.counts) / 3000**0.5)
    assert weighted.std() < np.std(even.counts) / 3
    assert focused.weights.mean() == pytest.approx(1, abs=0.15)


def test_a_dataset_without_heads_is_drawn_evenly(streets):
    assert (CropSampler([streets[:2]], FOCUSED, CountSettings(), 0).batch(0, 4).weights == 1).all()


def test_levelling_gets_each_photo_once(streets):
    photos = CropSampler([streets], FOCUSED, CountSettings(), 0).first_photos(9, 1e9)
    assert sorted(len(sample.points) for sample in photos) == [0, 0, 10, 60]


@pytest.mark.parametrize("focus", [-0.1, 1.0, float("nan")])
def test_a_focus_that_is_no_share_or_leaves_nothing_even_is_refused(focus):
    with pytest.raises(InputError, match="focus must be"):
        replace(FOCUSED, focus=focus)
