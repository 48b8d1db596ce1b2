import csv
import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import crowdops
from crowdops.cli import main
from crowdops.data.datasets import read_dataset
from crowdops.engine.checkpoint import Checkpoint
from crowdops.engine.files import numbered_folder
from crowdops.engine.trainer import Trainer
from crowdops.models.pretrained import VGG16_WIDTHS

from .data.synthetic import write_shanghaitech, write_ucf_cc_50
from .engine.test_train import OPTIONS

TRAIN = ["train", *OPTIONS, "--steps", "1", "--batch", "2"]


@pytest.fixture(autouse=True)
def crowds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shanghaitech(tmp_path / "crowds")


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_from_a_dataset_to_its_report(tmp_path, capsys):
    assert main([*TRAIN, "crowds", "--arg", "strip-pooling=False", "--arg", "deformable=1", "--scale", "0.9"]) == 0
    model = crowdops.load("runs/spcanet")
    assert (model.arguments["strip_pooling"], model.arguments["deformable"], model.settings.scale) == (False, 1, 0.9)
    assert main(["eval", "crowds", "-m", "runs/spcanet", "--device", "cpu"]) == 0
    errors = [model.count(sample.image).count - len(sample.points) for sample in read_dataset("crowds")]
    rows = list(csv.DictReader((tmp_path / "runs/eval/per_image.csv").read_text().splitlines()))
    assert [int(row["true"]) for row in rows] == [0, 2, 4]
    assert [float(row["error"]) for row in rows] == pytest.approx(errors, abs=1e-3)
    mae = metrics(tmp_path / "runs/eval")["mae"]
    assert mae == pytest.approx(sum(map(abs, errors)) / 3, abs=1e-4)
    assert f"MAE      {mae:.2f}" in capsys.readouterr().out
    with Image.open("runs/eval/counts.png") as plot:
        assert plot.size == (750, 750)


def test_a_second_run_gets_a_folder_of_its_own(tmp_path):
    for seed in "01":
        assert main([*TRAIN, "crowds", "--seed", seed]) == 0
    assert [Checkpoint.read(f"runs/{name}").training["plan"]["seed"] for name in ("spcanet", "spcanet-2")] == [0, 1]


def test_a_run_leaves_the_folder_of_one_that_has_not_saved_yet():
    with numbered_folder(Path("runs/spcanet")) as other:
        assert main([*TRAIN, "crowds"]) == 0
        assert not any(other.iterdir())
    assert list(Path("runs").iterdir()) == [Path("runs/spcanet-2")]


def test_a_narrow_trunk_starts_from_a_file_of_vgg16_weights():
    torch.manual_seed(0)
    state = {}
    for index, (before, after) in enumerate(zip((3, *VGG16_WIDTHS), VGG16_WIDTHS[:10], strict=False)):
        state[f"features.{index}.weight"] = torch.randn(after, before, 3, 3) * (2 / 9 / before) ** 0.5
        state[f"features.{index}.bias"] = torch.zeros(after)
    torch.save(state, "vgg.pth")
    assert main([*TRAIN, "crowds", "--pretrained", "vgg.pth", "--freeze", "1"]) == 0
    filters = crowdops.load("runs/spcanet").trunk[0].conv.weight.flatten(1)
    likeness = torch.cosine_similarity(filters[:, None], state["features.0.weight"].flatten(1), dim=2)
    assert likeness.amax(1).min() > 0.95


def test_eval_finds_the_photos_that_a_run_held_back(tmp_path):
    main([*TRAIN, "crowds", "--holdout", "0.34", "-o", "run"])
    main(["eval", "crowds", "-m", "run", "--split", "holdout", "--device", "cpu"])
    assert [metrics(tmp_path / "runs/eval")] == Checkpoint.read("run").training["holdout"]


def test_five_folds_are_scored_each_by_its_own_model(tmp_path, capsys):
    write_ucf_cc_50(tmp_path / "ucf")
    for fold in "12345":
        main([*TRAIN, "ucf", "--fold", fold, "-o", f"fold{fold}"])
    assert main(["eval", "ucf", "-m", "fold{fold}"]) == 0
    assert main(["eval", "ucf", "-m", "fold2"]) == 0
    assert [metrics(tmp_path / "runs" / name)["images"] for name in ("eval", "eval-2")] == [10, 2]
    assert main(["eval", "ucf", "-m", "fold2", "--fold", "1"]) == 1
    assert "was trained on the photos of fold 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*TRAIN], "name a dataset"),
        ([*TRAIN, "absent"], "absent: no such file"),
        ([*TRAIN, "crowds", "-o", "crowds"], "crowds: already exists"),
        ([*TRAIN, "crowds", "--arg", "depth=3"], "cannot build spcanet"),
        ([*TRAIN, "crowds", "--arg", "softplus=false"], "the Poisson loss needs"),
        ([*TRAIN, "crowds", "--focus", "1"], "focus must be"),
        ([*TRAIN, "crowds", "--freeze", "2"], "--freeze needs pretrained"),
        ([*TRAIN, "crowds", "--pretrained", "absent.pth"], "absent.pth: No such file"),
        ([*TRAIN, "crowds", "--init", "run"], "leave out --width"),
        (["train", "--resume", "crowds"], "no last.safetensors"),
        (["train", "--resume", "crowds", "--steps", "9"], "leave out: steps"),
        (["eval", "crowds", "-m", "absent"], "absent: no such checkpoint"),
        (["eval", "crowds", "-o", "crowds"], "crowds: already exists"),
        (["export", "crowds"], "crowds: already exists"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, capsys, arguments, message):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["crowds"]


def fail_with(monkeypatch, error):
    def step(*_):
        raise error

    monkeypatch.setattr(Trainer, "step", step)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA out of memory. crowdops could not allocate a tensor")]
)
def test_a_full_gpu_gets_one_line_of_advice(monkeypatch, capsys, error):
    fail_with(monkeypatch, error)
    assert main([*TRAIN, "crowds"]) == 1
    assert "smaller --batch" in capsys.readouterr().err.splitlines()[-1]


def test_another_runtime_error_keeps_its_traceback(monkeypatch):
    fail_with(monkeypatch, RuntimeError("a bug"))
    with pytest.raises(RuntimeError, match="a bug"):
        main([*TRAIN, "crowds"])
