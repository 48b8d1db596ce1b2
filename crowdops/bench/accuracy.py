"""Judges a contender against the reference in fp64, on the same rounded inputs, with TF32 off."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..ops import use_reference
from .case import Case
from .trial import Trial, tf32

BARS = {"fp64": 1e-10, "fp16": 2e-3, "bf16": 1e-2}


def relative_error(found: Tensor, expected: Tensor) -> float:
    """In the L2 norm; infinite for a NaN or another shape."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = found.detach().double(), expected.detach().double()
    gap = (found - expected).norm().item()
    return math.inf if math.isnan(gap) else gap and gap / max(expected.norm().item(), 1e-300)


class Judge:
    """Knows the exact results of a case, and the `bar` that our error must stay under."""

    def __init__(self, case: Case, inputs: list[Tensor]) -> None:
        self.kinks = case.kinks
        ours = replace(case.contenders[0], finish=None)
        with use_reference():
            self.exact = self._results(Trial(case, replace(ours, dtype="fp64"), inputs))
            self.bar = BARS.get(case.dtype, case.fp32_bar)
            if case.kinks and case.dtype in ("fp16", "bf16"):  # a chain of layers rounds many times
                self.bar = max(self.bar, 2 * self.error(Trial(case, ours, inputs)))

    def error(self, trial: Trial) -> float:
        """The largest relative error of one call's outputs and gradients."""
        return max(map(relative_error, self._results(trial), self.exact))

    def _results(self, trial: Trial) -> list[Tensor]:
        with tf32(matmul=False, cudnn=False):
            outputs, gradients = trial()
        if self.kinks:
            gradients = []
        of_inputs, of_parameters = gradients[: len(trial.leaves)], gradients[len(trial.leaves) :]
        # The parameters' as one vector, since a lone bias's gradient may be a sum that cancels.
        joined = [torch.cat([gradient.flatten() for gradient in of_parameters])] if of_parameters else []
        return [tensor.detach() for tensor in (*outputs, *of_inputs, *joined)]
