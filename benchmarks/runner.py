"""Measures in a child process, so that neither a crash nor a hang of a rival ends the run or overruns its time."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from tqdm import tqdm

from crowdops.bench.case import Case
from crowdops.bench.measure import Bench, Measurement
from crowdops.data.errors import RunError
from crowdops.engine.devices import choose_device

from .device_time import require_working_gpu, time_device
from .floors import measure_limits
from .results import Results

Job = tuple[str, str]  # the names of a case and of a contender
Cases = Callable[[], list[Case]]  # a child makes its own, since they cannot be pickled


def pending(results: Results, cases: list[Case], skip: Sequence[str] = ()) -> list[Job]:
    return [
        (case.name, contender.name)
        for case in cases
        for contender in results.installed(case)
        if contender.name not in skip and results.get(case, contender.name) is None
    ]


def run(
    results: Results,
    cases: Cases,
    jobs: list[Job],
    device: torch.device,
    *,
    budget: float,
    seconds: float,
    save: Callable[[], None],
) -> int:
    """Adds the jobs' measurements to `results` for at most `seconds`, saving each. Returns how many are left."""
    deadline, done = time.monotonic() + seconds, 0

    def record(measurement: Measurement) -> None:
        nonlocal done
        case, contender = jobs[done]
        results.measurements.setdefault(case, {})[contender] = measurement
        save()
        done += 1
        progress.update()
        if measurement.problem:
            progress.write(f"{case}, {contender}: {measurement.problem}")

    with tqdm(total=len(jobs), unit="timing", leave=False, disable=None) as progress:
        while done < len(jobs) and time.monotonic() < deadline:
            context = multiprocessing.get_context("spawn")
            inbox, outbox = context.Pipe(duplex=False)
            child = context.Process(
                target=_work, args=(outbox, cases, jobs[done:], str(device), budget, not results.limits)
            )
            child.start()
            outbox.close()
            busy, before = False, done
            try:
                while inbox.poll(min(1e6, max(0, deadline - time.monotonic()))):
                    message = inbox.recv()
                    busy = message is None
                    if isinstance(message, Measurement):
                        record(message)
                    elif busy:
                        progress.set_description(" by ".join(jobs[done]))
                    else:
                        results.limits = message
            except EOFError:
                child.join(10)
                if busy:
                    record(Measurement(problem=f"its process died with status {child.exitcode}"))
                elif done == before:
                    raise RunError(
                        f"the measuring process ended with status {child.exitcode} before it began"
                    ) from None
            finally:
                child.kill()
                child.join()
    return len(jobs) - done


def _work(outbox: Connection, cases: Cases, jobs: list[Job], device_name: str, budget: float, limits: bool) -> None:
    """Sends the machine's limits if asked, and then for each job None as it begins and its measurement as it ends."""
    device = choose_device(device_name)
    on_gpu = device.type == "cuda"
    if not on_gpu:
        torch.set_num_threads(1)
    if limits:
        outbox.send(measure_limits(device))
    named = {case.name: case for case in cases()}
    bench: Any = None
    for case_name, contender_name in jobs:
        outbox.send(None)
        case = named[case_name]
        if bench is None or bench.case is not case:
            bench = None  # frees the last case's tensors first
            bench = Bench(case, device, budget, time_device if on_gpu else None)
        outbox.send(bench.measure(next(each for each in case.contenders if each.name == contender_name)))
        if on_gpu:
            require_working_gpu()
