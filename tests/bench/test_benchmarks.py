import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import runner
from benchmarks.bars import BARS
from benchmarks.device_time import time_device
from benchmarks.evidence import Evidence
from benchmarks.networks import network
from benchmarks.results import Results
from benchmarks.rivals import PACKAGES, scipy_per_head
from benchmarks.suite import GROUPS, select
from crowdops.bench import cases
from crowdops.bench.accuracy import Judge
from crowdops.bench.case import OURS, Contender
from crowdops.bench.measure import Bench, Measurement
from crowdops.bench.trial import Trial, draw_inputs
from crowdops.models import MGANet, SPCANet

CPU = torch.device("cpu")


def invented():
    """Results in which every rival takes 100 times our time and memory, and every floor the same as ours."""
    limits = {"bandwidth": 1e18, "empty forward": 1e-9, "empty forward+backward": 1e-9}
    results = Results("cuda", "an invented GPU", dict.fromkeys(PACKAGES, "0"), 0, limits)
    for case in select("cuda", 0, GROUPS, ""):
        found = results.measurements[case.name] = {}
        for each in case.contenders:
            cost = 1 if each.name == OURS or each.floor else 100
            seconds = cost * 1e-5
            found[each.name] = Measurement(1e-7, seconds, seconds if each.capturable else None, seconds, cost * 10**6)
    return results


def not_met(results):
    evidence = Evidence(results)
    verdicts = {f"{bar.subject}: {bar.target}": bar.judge(evidence).status for bar in BARS if bar.device == "cuda"}
    return {name: status for name, status in verdicts.items() if status != "met"}


def test_the_suite_names_each_case_once_and_its_seed_picks_the_random_shapes():
    first, again, other = ([case.name for case in select("cuda", seed, GROUPS, "")] for seed in (0, 0, 1))
    assert len(set(first)) == len(first) and first == again != other


def test_verdicts_follow_the_measurements():
    results = invented()
    assert not_met(results) == {}

    eca = results.measurements["eca 8x512x96x128 bf16 channels_last forward+backward"]
    eca["torch.compile"].graph = 1.9e-5
    assert not_met(results) == {"ECA: 2x compile, or within 1.25x of five passes over memory": "missed"}
    results.limits["bandwidth"] = 5 * 8 * 512 * 96 * 128 * 2 / 0.81e-5
    assert not_met(results) == {}

    ssim = results.measurements["ssim 1x1x192x256 fp32 nchw forward+backward"]
    ssim[OURS].queued, ssim["fussim"].queued = 2e-5, 3e-5  # it has no graph time, so ours must not count either
    assert not_met(results) == {"SSIM: 2x the fastest special kernel": "missed"}


def test_what_is_absent_is_never_met_and_what_is_wrong_is_missed():
    results = invented()
    del results.versions["deformops"]
    del results.measurements["MGANet 1x3x768x1024 bf16 channels_last forward"]["torch.compile"]
    results.measurements["density_map 1000@768x1024 fp32 nchw forward"][OURS] = Measurement(1.0, problem="wrong")
    verdicts = not_met(results)
    assert verdicts["Deformable convolution: 2x deformops"] == "not measured"
    assert verdicts["Networks, training step and inference: 1.5x compile in bf16"] == "not measured"
    assert verdicts["Density map: under 100 us"] == verdicts["Every case: agrees with fp64"] == "missed"
    results.measurements.clear()
    assert set(not_met(results).values()) == {"not measured"}


def test_the_docs_are_those_of_the_committed_results(tmp_path):
    shutil.copy(command.DOCS / "benchmarks.md", tmp_path)
    assert command.main(["report", "--docs", str(tmp_path)]) == 0
    assert (tmp_path / "benchmarks.md").read_bytes() == (command.DOCS / "benchmarks.md").read_bytes()


def test_a_gpus_results_replace_the_list_of_targets(tmp_path):
    invented().write(tmp_path / "gpu.json")
    shutil.copy(command.DOCS / "benchmarks.md", tmp_path)
    assert command.main(["report", str(tmp_path / "gpu.json"), "--docs", str(tmp_path)]) == 0
    page = (tmp_path / "benchmarks.md").read_text(encoding="utf-8")
    assert "### On an invented GPU" in page and "**100x** deformops" in page and "No kernel has" not in page
    assert "over torchvision" in (tmp_path / "benchmarks.svg").read_text(encoding="utf-8")


def with_a_crash():
    case = cases.nd_loss((1, 18, 3, 3))
    return [replace(case, contenders=(*case.contenders, Contender("crash", partial(os._exit, 9))))]


def test_a_run_outlives_a_crash_and_is_cut_at_its_deadline(tmp_path):
    results, path = Results.begin(CPU, 0), tmp_path / "results.json"
    jobs = runner.pending(results, with_a_crash())[::-1]  # the crash first
    go = partial(runner.run, results, with_a_crash, jobs, CPU, budget=0, save=partial(results.write, path))
    assert go(seconds=0.01) == 3 and not path.exists()
    assert go(seconds=300) == 0

    saved = Results.read(path)
    crash, plain, ours = next(iter(saved.measurements.values())).values()
    assert crash.problem == "its process died with status 9" and ours.eager > 0 and plain.eager > 0
    assert runner.pending(saved, with_a_crash()) == [] and saved.limits["bandwidth"] > 0


@pytest.mark.parametrize("write", [invented().write, lambda path: path.write_text("notes")], ids=["a GPU's", "text"])
def test_a_run_leaves_other_files_alone(tmp_path, capsys, write):
    write(path := tmp_path / "results.json")
    before = path.read_bytes()
    assert command.main(["run", "--device", "cpu", "--out", str(path)]) == 1
    assert str(path) in capsys.readouterr().err and path.read_bytes() == before


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [SPCANet, MGANet])
def test_a_networks_rival_does_the_same_job(monkeypatch, kind, training):
    monkeypatch.setattr(kind.__init__, "__defaults__", (0.05, *kind.__init__.__defaults__[1:]))  # its width
    case = network(kind, (2, 3, 37, 42), training=training, dtype="fp32", layout="nchw")
    inputs = draw_inputs(case, CPU)
    judge = Judge(case, inputs)
    ours, plain, floor = (Trial(case, case.contenders[i], inputs) for i in (0, 1, 3))
    assert judge.error(ours) < judge.bar and judge.error(plain) < judge.bar
    maps, _ = floor()
    assert [len(maps), *maps[-1].shape[2:]] == ([16, 5, 6] if kind is SPCANet else [13, 3, 3])


def test_scipy_draws_about_the_same_map():
    heads = torch.tensor([[40.5, 40.5], [50.5, 44.5], [42.5, 55.5], [58.5, 57.5]])
    found = Judge(case := cases.density_map(4, (99, 99)), [heads]).error(Trial(case, scipy_per_head((99, 99)), [heads]))
    assert found < 0.01


def test_a_gpu_gives_every_kind_of_time(gpu):
    case = cases.deform_conv2d((1, 32, 20, 20), 16)
    bench = Bench(case, gpu, 0, time_device)
    ours, torchvision = bench.measure(case.contenders[0]), bench.measure(case.contenders[2])
    assert ours.problem is None and None not in (ours.eager, ours.graph, ours.queued, ours.peak_bytes)
    assert torchvision.graph is None and torchvision.queued is not None
