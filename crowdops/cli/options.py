"""Options that several commands share."""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from crowdops.engine.checkpoint import DEFAULT_MODEL
from crowdops.engine.counter import Counter
from crowdops.engine.devices import PRECISIONS, choose_device
from crowdops.models.base import DensityModel

Number = TypeVar("Number", int, float)


def at_least(kind: Callable[[str], Number], lowest: float) -> Callable[[str], Number]:
    """An argparse type for finite numbers from `lowest` up."""

    def number(text: str) -> Number:
        value = kind(text)
        if not lowest <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be {lowest:g} or more, got {text}")
        return value

    return number


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the options `names` that the user gave."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (default: a CUDA GPU if there is one)")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--model", default=DEFAULT_MODEL, help="a checkpoint, a run's folder or a bundled model (%(default)s)"
    )


def add_settings(parser: argparse.ArgumentParser, description: str) -> None:
    group = parser.add_argument_group("counting settings", description)
    group.add_argument("--scale", type=at_least(float, 0.01), help="resize photos by this factor")
    group.add_argument(
        "--max-short-side", type=at_least(int, 0), metavar="PX", help="then shrink them to this shorter side; 0: never"
    )
    group.add_argument("--tile", type=int, metavar="PX", help="the longest side that the model sees at once")
    group.add_argument("--margin", type=int, metavar="PX", help="the context around a tile's own cells")


def settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `CountSettings` that the user gave."""
    fields = given(args, "scale", "max_short_side", "tile", "margin")
    return fields | {"max_short_side": None} if args.max_short_side == 0 else fields


def add_dataset_options(group: argparse._ActionsContainer) -> None:
    group.add_argument("--fold", type=int, help="the fifth of UCF_CC_50 that is the test split, 1 to 5")
    group.add_argument(
        "--label", dest="labels", action="append", help="a label that marks people, where annotations have several"
    )


def add_counting_options(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_device(parser)
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="fp32", help="on a GPU, half precision is faster (%(default)s)"
    )
    add_settings(parser, "These default to what is stored with the model.")


def counter(model: DensityModel, args: argparse.Namespace) -> Counter:
    """`model`, set up as the options of `add_counting_options` say."""
    model.settings = replace(model.settings, **settings(args))
    return Counter(model.to(choose_device(args.device)), PRECISIONS[args.precision])
