from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from crowdops.data.augment import Augmentation, CropSampler
from crowdops.data.datasets import read_dataset
from crowdops.data.prefetch import prefetch
from crowdops.data.region import Region
from crowdops.data.sample import Sample
from crowdops.models.base import CountSettings

from .synthetic import write_photo, write_shanghaitech

CPU = torch.device("cpu")
PLAIN = Augmentation(crop=48, zoom=1.0, colour=False, sigma=2.0)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    root = tmp_path_factory.mktemp("crowds")
    write_shanghaitech(root)
    return read_dataset(root, "train")


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 99),
    crop=st.integers(32, 120),
    zoom=st.floats(1, 1.5),
    scale=st.floats(0.9, 1.5),
    sigma=st.sampled_from([None, 2.0]),
    focus=st.sampled_from([0.0, 0.9]),
)
def test_heads_follow_their_pixels_and_each_adds_one(samples, seed, crop, zoom, scale, sigma, focus):
    augmentation = Augmentation(crop, zoom, True, sigma, focus)
    batch = CropSampler([samples], augmentation, CountSettings(scale=scale), seed).batch(0, 6)
    target, inside = batch.targets(8, CPU)
    assert inside is None
    assert target.sum((1, 2, 3)).tolist() == pytest.approx(batch.counts, abs=1e-4)
    for pixels, heads in zip(batch.pixels, batch.heads.split(batch.counts), strict=True):
        x, y = heads[:, :2].long().clamp(max=crop - 1).T
        assert (pixels[y, x] > 128).all()


def test_a_batch_depends_only_on_the_seed_and_its_number(samples):
    augmentation = replace(PLAIN, zoom=1.4, colour=True, focus=0.9)
    cached, uncached, reseeded = (
        CropSampler([samples], augmentation, CountSettings(), seed, cache_bytes=size)
        for seed, size in ((0, 1 << 20), (0, 0), (1, 0))
    )
    expected = cached.batch(0, 12).images(CountSettings(), CPU)[8:]
    assert torch.equal(uncached.batch(8, 4).images(CountSettings(), CPU), expected)
    assert not torch.equal(reseeded.batch(8, 4).images(CountSettings(), CPU), expected)


def test_each_dataset_gets_an_equal_share_and_each_photo_a_turn(samples):
    counts = CropSampler([samples[:1], samples[1:]], replace(PLAIN, crop=80), CountSettings(), 0).batch(0, 10).counts
    assert counts[0::2] == [0] * 5
    assert sorted(counts[1::2]) == [2, 4, 6, 8, 10]


def test_the_mean_density_weighs_datasets_alike_and_follows_the_scale(samples):
    sampler = CropSampler([samples[:1], samples[1:]], PLAIN, CountSettings(scale=0.5), 0)
    assert sampler.heads_per_pixel() == pytest.approx((0 + 6) / 2 / (32 * 40))


@pytest.mark.parametrize(("most", "pixels", "photos"), [(9, 1e9, 6), (4, 1e9, 4), (9, 3.5 * 32 * 40, 3), (9, 0, 0)])
def test_the_first_photos_are_distinct_and_within_both_limits(samples, most, pixels, photos):
    chosen = CropSampler([samples], PLAIN, CountSettings(scale=0.5), 0).first_photos(most, pixels)
    assert len({sample.image for sample in chosen}) == len(chosen) == photos


def test_a_region_masks_the_cells_and_drops_the_heads_outside_it(tmp_path):
    image = Image.new("RGB", (48, 48))
    image.paste("white", (0, 0, 16, 48))
    image.save(tmp_path / "a.png")
    sample = Sample(tmp_path / "a.png", np.float32([[5, 5], [40, 5]]), tmp_path, Region.box(0, 0, 16, 48))
    batch = CropSampler([[sample]], PLAIN, CountSettings(), 0).batch(0, 8)
    assert batch.counts == [1] * 8
    assert torch.equal(batch.targets(8, CPU)[1][:, 0], batch.pixels[:, ::8, ::8, 0] / 255)


def test_crops_of_a_shrunken_photo_take_their_detail_from_the_file(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), dtype=np.uint8))
    noise.save(tmp_path / "a.png")
    noise.resize((100, 100), Image.Resampling.BILINEAR).save(tmp_path / "half.png")

    def contrast(name, scale):
        sample = Sample(tmp_path / name, np.zeros((0, 2), np.float32), tmp_path)
        sampler = CropSampler([[sample]], replace(PLAIN, zoom=2.0), CountSettings(scale=scale), 0)
        return sampler.batch(0, 16).pixels.float().std()

    assert contrast("a.png", 0.5) > 1.3 * contrast("half.png", 1)


def test_adaptive_sigmas_come_from_the_whole_photo(tmp_path):
    write_photo(tmp_path / "a.png", size=(48, 200))
    sample = Sample(tmp_path / "a.png", np.float32([[50, 20], [150, 20]]), tmp_path)
    batch = CropSampler([[sample]], replace(PLAIN, sigma=None), CountSettings(), 0).batch(0, 16)
    assert max(batch.counts) == 1
    assert batch.heads[:, 2].tolist() == pytest.approx([30] * len(batch.heads))


def test_prefetch_keeps_order_and_runs_only_a_little_ahead():
    items = iter(range(100))
    results = prefetch(lambda item: -item, items, workers=3)
    assert [next(results) for _ in range(5)] == [0, -1, -2, -3, -4]
    assert next(items) == 8
