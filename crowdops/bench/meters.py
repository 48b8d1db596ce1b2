"""The time and the memory that a call takes."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch

Call = Callable[[], object]


@contextmanager
def one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def seconds_for(call: Call, device: torch.device, repeats: int = 1) -> float:
    """For each call of a loop: wall time until a GPU is done, or else CPU time, which other programs barely move."""
    on_gpu = device.type == "cuda"
    clock = time.perf_counter if on_gpu else time.process_time
    if on_gpu:
        torch.cuda.synchronize(device)
    start = clock()
    for _ in range(repeats):
        call()
    if on_gpu:
        torch.cuda.synchronize(device)
    return (clock() - start) / repeats


def eager_time(call: Call, device: torch.device, budget: float) -> float:
    """Seconds for a call that has been warmed up, from rounds that take about `budget` seconds together.

    The median round on a GPU. On a CPU, where every disturbance adds time, the best.
    """
    if device.type == "cuda":
        seconds_for(call, device, 3)
        repeats = max(1, int(budget / 5 / seconds_for(call, device, 3)))
        return statistics.median(seconds_for(call, device, repeats) for _ in range(5))
    first = max(seconds_for(call, device), 1e-6)
    repeats = max(1, int(budget / 20 / first))
    rounds = min(20, max(2, int(budget / first / repeats)))
    return min(first, *(seconds_for(call, device, repeats) for _ in range(rounds)))


def peak_memory(call: Call, device: torch.device) -> int:
    """The most bytes that torch holds during the call beyond what it held before, results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))
