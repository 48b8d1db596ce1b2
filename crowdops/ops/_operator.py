"""Connects a pair of compiled operators to autograd, `torch.compile` and `torch.export`.

Every differentiable operator of the extension has the same two schemas:

    name(tensors..., options...) -> [results..., kept...]
    name_backward(grads..., tensors..., Tensor[] kept, options..., int needs) -> [the gradients asked for]

Bit i of `needs` asks for the gradient of tensor i.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference._autograd import differentiate
from ..reference._tensors import layout
from . import backend

_below_autograd = torch._C._AutoDispatchBelowAutograd


def empty(x: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """What the bindings allocate for a result made from `x`; for fake kernels."""
    shape = x.shape if shape is None else shape
    return torch.empty(shape, dtype=dtype or x.dtype, device=x.device, memory_format=layout(x))


def floats(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


class Operator:
    """Calling it gives the results, followed by the `shown` first of the kept tensors.

    Args:
        name: the operator's name in the `crowdops` namespace.
        tensors: how many leading arguments are tensors, or None if the first is one list of them all.
        reference: takes the same arguments and returns the results; it serves for second derivatives.
        fake: takes the same arguments and returns empty results and kept tensors.
        results: how many outputs are differentiable.
        keeps_results: whether the backward finds the results in front of the kept tensors.
    """

    def __init__(
        self,
        name: str,
        tensors: int | None,
        reference: Callable[..., Any],
        fake: Callable[..., list[Tensor]],
        *,
        results: int = 1,
        shown: int = 0,
        keeps_results: bool = False,
    ) -> None:
        self.tensors, self.reference, self.results, self.outputs = tensors, reference, results, results + shown
        self.first_kept = 0 if keeps_results else results
        if backend.extension is None:
            return
        self.forward = getattr(torch.ops.crowdops, name).default
        self.backward = getattr(torch.ops.crowdops, f"{name}_backward").default
        torch.library.register_fake(self.forward, fake)
        torch.library.register_fake(self.backward, self._fake_backward)
        torch.library.register_autograd(self.forward, self._registered_backward, setup_context=self._registered_save)
        self.function: Any = type(name, (_Eager,), {})  # so that a `grad_fn` carries the operator's name

    def __call__(self, tensors: Sequence[Tensor | None], *options: Any) -> Sequence[Tensor]:
        # Only the registered formula survives export, but it costs twice a plain Function's host time.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self.forward(*self._arguments(tensors), *options)[: self.outputs]
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return self.function.apply(self, options, *tensors)
        return self.run(tensors, options)[: self.outputs]

    def run(self, tensors: Sequence[Tensor | None], options: Sequence[Any]) -> list[Tensor]:
        with _below_autograd():
            return self.forward(*self._arguments(tensors), *options)

    def save(self, ctx: Any, tensors: Sequence[Tensor | None], options: Sequence[Any], outputs: list[Tensor]) -> None:
        ctx.options, ctx.count = options, len(tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *outputs[self.first_kept :])

    def gradients(self, ctx: Any, grads: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor | None]:
        grads = grads[: self.results]
        if all(grad is None for grad in grads):
            return [None] * len(needs)
        saved = ctx.saved_tensors
        tensors, kept = saved[: ctx.count], saved[ctx.count :]
        if torch.is_grad_enabled():  # create_graph=True
            return differentiate(lambda *xs: self.reference(*self._arguments(xs), *ctx.options), tensors, needs, grads)
        bits = sum(need << i for i, need in enumerate(needs))
        found = iter(self.backward(*grads, *self._arguments(tensors), kept, *ctx.options, bits))
        return [next(found) if need else None for need in needs]

    def _arguments(self, tensors: Sequence[Any]) -> Sequence[Any]:
        return (list(tensors),) if self.tensors is None else tensors

    def _split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        if self.tensors is None:
            return arguments[0], arguments[1:]
        return arguments[: self.tensors], arguments[self.tensors :]

    def _registered_save(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        ctx.mark_non_differentiable(*output[self.results :])
        self.save(ctx, *self._split(inputs), output)

    def _registered_backward(self, ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
        needs, options = self._split(ctx.needs_input_grad)
        nothing = [[None] * len(option) if isinstance(option, list) else None for option in options]
        return *self._arguments(self.gradients(ctx, grads, needs)), *nothing

    def _fake_backward(self, *arguments: Any) -> list[Tensor]:
        tensors, _ = self._split(arguments[self.results :])
        return [empty(x) for i, x in enumerate(tensors) if arguments[-1] >> i & 1]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, options: Sequence[Any], *tensors: Tensor | None) -> tuple[Tensor, ...]:
        outputs = operator.run(tensors, options)
        ctx.operator = operator
        operator.save(ctx, tensors, options, outputs)
        ctx.mark_non_differentiable(*outputs[operator.results : operator.outputs])
        return tuple(outputs[: operator.outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.operator.gradients(ctx, grads, ctx.needs_input_grad[2:])
