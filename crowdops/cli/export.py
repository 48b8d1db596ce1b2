"""`crowdops export`."""

import argparse
from pathlib import Path

from crowdops.cli import options
from crowdops.engine.checkpoint import load
from crowdops.engine.export import export_onnx
from crowdops.engine.files import require_new


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, help="a new .onnx file")
    options.add_model(parser)


def run(args: argparse.Namespace) -> int:
    require_new(args.out)
    export_onnx(load(args.model), args.out)
    print(args.out)
    return 0
