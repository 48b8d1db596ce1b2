import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from crowdops.bench import cases, plain
from crowdops.bench.accuracy import Judge
from crowdops.bench.case import OURS, Contender
from crowdops.bench.measure import Bench
from crowdops.bench.meters import peak_memory
from crowdops.bench.tables import duration
from crowdops.bench.trial import Trial, draw_inputs
from crowdops.cli import main
from crowdops.ops import backend

CPU, SHAPE = torch.device("cpu"), (2, 8, 13, 15)
SMALL = [
    cases.deform_conv2d(SHAPE, 4),
    cases.deform_conv2d(SHAPE, 8, stride=2, dilation=3, groups=4),
    cases.nd_conv2d(SHAPE, 4),
    cases.nd_loss((2, 18, 5, 7)),
    cases.ssim((2, 3, 13, 15), "valid"),
    *(make(SHAPE) for make in (cases.ssim, cases.counting_loss, cases.eca, cases.mfg_head)),
    *(make(SHAPE) for make in (cases.strip_pool, cases.strip_block, cases.norm_act)),
]
each_case = pytest.mark.parametrize("case", SMALL, ids=lambda case: f"{case.operator} {case.shape}")


@each_case
@pytest.mark.parametrize("backward", [True, False])
def test_the_plain_rival_does_the_same_job(case, backward):
    case = replace(case, backward=backward, kinks=False)
    inputs = draw_inputs(case, CPU)
    rival = Trial(case, replace(case.contenders[1], dtype="fp64"), inputs)
    assert Judge(case, inputs).error(rival) < 1e-6  # its SSIM window was made in fp32


def test_the_plain_density_map_differs_only_by_its_uncut_tails():
    case = cases.density_map(20, (40, 56))
    inputs = draw_inputs(case, CPU)
    assert Judge(case, inputs).error(Trial(case, case.contenders[1], inputs)) < 1e-3


@each_case
def test_the_kernels_pass_the_check_as_a_gpu_runs_it(device, case):
    case = replace(case, dtype="bf16", layout="channels_last")
    inputs = draw_inputs(case, device)
    judge = Judge(case, inputs)
    assert 0 < judge.error(Trial(case, case.contenders[0], inputs)) <= judge.bar < 0.05


def test_a_wrong_gradient_is_reported_and_not_timed():
    def wrong(x):
        return plain.nd_loss(x.detach()) + 0 * x.sum()

    bench = Bench(cases.nd_loss((1, 18, 3, 3)), CPU, budget=0)
    ours, rival = (bench.measure(Contender(name, lambda: wrong)) for name in (OURS, "rival"))
    assert ours.problem.startswith("wrong") and ours.eager is None
    assert rival.error == pytest.approx(1) and rival.problem is None and rival.eager is not None


def test_a_failing_rival_is_described_without_its_paths():
    def build():
        raise OSError("no /home/someone/kernels.so\nmore")

    found = Bench(cases.nd_loss((1, 18, 3, 3)), CPU, budget=0).measure(Contender("rival", build))
    assert found.problem == "OSError: no kernels.so" and found.eager is None


def test_peak_memory_counts_what_is_alive_at_once(device):
    def call():
        torch.ones(1 << 18, device=device)
        return torch.ones(1 << 18, device=device).neg()

    assert peak_memory(call, device) == pytest.approx(2 << 20, abs=1024)


def test_durations_have_three_digits_and_a_unit():
    assert [duration(x) for x in (4.321e-6, 0.09996, 12.34, None)] == ["4.32 us", "100 ms", "12.3 s", "-"]


def test_bench_prints_one_table_and_says_what_it_timed(capsys):
    assert main(["bench", "nd_loss", "eca", "--seconds", "0", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "timed the plain-PyTorch reference" in out and "torchvision" not in out
    rows = [line.split() for line in out.splitlines() if line.endswith("x")]
    assert [row[0] for row in rows] == ["nd_loss", "eca"] and all(float(row[3]) < 1e-5 for row in rows)


@pytest.mark.parametrize("installed", [True, False])
def test_bench_works_with_and_without_torchvision(capsys, monkeypatch, installed):
    monkeypatch.setattr("crowdops.cli.bench.quick_cases", lambda _: SMALL[1:3])
    if not installed:
        monkeypatch.setitem(sys.modules, "torchvision.ops", None)
    assert main(["bench", "--seconds", "0", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert out.count("plain PyTorch") == 2 and "Error" not in out
    assert ("torchvision is not installed" in out) != installed == ("  torchvision " in out)


def test_bench_fails_when_an_operator_does(capsys, monkeypatch):
    monkeypatch.setattr("crowdops.reference.nd_loss", lambda offset, *_: torch.nan * offset.sum())
    assert main(["bench", "nd_loss", "--seconds", "0", "--device", "cpu"]) == 1
    assert "the check failed for nd_loss" in capsys.readouterr().err


def test_bench_names_an_unknown_operator(capsys):
    assert main(["bench", "conv"]) == 1
    assert "unknown operator 'conv'; choose from deform_conv2d, " in capsys.readouterr().err


def built(unusable):
    return SimpleNamespace(architectures=lambda: [75, 120], cuda_version=lambda: "13.0", why_unusable=lambda: unusable)


def test_info_tells_the_path_and_why(capsys, monkeypatch, either):
    monkeypatch.setattr(backend, "extension", built(unusable=""))
    assert main(["info", "--device", str(either)]) == 0
    out = capsys.readouterr().out
    on_kernels = backend.takes_kernel(torch.ones(1, device=either))
    assert ["deform_conv2d", "kernel" if on_kernels else "reference"] in [line.split() for line in out.splitlines()]
    assert torch.__version__ in out and ("asks for it" in out) != on_kernels


def test_info_tells_when_the_kernels_do_not_fit_the_gpu(capsys, monkeypatch, device):
    monkeypatch.setattr(backend, "extension", built(unusable="no kernel image"))
    assert main(["info", "--device", str(device)]) == 0
    out = capsys.readouterr().out
    assert "CUDA 13.0 for compute capability 7.5, 12.0" in out and "Why: no kernel image. Rebuild" in out


def test_missing_kernels_are_an_error_in_info_and_bench(capsys, monkeypatch, device):
    monkeypatch.setattr(backend, "extension", None)
    monkeypatch.setattr(backend, "missing", "they were never built")
    assert main(["info", "--device", str(device)]) == 0
    out = capsys.readouterr().out
    assert ["eca", "error"] in [line.split() for line in out.splitlines()] and "Why: they were never built" in out
    assert main(["bench", "--device", str(device)]) == 1
    assert "CROWDOPS_REFERENCE=1" in capsys.readouterr().err
