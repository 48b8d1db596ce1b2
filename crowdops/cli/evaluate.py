"""`crowdops eval`."""

import argparse
from contextlib import nullcontext
from pathlib import Path

from crowdops.cli import options
from crowdops.data.datasets import FOLDS, hold_back, read_dataset
from crowdops.data.errors import InputError
from crowdops.engine.checkpoint import Checkpoint
from crowdops.engine.evaluate import evaluate, write_report
from crowdops.engine.files import numbered_folder, require_new
from crowdops.engine.metrics import Metrics, Score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a dataset as downloaded, or your own CSV, COCO or LabelMe annotations")
    parser.add_argument(
        "--split",
        choices=("train", "val", "test", "holdout"),
        help="default: the one that papers score; holdout is the training photos that the model's run held back",
    )
    options.add_dataset_options(parser)
    parser.add_argument("-o", "--out", type=Path, help="a new folder for the report (default: runs/eval, numbered)")
    options.add_counting_options(parser)
    parser.epilog = "For UCF_CC_50, a model such as 'runs/fold{fold}' scores all five folds, each with its own model."


def run(args: argparse.Namespace) -> int:
    if args.out:
        require_new(args.out)
    folds = range(1, FOLDS + 1) if "{fold}" in args.model and args.fold is None else [args.fold]
    scores = [score for fold in folds for score in _score(args, fold)]
    print(_summary(Metrics.of(scores)))
    with nullcontext(args.out) if args.out else numbered_folder(Path("runs", "eval")) as folder:
        write_report(scores, folder)
    print(f"report   {folder}")
    return 0


def _score(args: argparse.Namespace, fold: int | None) -> list[Score]:
    name = args.model.replace("{fold}", str(fold))
    checkpoint = Checkpoint.read(name)
    plan = checkpoint.training.get("plan", {})
    if fold is not None and plan.get("fold") not in (None, fold):
        raise InputError(f"{name}: was trained on the photos of fold {fold}; its own test fold is {plan['fold']}")
    held_back = args.split == "holdout"
    if held_back and not plan.get("holdout"):
        raise InputError(f"{name}: was trained without --holdout")
    split = "train" if held_back else args.split
    samples = read_dataset(args.data, split, plan.get("fold") if fold is None else fold, args.labels or ())
    if held_back:
        _, samples = hold_back(samples, plan["holdout"])
    return evaluate(options.counter(checkpoint.model, args), samples)


def _summary(metrics: Metrics) -> str:
    rows = {"photos": str(metrics.images), "MAE": f"{metrics.mae:.2f}", "RMSE": f"{metrics.rmse:.2f}"}
    rows["NAE"] = "none" if metrics.nae is None else f"{metrics.nae:.3f}"
    rows |= {f"GAME({level})": f"{error:.2f}" for level, error in enumerate(metrics.game) if level}
    if metrics.scenes:
        each = ", ".join(f"{scene}: {error:.2f}" for scene, error in metrics.scenes.items())
        rows["scenes"] = f"{metrics.scene_mae:.2f}, the mean of the MAEs {each}"
    return "\n".join(f"{name:<9}{value}" for name, value in rows.items())
