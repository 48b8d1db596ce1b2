"""The time that a call keeps the GPU busy, without the host's."""

import gc
import statistics
import warnings

import torch

from crowdops.bench.case import Contender
from crowdops.bench.measure import Measurement, describe
from crowdops.bench.meters import Call

ROUNDS = 7
CYCLES = 2e9  # a second of `torch.cuda._sleep`, at the fastest clocks


def time_device(call: Call, contender: Contender, found: Measurement) -> None:
    assert found.eager is not None
    # Few enough calls for their launches to fit the driver's queue, which holds about a thousand.
    repeats = min(20, max(1, int(2e-3 / found.eager)))
    found.queued = _queued(call, repeats, repeats * found.eager) / repeats
    if contender.capturable:
        try:
            graph = capture(call, repeats)
        except Exception as error:
            warnings.warn(f"{contender.name} cannot be captured: {describe(error)}", stacklevel=1)
        else:
            graph.replay()  # the first replay uploads it
            found.graph = _queued(graph.replay, 3, 1e-3) / (3 * repeats)


def _queued(call: Call, repeats: int, host_seconds: float) -> float:
    """The GPU sleeps while the host launches, and then runs the calls back to back.

    This stays on the default stream, so that it also sees kernels which ignore the current one.
    """
    times = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        torch.cuda._sleep(int((1.5 * host_seconds + 1e-3) * CYCLES))
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def capture(call: Call, repeats: int) -> torch.cuda.CUDAGraph:
    gc.collect()  # an autograd graph that is still alive would tie its leaves to the default stream
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):  # which also restores the current stream after a failed capture
        for _ in range(2):  # cuBLAS and cuDNN set themselves up for each stream
            call()
        with torch.cuda.graph(graph, stream=side):
            for _ in range(repeats):
                call()
    torch.cuda.synchronize()
    return graph


def require_working_gpu() -> None:
    """Raises if a fault or a failed capture has left this process unable to measure anything else."""
    x = torch.rand(1, device="cuda")
    capture(x.neg_, 1).replay()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
