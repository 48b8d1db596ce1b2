"""`python -m benchmarks run` and `python -m benchmarks report`."""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from crowdops.bench.case import OURS
from crowdops.bench.quick import why_not_kernels
from crowdops.cli import options, report
from crowdops.data.errors import InputError, RunError
from crowdops.engine.devices import choose_device

from . import chart, runner
from .evidence import Evidence
from .report import update_page, verdicts
from .results import Results
from .rivals import PACKAGES
from .suite import GROUPS, select

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"


def run(args: argparse.Namespace) -> None:
    device = choose_device(args.device)
    reason = why_not_kernels(device)
    if reason and device.type == "cuda":
        raise InputError(f"this would time the reference instead of the kernels: {reason}")
    results = Results.begin(device, args.seed)
    name = re.sub(r"\W+", "-", results.hardware.lower()).strip("-") if device.type == "cuda" else "cpu"
    path = args.out or RESULTS / f"{name}.json"
    if path.exists():
        earlier = Results.read(path)
        if not earlier.same_setup(results):
            raise InputError(f"{path}: is from other hardware, versions or seed; delete it, or choose another --out")
        results = earlier

    cases = partial(select, device.type, args.seed, args.groups, args.only)
    if not cases():
        raise InputError(f"no case on {device.type} is in those --groups and matches --only")
    if args.again:
        for case in cases():
            results.measurements.pop(case.name, None)
    jobs = runner.pending(results, cases(), args.skip)
    budget = 0.1 if device.type == "cuda" else 1.0
    save = partial(results.write, path)
    left = runner.run(results, cases, jobs, device, budget=budget, seconds=60 * args.minutes, save=save)

    print(verdicts(Evidence(results)))
    absent = [package for package in PACKAGES if package not in results.versions]
    if absent and device.type == "cuda":
        print(f"Not installed: {', '.join(absent)}.")
    if left:
        print(f"{left} of {len(jobs)} timings are left, from {' by '.join(jobs[-left])} on. Run it again to go on.")
    print(f"Results: {path}")
    failed = [case.name for case in cases() if (ours := results.get(case, OURS)) and ours.problem]
    if failed:
        raise RunError(f"crowdops failed {len(failed)} case(s), the first being {failed[0]}")


def publish(args: argparse.Namespace) -> None:
    machines = [Evidence(Results.read(path)) for path in args.results or sorted(RESULTS.glob("*.json"))]
    if not machines:
        raise InputError(f"{RESULTS}: holds no results; make some with `python -m benchmarks run`")
    machines.sort(key=lambda evidence: evidence.results.device != "cuda")
    update_page(args.docs / "benchmarks.md", machines)
    chart.draw(machines[0], args.docs / "benchmarks.svg")
    print("\n\n".join(f"{evidence.results.hardware}\n{verdicts(evidence)}" for evidence in machines))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("run", help="check and time what the results file still lacks, and judge the targets")
    command.set_defaults(command=run)
    options.add_device(command)
    command.add_argument("--out", type=Path, help="the results file (default: named after the hardware, in results/)")
    command.add_argument("--minutes", type=options.at_least(float, 0), default=math.inf, help="stop after this long")
    command.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS, help="default: all, in this order")
    command.add_argument("--only", default="", metavar="TEXT", help="the cases whose names contain all these words")
    command.add_argument("--skip", nargs="+", default=(), metavar="RIVAL", help="leave out, such as torch.compile")
    command.add_argument("--again", action="store_true", help="discard the chosen cases' results, and measure anew")
    command.add_argument("--seed", type=int, default=0, help="of the random shapes (%(default)s)")
    command = commands.add_parser("report", help="write the tables and the chart of the docs")
    command.set_defaults(command=publish)
    command.add_argument("results", nargs="*", type=Path, help="default: every file in results/")
    command.add_argument("--docs", type=Path, default=DOCS, help="the folder that holds benchmarks.md")
    args = parser.parse_args(argv)
    try:
        args.command(args)
    except (InputError, RunError, OSError) as error:
        report(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
