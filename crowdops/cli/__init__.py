"""The `crowdops` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> exit status`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import torch

import crowdops
from crowdops.data.errors import InputError, RunError

# A module is imported only when its command runs.
COMMANDS = {
    "count": ("crowdops.cli.count", "count the people in photos and videos"),
    "train": ("crowdops.cli.train", "train a model on annotated photos"),
    "eval": ("crowdops.cli.evaluate", "score a model on annotated photos"),
    "export": ("crowdops.cli.export", "write a model as ONNX"),
    "bench": ("crowdops.cli.bench", "check each operator, and time it beside plain PyTorch and torchvision"),
    "info": ("crowdops.cli.info", "show versions, the kernels built, and which path the operators take here"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="crowdops", description="Crowd counting with fast CUDA operators.")
    parser.add_argument("--version", action="version", version=f"crowdops {crowdops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:
            module = import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args) or 0)
    except (InputError, RunError) as error:
        report(error)
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        report(f"{error.filename}: {error.strerror}" if error.filename else error)
    except RuntimeError as error:  # The stable ABI lets our operators raise no OutOfMemoryError, only its words.
        if not (isinstance(error, torch.OutOfMemoryError) or "CUDA out of memory" in str(error)):
            raise
        report("the GPU is out of memory; try a smaller --batch or --crop in training, or --tile in counting")
    except KeyboardInterrupt:
        return 130
    return 1


def report(problem: object) -> None:
    """Tell the user of a failure, in one line."""
    print("crowdops: error:", *str(problem).splitlines(), file=sys.stderr)
