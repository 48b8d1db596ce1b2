import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import crowdops
from crowdops.data.augment import CropSampler
from crowdops.data.datasets import read_dataset
from crowdops.data.errors import InputError, RunError
from crowdops.engine import train as engine
from crowdops.engine.checkpoint import Checkpoint, save
from crowdops.engine.counter import Counter
from crowdops.engine.distributed import join_world
from crowdops.engine.evaluate import evaluate
from crowdops.engine.metrics import Metrics
from crowdops.engine.optimisers import orthogonalise
from crowdops.engine.recipes import ADAMW, FAST, PAPERS, Recipe
from crowdops.engine.train import resume, train
from crowdops.engine.trainer import Trainer

from ..data.synthetic import crowd, write_shanghaitech
from . import tiny

OPTIONS = ["--width", str(tiny.WIDTH), "--pretrained", "none", "--crop", "32", "--device", "cpu", "--precision", "fp32"]


def before_step(monkeypatch, number, action):
    step, calls = Trainer.step, iter(range(1, 10**6))

    def wrapped(self, *arguments):
        if next(calls) == number:
            action(self)
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", wrapped)


def interrupt(trainer):
    signal.raise_signal(signal.SIGTERM)


def test_it_learns_to_count(tmp_path):
    write_shanghaitech(tmp_path / "crowds", train=24, test=12)  # enough for the run to level its counts
    recipe = replace(FAST, augmentation=replace(FAST.augmentation, crop=64), rate=1e-2, trunk_rate=1)
    plan = replace(tiny.plan(tmp_path / "crowds", architecture="mganet"), recipe=replace(recipe, batch=4, steps=100))
    model = train(plan, tmp_path / "run", "cpu").model
    # No constant gets under 6 on these counts of 0, 2, ..., 22.
    assert Metrics.of(evaluate(Counter(model), read_dataset(tmp_path / "crowds"))).mae < 3
    curves = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("train/loss")
    assert [point.step for point in curves] == [20, 40, 60, 80, 100]
    assert curves[-1].value < curves[0].value


def test_a_crop_of_weight_two_teaches_as_much_as_two_crops(dataset):
    recipe = replace(tiny.plan(dataset, PAPERS["csrnet"]).recipe, rate=1e-3, settle=1.0, nd_weight=0)
    network = tiny.model()
    batch = CropSampler([read_dataset(dataset, "train")], recipe.augmentation, network.settings, 0).batch(0, 2)
    weighted = replace(batch, weights=torch.tensor([2.0, 0.0]).view(2, 1, 1, 1))
    heads = batch.heads[: batch.counts[0]].repeat(2, 1)
    twice = replace(batch, pixels=batch.pixels[[0, 0]], heads=heads, counts=batch.counts[:1] * 2)

    def change(batch):
        with join_world("cpu") as world:
            trainer = Trainer(tiny.model(), recipe, world, torch.float32)
            trainer.step(batch, 0.0)
        return trainer.model.head.weight - network.head.weight

    torch.testing.assert_close(change(weighted), change(twice), rtol=1e-3, atol=1e-7)
    assert not torch.allclose(change(batch), change(twice), rtol=1e-3, atol=1e-7)


def test_sparse_crowds_put_no_ceiling_on_the_density(tmp_path):
    write_shanghaitech(tmp_path / "crowds", train=3)  # a fifth of the density that a new network gives
    plan = tiny.plan(tmp_path / "crowds", replace(FAST, rate=1e-2, trunk_rate=1), 60)
    model = train(plan, tmp_path / "run", "cpu").model
    ceiling = torch.nn.functional.softplus(model.head.bias)  # were no weight positive
    assert model.count(crowd(heads=10)[0]).density.max() > 2 * ceiling


@pytest.mark.parametrize("architecture", PAPERS)
@pytest.mark.parametrize(("paper", "precision"), [(True, "fp32"), (False, "bf16"), (False, "fp16")])
def test_every_network_recipe_and_precision_trains(dataset, tmp_path, architecture, paper, precision):
    recipe = PAPERS[architecture] if paper else FAST
    plan = tiny.plan(dataset, recipe, 2, architecture=architecture, precision=precision)
    torch.manual_seed(plan.seed)
    start = engine._build_model(plan)
    train(plan, tmp_path / "run", "cpu")
    model = crowdops.load(tmp_path / "run")
    assert model.arguments["softplus"] != paper
    assert any(not torch.equal(a, b) for a, b in zip(model.parameters(), start.parameters(), strict=True))


@pytest.mark.parametrize("recipe", [FAST, ADAMW])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(dataset, tmp_path, monkeypatch, recipe):
    plan = tiny.plan(dataset, recipe, steps=6)
    expected = train(plan, tmp_path / "unbroken", "cpu").model.state_dict()
    before_step(monkeypatch, 3, interrupt)
    with pytest.raises(RunError, match=r"stopped after step 3; .*--resume"):
        train(plan, tmp_path / "run", "cpu")
    torch.testing.assert_close(resume(tmp_path / "run", "cpu").model.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(InputError, match="is finished"):
        resume(tmp_path / "run")


def test_a_stored_run_that_names_no_focus_draws_evenly():
    fields = asdict(FAST)
    del fields["augmentation"]["focus"]
    assert Recipe.from_dict(fields) == replace(FAST, augmentation=replace(FAST.augmentation, focus=0))


def test_resuming_on_changed_data_is_refused(dataset, tmp_path, monkeypatch):
    before_step(monkeypatch, 1, interrupt)
    with pytest.raises(RunError):
        train(tiny.plan(dataset), tmp_path / "run", "cpu")
    (dataset / "train_data/images/IMG_2.jpg").unlink()
    with pytest.raises(InputError, match="training data changed"):
        resume(tmp_path / "run", "cpu")


def test_a_killed_process_leaves_a_run_that_opens_and_resumes(dataset, tmp_path):
    last = tmp_path / "run/last.safetensors"
    # Saving at every step makes it likely that the kill falls into a write.
    code = "import crowdops.cli, crowdops.engine.train as t; t.SAVE_SECONDS = 0; crowdops.cli.main()"
    command = [
        sys.executable,
        "-c",
        code,
        "train",
        dataset,
        "-o",
        last.parent,
        "--steps",
        "30",
        "--batch",
        "2",
        *OPTIONS,
    ]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (last.exists() and Checkpoint.read(last).training["position"]["step"]):
            time.sleep(0.01)
        process.kill()
    assert 0 < Checkpoint.read(last.parent).training["position"]["step"] < 30
    assert resume(last.parent, "cpu").training["position"]["step"] == 30


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "SAVE_SECONDS", 0)
    before_step(monkeypatch, 3, lambda trainer: trainer.model.head.bias.data.fill_(torch.nan))
    with pytest.raises(RunError, match=r"NaN or infinite by step 3.*last.safetensors"):
        train(tiny.plan(dataset), tmp_path / "run", "cpu")
    checkpoint = Checkpoint.read(tmp_path / "run")
    assert checkpoint.training["position"]["step"] == 2
    assert all(value.isfinite().all() for value in checkpoint.resume.values())


def test_a_full_disk_stops_the_run_and_it_resumes_later(dataset, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(engine, "SAVE_SECONDS", 0)
        before_step(patch, 3, lambda trainer: patch.setattr(os, "fsync", full))
        with pytest.raises(OSError, match=r"No space left on device: .*last.safetensors"):
            train(tiny.plan(dataset), tmp_path / "run", "cpu")
    assert Checkpoint.read(tmp_path / "run").training["position"]["step"] == 2
    assert resume(tmp_path / "run", "cpu").training["position"]["step"] == 4


def test_a_time_budget_spans_the_whole_schedule(dataset, tmp_path, monkeypatch):
    clock = iter(range(0, 10**6, 10))
    monkeypatch.setattr(engine, "SAVE_SECONDS", 1000)
    monkeypatch.setattr(engine, "monotonic", lambda: next(clock))
    position = train(tiny.plan(dataset, steps=1, minutes=1), tmp_path / "run", "cpu").training["position"]
    assert (position["step"], position["seconds"], position["progress"]) == (6, 60, 1)


def test_training_needs_no_test_split_and_tells_no_paths(dataset, tmp_path):
    shutil.rmtree(dataset / "test_data")
    (scores,) = train(tiny.plan(dataset, holdout=0.34), tmp_path / "run", "cpu").training["holdout"]
    assert scores["images"] == 2
    assert str(tmp_path).encode() not in (tmp_path / "run/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("architecture", "recipe", "tile"),
    [("spcanet", FAST, 32), ("csrnet", FAST, 1024), ("spcanet", PAPERS["spcanet"], 1024)],
)
def test_a_network_with_global_context_counts_in_tiles_of_its_crops(dataset, tmp_path, architecture, recipe, tile):
    train(tiny.plan(dataset, recipe, 1, architecture=architecture), tmp_path / "run", "cpu")
    assert crowdops.load(tmp_path / "run").settings.tile == tile


@pytest.mark.parametrize(("crop", "tile", "margin"), [(32, 32, 0), (100, 96, 16), (192, 192, 16), (400, 400, 32)])
def test_the_margin_is_about_a_twelfth_of_the_crop(crop, tile, margin):
    recipe = replace(FAST, augmentation=replace(FAST.augmentation, crop=crop))
    assert engine._crop_tiles(recipe) == {"tile": tile, "margin": margin}


def test_fine_tuning_keeps_frozen_layers_statistics_and_settings(dataset, tmp_path):
    start = tiny.model()
    start.settings = replace(start.settings, scale=0.75)
    save(start, tmp_path / "start.safetensors")
    plan = tiny.plan(dataset, init=str(tmp_path / "start.safetensors"))
    tuned = train(replace(plan, recipe=replace(plan.recipe, freeze=2)), tmp_path / "run", "cpu").model
    assert tuned.settings == start.settings
    torch.testing.assert_close(tuned.trunk[:2].state_dict(), start.trunk[:2].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(tuned.named_buffers()), dict(start.named_buffers()), rtol=0, atol=0)
    assert not torch.equal(tuned.trunk[2].conv.weight, start.trunk[2].conv.weight)


def test_nothing_starts_over_an_earlier_run_or_on_a_damaged_photo(dataset, tmp_path):
    with pytest.raises(InputError, match="already exists"):
        train(tiny.plan(dataset), dataset, "cpu")
    photo = dataset / "train_data/images/IMG_6.jpg"
    photo.write_bytes(photo.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"IMG_6.jpg: .*truncated"):
        train(tiny.plan(dataset), tmp_path / "run", "cpu")
    assert not (tmp_path / "run").exists()


def test_two_processes_equal_one_with_twice_the_batch(dataset, tmp_path):
    # Without norms nothing depends on how a batch is split, and SGD does not magnify rounding errors as Adam does.
    command = ["-m", "crowdops", "train", dataset, "--model", "csrnet", "--recipe", "paper", "--rate", "0.01", *OPTIONS]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    loopback = ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if Path("/sys/class/net/lo").exists() else {})
    run = ["--steps", "3", "--batch", "1", "--holdout", "0.1", "-o", tmp_path / "two"]
    subprocess.run([*launcher, *loopback, *command, *run], check=True, env=environment, timeout=600)
    plan = tiny.plan(dataset, replace(PAPERS["csrnet"], rate=0.01), 3, architecture="csrnet", holdout=0.1)
    two, one = Checkpoint.read(tmp_path / "two"), train(plan, tmp_path / "one", "cpu")
    assert two.training["processes"] == 2
    assert one.model.head.bias.abs() > 1e-3
    torch.testing.assert_close(two.model.state_dict(), one.model.state_dict())


@pytest.mark.parametrize("shape", [(16, 72), (72, 16)])
def test_muon_keeps_the_directions_and_evens_out_their_lengths(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), full_matrices=False)
    core = u.T @ orthogonalise(u * torch.logspace(-2, 0, 16) @ v) @ v.T
    torch.testing.assert_close(core, core.diagonal().diag(), rtol=0, atol=1e-4)
    assert 0.6 < core.diagonal().min() < core.diagonal().max() < 1.25


@pytest.mark.parametrize(("dtype", "smallest", "bar"), [(torch.float32, -6, 1e-3), (torch.bfloat16, -1, 0.1)])
def test_muon_takes_five_plain_steps_however_it_groups_them(dtype, smallest, bar):
    u, _, v = torch.linalg.svd(torch.randn(32, 288, generator=torch.Generator().manual_seed(0)), full_matrices=False)
    lengths = torch.logspace(smallest, 0, 32)
    expected = lengths.double() / lengths.norm()
    for _ in range(5):
        expected = 3.4445 * expected - 4.775 * expected**3 + 2.0315 * expected**5
    error = orthogonalise((u * lengths @ v).to(dtype)) - u * expected.float() @ v
    assert error.norm() < bar * expected.norm()
