"""Swaps the known layers of somebody else's model for ours."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from .lookalikes import recognise
from .probe import Mismatch


@dataclass(frozen=True)
class Decision:
    """What `convert` did with one module that resembles a layer of ours.

    Attributes:
        name: its path in the model, as in `named_modules`.
        original: the name of its class.
        reason: why it was left, or None if it was swapped.
    """

    name: str
    original: str
    reason: str | None

    @property
    def swapped(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        subject = f"{self.name or 'the model'} ({self.original})"
        return f"swapped {subject}" if self.swapped else f"left {subject}: {self.reason}"


def convert(model: nn.Module, *, report: Callable[[Decision], object] | None = None) -> nn.Module:
    """Swaps torchvision's `DeformConv2d`, and strip pooling and ECA modules that compute what ours do, in place.

    The new layers hold the very same parameters and buffers, under the same keys and in the same order.

    Args:
        report: is called with a `Decision` for each module that was swapped or left, as `print` can be.

    Returns:
        `model`, or its replacement if it is such a layer itself.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if report is not None and not callable(report):
        raise TypeError(f"report must be a function such as print, got {report!r}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is a TorchScript module, whose layers are fixed; convert it before scripting it")

    swaps: dict[int, nn.Module] = {}  # by id, so that a module used in two places stays one module
    for name, module in model.named_modules():
        try:
            replacement, reason = recognise(module), None
        except Mismatch as mismatch:
            replacement, reason = None, str(mismatch)
        if replacement is not None:
            swaps[id(module)] = replacement
        if report is not None and (replacement is not None or reason):
            report(Decision(name, type(module).__name__, reason))

    for parent in list(model.modules()):
        parent._modules.update({name: swaps[id(old)] for name, old in parent._modules.items() if id(old) in swaps})
    return swaps.get(id(model), model)
