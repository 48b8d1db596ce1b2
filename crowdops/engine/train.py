"""A training run: its start, its loop, its folder, and its resumption."""

import itertools
import math
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from crowdops.data.augment import CropSampler
from crowdops.data.errors import InputError, RunError, reading
from crowdops.data.prefetch import default_workers, prefetch
from crowdops.engine.checkpoint import ARCHITECTURES, Checkpoint, load
from crowdops.engine.curves import Curves
from crowdops.engine.devices import training_precision
from crowdops.engine.distributed import World, join_world
from crowdops.engine.evaluate import choose_settings
from crowdops.engine.files import require_new
from crowdops.engine.levelling import MOST_PHOTOS, level
from crowdops.engine.plan import MAX_SHORT_SIDE, Plan, fingerprint
from crowdops.engine.recipes import Recipe
from crowdops.engine.trainer import Trainer
from crowdops.models.base import CountSettings, DensityModel
from crowdops.models.pretrained import load_trunk, read_vgg16

LOG_STEPS = 20
SAVE_SECONDS = 60.0
CALIBRATION_PIXELS = 48 * 192**2
RESULT, LAST = "model.safetensors", "last.safetensors"


@dataclass
class Position:
    """How far a run is: `progress` goes from 0 to 1 over the steps or the minutes of its plan."""

    step: int = 0
    crops: int = 0
    seconds: float = 0.0
    progress: float = 0.0


def train(plan: Plan, folder: Path, device: str | None = None, workers: int | None = None) -> Checkpoint | None:
    """Carry out `plan`, and write the result to `model.safetensors` in `folder`, which must be new or empty.

    Under `torchrun` every process calls this, and all but the first get None.
    """
    with join_world(device) as world:
        if world.leads:
            require_new(folder)
        plan = replace(plan, data=[str(Path(path).absolute()) for path in plan.data])
        if plan.init:  # Weights that grew around fixed statistics would be undone by a batch's own.
            plan = replace(plan, recipe=replace(plan.recipe, settle=1.0))
        torch.manual_seed(plan.seed)
        model = _build_model(plan).to(world.device)
        run = _Run(plan, folder, model, world, workers)
        if plan.recipe.softplus and not plan.init and model.arguments["softplus"]:
            model.start_at(run.sampler.heads_per_pixel())
        if plan.pretrained and not plan.init and world.leads:  # DDP hands the leader's weights to the others.
            load_trunk(model, read_vgg16(plan.pretrained), run.calibration_batches(), plan.recipe.rescale)
        if world.leads:
            require_new(folder)  # Another run may have taken it while this one read its data.
        return run.finish(run.trainer(model), Position())


def resume(folder: Path, device: str | None = None, workers: int | None = None) -> Checkpoint | None:
    """Finish the run in `folder` from its last checkpoint."""
    if (folder / RESULT).exists():
        raise InputError(f"{folder}: this run is finished; to train its model further, give it to --init")
    if not (folder / LAST).exists():
        raise InputError(f"{folder}: holds no {LAST} to resume from")
    with join_world(device) as world:
        checkpoint = Checkpoint.read(folder / LAST)
        with reading(folder / LAST, "checkpoint of an unfinished run"):
            plan, position = Plan.from_dict(checkpoint.training["plan"]), Position(**checkpoint.training["position"])
        run = _Run(plan, folder, checkpoint.model, world, workers)
        if run.fingerprint != checkpoint.training["fingerprint"]:
            raise InputError(
                f"{folder}: the training data changed since this run began; give the run to --init instead"
            )
        return run.finish(run.restored_trainer(checkpoint), position)  # No trainer may outlive the process group.


def _build_model(plan: Plan) -> DensityModel:
    recipe = plan.recipe
    if plan.init:
        model = load(plan.init)
    else:
        try:
            model = ARCHITECTURES[plan.architecture](**{"softplus": recipe.softplus} | plan.arguments)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot build {plan.architecture} with {plan.arguments}: {error}") from error
        model.settings = CountSettings(max_short_side=MAX_SHORT_SIDE)
        if recipe.tiled and plan.architecture != "csrnet":
            model.settings = replace(model.settings, **_crop_tiles(recipe))
        if recipe.init_deviation is not None:
            for name, layer in model.named_modules():
                if isinstance(layer, nn.Conv2d) and not name.startswith("trunk."):
                    nn.init.normal_(layer.weight, std=recipe.init_deviation)
                    if layer.bias is not None:
                        nn.init.zeros_(layer.bias)
    if recipe.loss == "poisson" and not model.arguments["softplus"]:
        raise InputError("this model has no softplus, which the Poisson loss needs; use --recipe paper")
    if recipe.freeze and not (plan.init or plan.pretrained):
        raise InputError("--freeze needs pretrained weights to keep")
    model.settings = replace(model.settings, **plan.settings)
    return model


def _crop_tiles(recipe: Recipe) -> dict[str, Any]:
    """The settings for tiles of the crop's size, with about a twelfth of it as their margin."""
    crop = recipe.augmentation.crop
    return {"tile": crop // 16 * 16, "margin": (crop + 96) // 192 * 16}


class _Run:
    def __init__(self, plan: Plan, folder: Path, model: DensityModel, world: World, workers: int | None) -> None:
        self.plan, self.folder, self.world = plan, folder, world
        self.workers = workers or default_workers(world.device)
        datasets, self.held_back = plan.read_data()
        self.fingerprint = fingerprint(datasets)
        self.sampler = CropSampler(datasets, plan.recipe.augmentation, model.settings, plan.seed, self.workers)

    def calibration_batches(self) -> list[Tensor]:
        recipe, size = self.plan.recipe, min(self.plan.recipe.batch, 8)
        count = min(math.ceil(CALIBRATION_PIXELS / recipe.augmentation.crop**2 / size), recipe.steps)
        batches = (self.sampler.batch(size * index, size) for index in range(count))
        return [batch.images(self.sampler.settings, self.world.device) for batch in batches]

    def trainer(self, model: DensityModel) -> Trainer:
        return Trainer(model, self.plan.recipe, self.world, training_precision(self.plan.precision, self.world.device))

    def restored_trainer(self, checkpoint: Checkpoint) -> Trainer:
        trainer = self.trainer(checkpoint.model.to(self.world.device))
        with reading(self.folder / LAST, "checkpoint of an unfinished run"):
            trainer.restore(checkpoint.resume)
        return trainer

    def finish(self, trainer: Trainer, position: Position) -> Checkpoint | None:
        self._save(trainer, position)
        self._loop(trainer, position)
        self._save(trainer, position)
        if not self.world.leads:
            return None
        model, recipe = trainer.average, self.plan.recipe
        tilings = self._tilings(model)
        scores = self._validate(model, tilings) if len(tilings) > 1 else []
        pixels = recipe.level * position.crops * recipe.augmentation.crop**2
        shift = level(model, self.sampler.first_photos(MOST_PHOTOS, pixels))
        record = {
            "plan": self.plan.without_folders(),
            "position": asdict(position),
            "processes": self.world.size,
            "shift": shift,
            "holdout": scores if scores and not shift else self._validate(model, [model.settings]),
        }
        result = Checkpoint(model.requires_grad_(True), record)
        result.write(self.folder / RESULT)
        (self.folder / LAST).unlink()
        return result

    def _loop(self, trainer: Trainer, position: Position) -> None:
        plan, world, size = self.plan, self.world, self.plan.recipe.batch
        on_gpu = world.device.type == "cuda"
        firsts = itertools.count(position.crops + world.rank * size, world.size * size)
        with ExitStack() as stack:
            batches = stack.enter_context(
                closing(prefetch(lambda first: self.sampler.batch(first, size, on_gpu), firsts, self.workers))
            )
            stop = stack.enter_context(_stop_requests())
            stack.enter_context(_tuned_convolutions())
            curves = stack.enter_context(closing(Curves(self.folder, position.step))) if world.leads else None
            bar = stack.enter_context(_progress_bar(self.folder, position.progress, shown=world.leads))
            saved = monotonic()
            started = saved - position.seconds
            recent = []
            while position.progress < 1:
                before = position.progress
                recent.append(trainer.step(next(batches), before))
                position.step += 1
                position.crops += world.size * size
                now = monotonic()
                position.seconds, unsaved, stopping = world.maximum(now - started, now - saved, stop.is_set())
                done = position.seconds / (60 * plan.minutes) if plan.minutes else position.step / plan.recipe.steps
                position.progress = min(1.0, done)
                trainer.update_average(before, position.progress)
                bar.update(position.progress - before)
                saving = stopping or unsaved >= SAVE_SECONDS
                if saving or position.step % LOG_STEPS == 0 or position.progress == 1:
                    loss, error = torch.stack(recent).mean(0).tolist()
                    recent.clear()
                    self._require_finite(math.isfinite(loss), position)
                    bar.set_postfix(step=position.step, loss=f"{loss:.4g}", crop_error=f"{error:.3g}", refresh=False)
                    if curves:
                        rate = plan.recipe.rate * plan.recipe.rate_factor(before)
                        curves.add(position.step, loss=loss, crop_count_error=error, learning_rate=rate)
                if saving:
                    self._save(trainer, position)
                    saved = monotonic()
                if stopping:
                    raise RunError(
                        f"stopped after step {position.step}; continue with: crowdops train --resume {self.folder}"
                    )

    def _tilings(self, model: DensityModel) -> list[CountSettings]:
        """The model's settings and, unless the plan fixes the tiling, the others that held-back photos may choose."""
        candidates = [model.settings]
        if not {"tile", "margin"} & self.plan.settings.keys():
            tilings = {"tile": CountSettings.tile, "margin": CountSettings.margin}, _crop_tiles(self.plan.recipe)
            candidates += [other for each in tilings if (other := replace(model.settings, **each)) != candidates[0]]
        return candidates

    def _validate(self, model: DensityModel, candidates: list[CountSettings]) -> list[dict[str, Any]]:
        """Give `model` the candidate that suits the held-back photos, and return their scores."""
        if not self.plan.holdout:
            return []
        return [asdict(metrics) for metrics in choose_settings(model, candidates, self.held_back)]

    def _save(self, trainer: Trainer, position: Position) -> None:
        self._require_finite(trainer.is_finite(), position)
        if self.world.leads:
            record = {"plan": asdict(self.plan), "position": asdict(position), "fingerprint": self.fingerprint}
            Checkpoint(trainer.average, record, trainer.state()).write(self.folder / LAST)

    def _require_finite(self, finite: bool, position: Position) -> None:
        if self.world.maximum(not finite)[0]:
            raise RunError(
                f"the loss or a weight turned NaN or infinite by step {position.step}; try a lower --rate or "
                f"--precision fp32; the last good weights are in {self.folder / LAST}"
            )


def _progress_bar(folder: Path, progress: float, shown: bool) -> tqdm:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    seconds = 0.1 if sys.stderr.isatty() else 30  # A log file gets a line now and then.
    total = 1 + 1e-9  # The updates' rounding errors may add up to more than 1.
    return tqdm(
        desc=str(folder),
        total=total,
        initial=progress,
        bar_format=layout,
        disable=not shown,
        mininterval=seconds,
        miniters=0,
        smoothing=0,
    )


@contextmanager
def _tuned_convolutions() -> Iterator[None]:
    """Crops have one shape, so cuDNN's search for the fastest kernels is paid once."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and a scheduler's SIGTERM into a flag, so that the run saves between two steps."""
    stop = threading.Event()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: stop.set()))
        yield stop
