"""Checks a contender, and then times it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .accuracy import Judge
from .case import OURS, Case, Contender
from .meters import eager_time, peak_memory, seconds_for
from .trial import Trial, draw_inputs, tf32

FOLDERS = r"(/[\w.+-]+)+/"


@dataclass
class Measurement:
    """What was not measured is None, and `problem` says why if something failed.

    Attributes:
        eager: seconds for a call in a Python loop.
        graph, queued: seconds on the GPU alone, in a replayed graph and when launched ahead of time.
    """

    error: float | None = None
    eager: float | None = None
    graph: float | None = None
    queued: float | None = None
    peak_bytes: int | None = None
    problem: str | None = None


def describe(error: BaseException) -> str:
    """In one line, and without the folders of any path, since results get published."""
    line = (str(error).strip().splitlines() or [""])[0]
    return f"{type(error).__name__}: {re.sub(FOLDERS, '', line)}"[:200]


class Bench:
    """The inputs and exact results of one case, which its contenders share.

    Args:
        budget: about how many seconds to time each contender for.
        time_device: adds the times on the device to a measurement that has its eager time.
    """

    def __init__(
        self,
        case: Case,
        device: torch.device,
        budget: float,
        time_device: Callable[[Trial, Contender, Measurement], None] | None = None,
    ) -> None:
        self.case, self.device, self.budget, self.time_device = case, device, budget, time_device
        self.inputs = draw_inputs(case, device)
        self._judge: Judge | None = None

    def measure(self, contender: Contender) -> Measurement:
        """Ours is timed only if it is right. A rival's error is recorded, and never rules it out."""
        found = Measurement()
        try:
            self._measure(contender, found)
        except Exception as error:  # rivals fail in every way, and the others still count
            found.problem = describe(error)
        return found

    def _measure(self, contender: Contender, found: Measurement) -> None:
        judge = self._judge = self._judge or Judge(self.case, self.inputs)
        trial = Trial(self.case, contender, self.inputs)

        def check() -> None:
            found.error = judge.error(trial)

        if contender.once:
            found.eager = seconds_for(check, self.device)
            return
        if not contender.floor:
            check()
        if contender.name == OURS and (found.error or 0) > judge.bar:
            found.problem = f"wrong: its error of {found.error:.1e} is above {judge.bar:.1e}"
            return
        with tf32(matmul=contender.tf32, cudnn=True):  # for all but one rival, torch's defaults
            if contender.floor or self.device.type == "cuda":  # other switches mean other plans and compilations
                trial()
            found.peak_bytes = peak_memory(trial, self.device)
            found.eager = eager_time(trial, self.device, self.budget)
            if self.time_device is not None:
                self.time_device(trial, contender, found)
