"""Carries the gradient of a layer's loss into a reentrant checkpoint.

Such a checkpoint first runs its layers without a graph, so the loss collected then leads nowhere. A relay gives
that loss a graph of its own, notes the gradient that arrives there, and feeds it to the loss of the second run.
"""

from typing import Any

import torch
from torch import Tensor


class Relay:
    def __init__(self) -> None:
        self.grad: Tensor | None = None
        self.backward_pass = -1

    def receive(self, loss: Tensor) -> Tensor:
        """`loss`, as a tensor whose gradient this relay notes."""
        leaf = loss.detach().requires_grad_()
        leaf.register_hook(self._note)
        return leaf

    def attach(self, y: Tensor, loss: Tensor) -> Tensor:
        """`y`; within the backward pass that gave the noted gradient, its backward also sends that into `loss`."""
        if self.grad is None or torch.compiler.is_compiling():
            return y
        if self.backward_pass != torch._C._current_graph_task_id():
            return y
        return _Attach.apply(y, loss, self.grad)

    def _note(self, grad: Tensor) -> None:
        self.grad, self.backward_pass = grad, torch._C._current_graph_task_id()


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, loss: Tensor, grad: Tensor) -> Tensor:
        ctx.grad = grad
        return y.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.grad, None
