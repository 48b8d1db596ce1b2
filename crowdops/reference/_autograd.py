"""What lets a fast path with a hand-written backward give way to plain, twice differentiable PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def transforms_active() -> bool:
    """Whether `torch.func` or forward-mode autograd is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_plain_ops() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or transforms_active()


def differentiate(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], needs: Sequence[bool], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Runs `function` again inside a backward pass, and returns the gradients of the inputs that need one."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep these partial derivatives where one input was computed from another, or is given twice.
        aliases = [x.view_as(x) if x is not None and need else x for x, need in zip(inputs, needs, strict=True)]
        results = function(*aliases)
    results = (results,) if isinstance(results, Tensor) else results
    used = [(y, grad) for y, grad in zip(results, grads, strict=True) if grad is not None and y.requires_grad]
    wanted = [x for x, need in zip(aliases, needs, strict=True) if x is not None and need]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in used], wanted, [grad for _, grad in used], create_graph=create_graph, allow_unused=True
        )
    )
    return [next(found) if need else None for need in needs]
