from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from crowdops.data.errors import InputError
from crowdops.data.frames import Frame
from crowdops.data.region import Region
from crowdops.engine.counter import Counter
from crowdops.engine.overlay import overlay
from crowdops.models import CSRNet, MGANet, SPCANet
from crowdops.models.base import CountSettings
from crowdops.models.counting import Count, tile_spans

from ..data.synthetic import crowd, write_photo
from . import tiny


@settings(max_examples=60, derandomize=True, deadline=None)
@given(height=st.integers(1, 300), width=st.integers(1, 300), inner=st.integers(1, 6), margin=st.integers(0, 3))
def test_tiles_count_each_cell_once(height, width, inner, margin):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    tiled = tiny.Brightness(tile=16 * (inner + 2 * margin), margin=16 * margin)
    assert torch.equal(tiled.count(image).density, tiny.Brightness().count(image).density)
    assert tiled.longest <= tiled.settings.tile


@pytest.mark.parametrize("length", [193, 208, 209, 320, 1000])
def test_every_window_has_the_tiles_length_to_within_its_alignment(length):
    for window, own in tile_spans(length, CountSettings(tile=192, margin=32)):
        assert 176 < window.stop - window.start <= 192
        assert own.start == 0 or own.start - window.start >= 32
        assert own.stop == length or window.stop - own.stop >= 32


def test_a_4000_by_6000_photo_is_counted_in_bounded_pieces():
    model = tiny.Brightness()
    result = model.count(Image.new("RGB", (6000, 4000), "red"))
    assert (result.count, result.density.shape, model.longest <= 1024) == (24_000_000, (500, 750), True)


def test_with_enough_margin_tiles_equal_the_whole_for_a_local_network():
    model, image = tiny.model(CSRNet), crowd((40, 700), 50)[0]
    whole = model.count(image).density
    model.settings = CountSettings(tile=400, margin=144)
    torch.testing.assert_close(model.count(image).density, whole)


def test_a_half_precision_model_counts_past_65504():
    assert tiny.Brightness().half().count(Image.new("RGB", (350, 200), "red")).count == 70_000


def test_scale_and_the_limit_on_the_shorter_side():
    red = Image.new("RGB", (200, 100), "red")
    assert tiny.Brightness(scale=2).count(red).count == 400 * 200
    result = tiny.Brightness(scale=2, max_short_side=50).count(red)
    assert (result.count, result.size, result.cell) == (100 * 50, (100, 200), (16, 16))


def test_regions_that_split_a_photo_split_its_count():
    model, red = tiny.Brightness(), Image.new("RGB", (101, 67), "red")
    left, right = (model.count(red, Region.box(a, 0, b, 67)).count for a, b in ((0, 43), (43, 101)))
    assert left == pytest.approx(43 * 67, rel=1e-3)  # A cell's share is kept in 8 bits.
    assert left + right == pytest.approx(101 * 67, rel=1e-3)


def test_counting_leaves_a_training_model_as_it_was():
    model, image = tiny.model(), crowd()[0]
    expected = model.count(image).count
    model.train().trunk[0].eval()
    assert model.count(image).count == expected
    assert (model.training, model.trunk[0].training, model.trunk[1].norm.num_batches_tracked) == (True, False, 0)


@pytest.mark.parametrize("architecture", [SPCANet, MGANet, CSRNet])
def test_the_counter_equals_count_and_reports_failures_in_order(tmp_path, architecture):
    model = tiny.model(architecture)
    model.settings = replace(model.settings, tile=64, margin=16)
    paths = [tmp_path / name for name in ("a.png", "absent.png", "c.png")]
    write_photo(paths[0], size=(71, 99))
    write_photo(paths[2], size=(5, 7), heads=0)
    first, failure, last = Counter(model)(map(Frame.photo, paths))
    torch.testing.assert_close(first.result.density, model.count(paths[0]).density)
    torch.testing.assert_close(last.result.density, model.count(paths[2]).density)
    assert isinstance(failure, InputError) and "absent.png: No such file" in str(failure)


@pytest.mark.parametrize("fields", [{"tile": 100}, {"tile": 128}, {"margin": -16}, {"scale": 0}, {"std": (1, 0, 1)}])
def test_bad_settings_are_refused(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        CountSettings(**fields)


def test_the_heat_map_lies_where_the_people_are():
    density = torch.zeros(13, 25)
    density[8, 20] = 1
    picture = np.asarray(overlay(Image.new("RGB", (197, 99)), Count(density, (99, 197), (8, 8)))).sum(2)
    assert picture[:40, :40].max() > 600  # The count, in white.
    y, x = picture[30:].nonzero()
    assert (y.mean() + 30.5, x.mean() + 0.5) == pytest.approx((68, 164), abs=1)
