"""One optimisation step, and the state that it changes."""

import math
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from crowdops.data.augment import Batch
from crowdops.engine.distributed import World
from crowdops.engine.losses import LOSSES
from crowdops.engine.optimisers import build_optimisers
from crowdops.engine.recipes import Recipe
from crowdops.engine.winograd import use_winograd
from crowdops.models.base import DensityModel
from crowdops.nn import collect_nd_loss


class Trainer:
    """Trains `model`, and keeps `average`, the running average of its weights and statistics that is the result."""

    def __init__(self, model: DensityModel, recipe: Recipe, world: World, dtype: torch.dtype) -> None:
        self.model, self.recipe, self.device, self.dtype = model.train(), recipe, world.device, dtype
        model.trunk[: recipe.freeze].eval().requires_grad_(False)
        self.network: nn.Module = DistributedDataParallel(model) if world.size > 1 else model
        self.average = deepcopy(model).eval().requires_grad_(False)
        if dtype == torch.float32:
            use_winograd(model)
        self.optimisers = build_optimisers(model, recipe, dtype)
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=256.0, enabled=dtype == torch.float16)
        self._averaged, self._current = (
            [value for value in each.state_dict().values() if value.is_floating_point()]
            for each in (self.average, model)
        )

    def step(self, batch: Batch, progress: float) -> Tensor:
        """Learn from `batch`. Returns the loss and the crops' mean count error, without waiting for the device."""
        recipe, model = self.recipe, self.model
        if model.training and progress >= 1 - recipe.settle:
            model.eval()
        images = batch.images(model.settings, self.device)
        target, inside = batch.targets(model.stride, self.device)
        autocast = torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)
        with autocast, collect_nd_loss(model) as nd:
            pred = self.network(images)
        weights = batch.weights.to(self.device, non_blocking=True)
        pred.register_hook(lambda gradient: gradient * weights)
        if inside is not None:
            pred, target = pred * inside, target * inside
        loss = LOSSES[recipe.loss](pred, target, model.stride) + recipe.nd_weight * nd.total
        self.scaler.scale(loss).backward()
        if recipe.clip is not None:
            for optimiser in self.optimisers:
                self.scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * recipe.rate_factor(progress)
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        return torch.stack([loss.detach(), (pred.detach() - target).sum((1, 2, 3)).abs().mean()])

    def update_average(self, before: float, after: float) -> None:
        """Take in the weights of the step that moved the run's progress from `before` to `after`."""
        weight = 1.0
        if self.recipe.average:
            # Divided by the weight of the whole run so far, so that the starting point has none.
            weight = math.expm1((before - after) / self.recipe.average) / math.expm1(-after / self.recipe.average)
        torch._foreach_lerp_(self._averaged, self._current, weight)

    def is_finite(self) -> bool:
        return bool(torch.stack([value.isfinite().all() for value in self._current + self._averaged]).all())

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs besides the average."""
        state = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for number, optimiser in enumerate(self.optimisers):
            for index, values in optimiser.state_dict()["state"].items():
                state |= {f"optimiser{number}/{index}/{name}": value for name, value in values.items()}
        return state | {"scale": torch.tensor(self.scaler.get_scale())}

    def restore(self, state: dict[str, Tensor]) -> None:
        """Continue from `state`. The trainer must have been built on the average that was saved with it."""

        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

        self.model.load_state_dict(under("model/"))
        for number, optimiser in enumerate(self.optimisers):
            parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
            saved = {}
            for index, parameter in enumerate(parameters):
                # Files hold contiguous tensors, and fused optimisers need their state laid out like the parameter.
                saved[index] = {
                    name: torch.empty_like(parameter).copy_(value) if value.dim() else value
                    for name, value in under(f"optimiser{number}/{index}/").items()
                }
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})
        self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": state["scale"].item()})
