"""Sets one contender up for one case, so that each call does the whole job once."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .case import DTYPES, LAYOUTS, Case, Contender


@contextmanager
def tf32(*, matmul: bool, cudnn: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, cudnn
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


def _seeded(make: Any, seed: int) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return make()


def draw_inputs(case: Case, device: torch.device) -> list[Tensor]:
    """Rounded to the case's dtype, so that all contenders see the same numbers."""
    return [x.to(device).to(DTYPES[case.dtype]) for x in _seeded(case.draw, 0)]


class Trial:
    def __init__(self, case: Case, contender: Contender, inputs: list[Tensor]) -> None:
        self.device, self.dtype = inputs[0].device, DTYPES[contender.dtype or case.dtype]
        self.backward, self.floor = case.backward, contender.floor
        self.autocast = case.autocast and self.dtype.itemsize == 2
        layout = LAYOUTS[contender.layout or case.layout]

        learnt = len(inputs) - case.constants if case.backward else 0
        self.inputs = [
            x.to(self.dtype, memory_format=layout if x.dim() == 4 else torch.contiguous_format, copy=True)
            for x in inputs
        ]
        self.leaves = [x.requires_grad_() for x in self.inputs[:learnt]]

        function = _seeded(contender.build, 1)
        self.parameters: list[Tensor] = []
        if isinstance(function, nn.Module):
            function.to(self.device, torch.float32 if self.autocast else self.dtype).train(case.backward)
            function.to(memory_format=layout)  # type: ignore[call-overload]
            self.parameters = list(function.parameters())
        self.function = contender.finish(function) if contender.finish else function
        self.upstream: list[Tensor] = []
        self.optimiser = None
        if case.optimise and case.backward and not contender.floor:
            # The rate only keeps the weights from drifting while they are timed.
            self.optimiser = torch.optim.Adam(self.parameters, 1e-9, fused=True, capturable=self.device.type == "cuda")

    def __call__(self) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the gradients of the inputs and then of the parameters."""
        mixed = torch.autocast(self.device.type, self.dtype, cache_enabled=False) if self.autocast else nullcontext()
        with torch.set_grad_enabled(self.backward), mixed:
            results = self.function(*self.inputs)
        outputs = [results] if isinstance(results, Tensor) else list(results)
        if not self.backward:
            return outputs, []
        if self.optimiser is not None:
            outputs[0].backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
            return outputs, []
        if not self.upstream:
            self.upstream = _seeded(lambda: [_upstream(y) for y in outputs], 2)
        wanted = self.leaves + self.parameters
        return outputs, list(torch.autograd.grad(outputs, wanted, self.upstream, allow_unused=self.floor))


def _upstream(y: Tensor) -> Tensor:
    """A gradient in the dtype and layout of `y`: multiples of 1/16, which every dtype holds exactly."""
    values = torch.randint(-16, 33, y.shape, dtype=torch.int8) if y.dim() else torch.tensor(16)
    return torch.empty_like(y).copy_(values.to(y.device)).div_(16)
