"""Collects the NDloss of every `NDConv2d` in a model."""

import torch
from torch import Tensor, nn

from ._reentrant import Relay
from .nd_conv2d import NDConv2d


class collect_nd_loss:
    """Sums the NDloss of every call of an `NDConv2d` of `model` inside the block.

    ```python
    with collect_nd_loss(model) as nd:
        density = model(images)
    loss = criterion(density, target) + 1e-3 * nd.total
    ```
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        self._layers = [layer for layer in model.modules() if isinstance(layer, NDConv2d)]
        self._losses: list[list[Tensor]] = [[] for _ in self._layers]

    def __enter__(self) -> "collect_nd_loss":
        if any(layer._losses is not None for layer in self._layers):
            raise RuntimeError("the NDloss of this model is already being collected")
        for layer, losses in zip(self._layers, self._losses, strict=True):
            layer._losses = losses
        return self

    def __exit__(self, *_: object) -> None:
        for layer in self._layers:
            layer._losses = None

    @property
    def total(self) -> Tensor:
        """A scalar; zero if no layer ran."""
        terms = [
            _with_graph(layer, loss)
            for layer, losses in zip(self._layers, self._losses, strict=True)
            for loss in losses
        ]
        return sum((term.to(terms[0].device) for term in terms[1:]), terms[0]) if terms else torch.zeros(())


def _with_graph(layer: NDConv2d, loss: Tensor) -> Tensor:
    if loss.requires_grad or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return loss
    layer._relay = Relay()
    return layer._relay.receive(loss)
