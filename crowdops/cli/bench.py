"""`crowdops bench`."""

import argparse

import torch
from tqdm import tqdm

from crowdops.bench import machine, plain
from crowdops.bench.case import OURS, Case
from crowdops.bench.measure import Bench, Measurement
from crowdops.bench.meters import one_thread
from crowdops.bench.quick import quick_cases, why_not_kernels
from crowdops.bench.tables import aligned, duration, size, speed_up
from crowdops.cli import options
from crowdops.data.errors import InputError, RunError
from crowdops.engine.devices import choose_device

HEADER = "operator", "shape", "dtype", "error", "time", "peak", "rival", "time", "peak", "speed-up"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="default: all of them")
    parser.add_argument("--device", help="cpu, cuda or cuda:1 (default: a CUDA GPU if there is one)")
    parser.add_argument(
        "--seconds", type=options.at_least(float, 0), default=0.2, help="to time each contender for (%(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    cases = _chosen(quick_cases(device), args.operators)
    path = _path(device)
    has_torchvision = plain.torchvision_deform_conv2d() is not None

    rows: list[tuple[str, ...]] = [HEADER]
    problems = []
    with one_thread(), tqdm(cases, unit="operator", leave=False, disable=None) as progress:
        for case in progress:
            progress.set_description(case.operator)
            bench = Bench(case, device, args.seconds)
            found = {each.name: bench.measure(each) for each in case.contenders if has_torchvision or not each.needs}
            rows += _rows(case, found)
            problems += [(case.operator, name, each.problem) for name, each in found.items() if each.problem]

    print(f"{machine.hardware(device)}, torch {torch.__version__}\n{path}\n")
    print(aligned(rows, words=(0, 1, 2, 6)))
    print("\nTimes are for forward and backward in a Python loop; errors are relative to the reference in fp64.")
    if not has_torchvision:
        print("torchvision is not installed, or does not load, so it was not timed.")
    for operator, name, problem in problems:
        print(f"{operator}, {name}: {problem}")
    failed = [operator for operator, name, _ in problems if name == OURS]
    if failed:
        raise RunError(f"the check failed for {', '.join(failed)}")
    return 0


def _chosen(cases: list[Case], names: list[str]) -> list[Case]:
    known = {case.operator: case for case in cases}
    for name in names:
        if name not in known:
            raise InputError(f"unknown operator {name!r}; choose from {', '.join(known)}")
    return [known[name] for name in names] or cases


def _path(device: torch.device) -> str:
    reason = why_not_kernels(device)
    if device.type == "cpu":
        return "With no GPU in use, this timed the plain-PyTorch reference on one thread, not the CUDA kernels."
    return "This timed the CUDA kernels." if reason is None else f"This timed the reference: {reason}."


def _rows(case: Case, found: dict[str, Measurement]) -> list[tuple[str, ...]]:
    """A row for each rival, torchvision at its best dtype alone."""
    ours = found[OURS]
    best: dict[str, tuple[str, Measurement]] = {}
    for name, rival in sorted(found.items(), key=lambda item: item[1].eager or torch.inf):
        if name != OURS:
            best.setdefault(name.split()[0], (name, rival))
    error = "-" if ours.error is None else f"{ours.error:.0e}"
    left = case.operator, case.shape, case.dtype, error, duration(ours.eager), size(ours.peak_bytes)
    return [
        (
            *(left if i == 0 else [""] * len(left)),
            *(name, duration(rival.eager), size(rival.peak_bytes), speed_up(ours.eager, rival.eager)),
        )
        for i, (_, (name, rival)) in enumerate(sorted(best.items()))
    ]
