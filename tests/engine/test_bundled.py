"""The bundled model, and that of release 0.1.0, which pins version 1 of the checkpoint format."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import crowdops
from crowdops.data.datasets import read_dataset
from crowdops.engine.checkpoint import Checkpoint, locate
from crowdops.models.base import CountSettings


def test_it_takes_at_most_6_mb():
    assert locate("spcanet-small").stat().st_size <= 6_000_000


@pytest.mark.parametrize(
    ("source", "margin", "steps", "count"),
    [("spcanet-small", 16, 18484, 642.706), (Path(__file__).with_name("format-1.safetensors"), 32, 7172, 168.78)],
    ids=["bundled", "0.1.0"],
)
def test_a_version_1_checkpoint_opens_whole_and_repeats_its_count(source, margin, steps, count):
    checkpoint = Checkpoint.read(source)
    model = checkpoint.model
    assert model.arguments == {"width": 0.25, "deformable": 2, "strip_pooling": True, "eca": True, "softplus": True}
    assert model.settings == CountSettings((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 1.0, 2048, 192, margin)
    assert checkpoint.training["position"]["step"] == steps
    y, x = np.mgrid[:210, :250]
    pattern = (127 + 100 * np.sin(x / 2 + np.sin(y / 7)) * np.cos(y / 2.5)).astype(np.uint8)
    assert model.count(pattern).count == pytest.approx(count, rel=1e-4)


@pytest.mark.parametrize(("part", "every"), [("A", 20), ("B", 40)])
def test_on_real_crowds_it_halves_the_error_of_the_best_constant(shanghaitech, part, every):
    model, samples = crowdops.load("spcanet-small"), read_dataset(shanghaitech / f"part_{part}")[::every]
    true = np.array([len(sample.points) for sample in samples])
    counted = np.array([model.count(sample.image).count for sample in samples])
    assert np.abs(counted - true).mean() < np.abs(np.median(true) - true).mean() / 2


def test_the_example_fine_tunes_it(tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples/train_on_own_photos.py"
    monkeypatch.setattr(sys, "argv", [str(example), "--steps", "30", "--out", str(tmp_path / "run")])
    runpy.run_path(str(example), run_name="__main__")
    before, after = map(float, re.findall(r"MAE ([\d.]+)", capsys.readouterr().out))
    assert after < before / 2
