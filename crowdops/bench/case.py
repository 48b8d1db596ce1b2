"""What a benchmark consists of: one problem, and the contenders that solve it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
LAYOUTS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
OURS, PLAIN = "crowdops", "plain PyTorch"


@dataclass(frozen=True)
class Contender:
    """One way to solve a case.

    Attributes:
        build: makes a function or module, on the CPU in fp32, from torch's seeded random stream.
        finish: is applied to that once it is on the device, as `torch.compile` is.
        dtype, layout: where it is given others than the case's, because those are its best or its only ones.
        tf32: whether matrix products may round to TF32.
        needs: the package that it comes from, if that is optional.
        capturable: whether a CUDA graph records all of its work.
        floor: it computes something simpler, as a bound on the time, and so is neither checked nor a rival.
        once: it is so slow that the call which checks it also times it.
    """

    name: str
    build: Callable[[], Any]
    finish: Callable[[Any], Any] | None = None
    dtype: str | None = None
    layout: str | None = None
    tf32: bool = False
    needs: str | None = None
    capturable: bool = True
    floor: bool = False
    once: bool = False


@dataclass(frozen=True)
class Case:
    """A problem. Its first contender is ours.

    Attributes:
        draw: makes the inputs, on the CPU in fp32, from torch's seeded random stream.
        constants: how many of the last inputs need no gradient.
        backward: training mode with a backward pass, or else eval mode without a graph.
        optimise: whether Adam then takes a step, the first output being the loss.
        autocast: modules keep fp32 parameters and run under autocast, instead of being cast to `dtype`.
        fp32_bar: the largest relative error that ours may have in fp32.
        kinks: rounding can flip a ReLU or a cell, and with it a gradient, so that only outputs are judged.
        traffic: the fewest elements that must move through memory, forward and with the backward.
    """

    operator: str
    shape: str
    draw: Callable[[], list[Tensor]]
    contenders: tuple[Contender, ...]
    constants: int = 0
    dtype: str = "fp32"
    layout: str = "nchw"
    backward: bool = True
    optimise: bool = False
    autocast: bool = False
    fp32_bar: float = 1e-5
    kinks: bool = False
    traffic: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        direction = "forward+backward" if self.backward else "forward"
        return f"{self.operator} {self.shape} {self.dtype} {self.layout} {direction}"
