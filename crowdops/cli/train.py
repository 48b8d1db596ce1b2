"""`crowdops train`."""

import argparse
import json
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from crowdops.cli import options
from crowdops.cli.options import at_least, given
from crowdops.data.errors import InputError
from crowdops.engine.checkpoint import ARCHITECTURES, load
from crowdops.engine.devices import PRECISIONS
from crowdops.engine.files import numbered_folder
from crowdops.engine.plan import Plan
from crowdops.engine.recipes import RECIPE_NAMES, get_recipe
from crowdops.engine.train import RESULT, resume, train
from crowdops.models.pretrained import DEFAULT_TRUNK


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="*", help="datasets as downloaded, or your own CSV, COCO or LabelMe annotations")
    parser.add_argument("-o", "--out", type=Path, help="a new folder for the run (default: runs/MODEL, numbered)")
    parser.add_argument("--resume", type=Path, metavar="RUN", help="finish an interrupted run, with its own options")
    options.add_device(parser)
    parser.add_argument("--workers", type=at_least(int, 1), help="threads that cut crops")

    network = parser.add_argument_group("network")
    network.add_argument("-m", "--model", choices=ARCHITECTURES, help="default: spcanet")
    network.add_argument("--width", type=at_least(float, 0.01), help="a factor on the number of channels")
    network.add_argument(
        "--arg", type=_argument, action="append", metavar="NAME=VALUE", help="an ablation, such as eca=false"
    )
    network.add_argument(
        "--pretrained", metavar="SOURCE", help=f"VGG16 weights: a file, a hub repository or none ({DEFAULT_TRUNK})"
    )
    network.add_argument("--init", metavar="MODEL", help="fine-tune a checkpoint, or spcanet-small")

    recipe = parser.add_argument_group("recipe", "The other options change single values of the recipe.")
    recipe.add_argument("--recipe", choices=RECIPE_NAMES, help="default: fast")
    budget = recipe.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=at_least(int, 1), help="the length of the schedule")
    budget.add_argument("--minutes", type=at_least(float, 0.001), help="fit the schedule into this training time")
    recipe.add_argument("--batch", type=at_least(int, 1), help="crops for each step and process")
    recipe.add_argument("--crop", type=at_least(int, 32), metavar="PX", help="a crop's side")
    recipe.add_argument(
        "--focus", type=at_least(float, 0), metavar="SHARE", help="draw this share of the crops where the heads are"
    )
    recipe.add_argument("--rate", type=at_least(float, 0), help="the peak learning rate")
    recipe.add_argument("--freeze", type=at_least(int, 0), metavar="N", help="keep the trunk's first N layers fixed")
    recipe.add_argument("--precision", choices=PRECISIONS, help="default: half precision where the hardware has it")
    recipe.add_argument("--seed", type=at_least(int, 0), help="default: 0")

    data = parser.add_argument_group("data")
    data.add_argument(
        "--holdout", type=at_least(float, 0), metavar="SHARE", help="score, and do not train on, this share of photos"
    )
    options.add_dataset_options(data)
    options.add_settings(parser, "These are stored with the model. The first two also apply to the training photos.")


def run(args: argparse.Namespace) -> int:
    if args.resume:
        allowed = ("command", "run", "resume", "device", "workers")
        if extra := [name for name, value in vars(args).items() if name not in allowed and value not in (None, [])]:
            raise InputError(f"--resume continues a run with its own options; leave out: {', '.join(extra)}")
        folder = args.resume
        result = resume(folder, args.device, args.workers)
    else:
        plan = _plan(args)
        default = Path("runs", plan.architecture)
        writes = os.environ.get("RANK", "0") == "0"
        with numbered_folder(default) if writes and not args.out else nullcontext(args.out or default) as folder:
            result = train(plan, folder, args.device, args.workers)
    if result is not None:
        record = result.training
        print(f"{folder / RESULT}: {record['position']['step']} steps in {record['position']['seconds'] / 60:.1f} min")
        for name, scores in zip(record["plan"]["data"], record["holdout"], strict=False):
            print(f"{name}, {scores['images']} held-back photos: MAE {scores['mae']:.2f}, RMSE {scores['rmse']:.2f}")
    return 0


def _plan(args: argparse.Namespace) -> Plan:
    if not args.data:
        raise InputError("name a dataset to train on, or a run to --resume")
    architecture = args.model or "spcanet"
    pretrained = args.pretrained or DEFAULT_TRUNK
    if args.init:
        if extra := given(args, "model", "width", "arg", "pretrained"):
            raise InputError(f"--init brings its own network; leave out --{', --'.join(extra)}")
        architecture, pretrained = type(load(args.init)).__name__.lower(), "none"
    from_scratch = pretrained.lower() == "none" and not args.init
    recipe = get_recipe(args.recipe or "fast", architecture, from_scratch)
    recipe = replace(
        recipe,
        augmentation=replace(recipe.augmentation, **given(args, "crop", "focus")),
        **given(args, "steps", "batch", "rate", "freeze"),
    )
    return Plan(
        args.data,
        recipe,
        architecture,
        dict(args.arg or ()) | given(args, "width"),
        options.settings(args),
        None if pretrained.lower() == "none" else pretrained,
        **given(args, "init", "minutes", "holdout", "fold", "labels", "seed", "precision"),
    )


def _argument(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip().replace("-", "_"), json.loads(value.lower())
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE with a number, true or false, got {text!r}") from None
