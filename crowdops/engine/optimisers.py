"""A recipe's optimisers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from crowdops.engine.recipes import Recipe
from crowdops.models.base import DensityModel


class ConvMuon(Optimizer):
    """Muon for filters: Nesterov momentum, orthogonalised and scaled to the size of a typical AdamW step.

    `torch.optim.Muon` takes only matrices, and works in bf16, which is very slow on most CPUs.
    """

    def __init__(self, params: Iterable[dict[str, Any]], dtype: torch.dtype, momentum: float = 0.9) -> None:
        super().__init__(params, {"momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
                update = orthogonalise(weight.grad.lerp(state["momentum"], group["momentum"]).flatten(1).to(self.dtype))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * 0.2 * max(update.shape) ** 0.5)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring the singular values of `matrix` near 1 with five Newton-Schulz steps.

    Each step multiplies `matrix` by a polynomial in its Gram matrix, which for a filter is nine times smaller. In fp32
    all five are composed at that size. bf16 would lose the small singular values there, and applies them one by one.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for steps in [1] * 5 if matrix.dtype == torch.bfloat16 else [5]:
        matrix = _newton_schulz(matrix @ matrix.T, steps) @ matrix
    return matrix


def _newton_schulz(gram: Tensor, steps: int) -> Tensor:
    """The factor by which `steps` steps multiply a matrix whose Gram matrix is `gram`."""
    factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal().add_(3.4445)
    return factor if steps == 1 else _newton_schulz(factor @ gram @ factor, steps - 1) @ factor


def build_optimisers(model: DensityModel, recipe: Recipe, dtype: torch.dtype) -> list[Optimizer]:
    """Optimisers that together cover the trainable parameters. Each group keeps its peak rate under "peak"."""
    trunk = set(model.trunk.parameters())

    def groups(parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in parameters:
            rate = recipe.rate * (recipe.trunk_rate if parameter in trunk else 1.0)
            grouped.setdefault((rate, recipe.weight_decay if parameter.dim() > 1 else 0.0), []).append(parameter)
        return [
            {"params": own, "lr": rate, "peak": rate, "weight_decay": decay} for (rate, decay), own in grouped.items()
        ]

    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Fused optimisers skip a step that overflowed fp16 without asking the host.
    fused = True if trainable[0].is_cuda else None
    if recipe.optimiser == "sgd":
        return [SGD(groups(trainable), momentum=0.9, fused=fused)]
    if recipe.optimiser != "muon":
        return [AdamW(groups(trainable), fused=fused)]  # Adam itself, where the recipe has no weight decay.
    # Offset predictors and the output layer set pixels and counts directly: full-size steps would unsettle them.
    filters = {
        weight
        for name, weight in model.named_parameters()
        if weight.dim() == 4 and len(weight) > 1 and "offset" not in name
    }
    return [
        ConvMuon(
            groups([parameter for parameter in trainable if parameter in filters]),
            torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,
        ),
        AdamW(groups([parameter for parameter in trainable if parameter not in filters]), fused=fused),
    ]
