"""`crowdops info`."""

import argparse

import torch

from crowdops import ops
from crowdops.bench import machine
from crowdops.bench.tables import aligned
from crowdops.cli import options
from crowdops.engine.devices import choose_device
from crowdops.ops import backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    rows = list(machine.versions("torchvision").items())
    rows.append(("torch's CUDA", torch.version.cuda or "none"))
    rows.append(("kernels", _kernels()))
    rows.append(("device", f"{device}: {_hardware(device)}"))
    print(aligned(rows, words=(0, 1)), end="\n\n")

    path, reason = _path(device)
    operators = [name for name in ops.__all__ if name != "use_reference"]
    print(aligned([("operator", "path"), *((name, path) for name in operators)], words=(0, 1)))
    print(f"\nWhy: {reason}.")
    return 0


def _kernels() -> str:
    if backend.extension is None:
        return f"none: {backend.missing}"
    built = ", ".join(f"{number // 10}.{number % 10}" for number in backend.extension.architectures())
    return f"built with CUDA {backend.extension.cuda_version()} for compute capability {built}"


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{machine.hardware(device)}, compute capability {major}.{minor}"
    return machine.hardware(device) + ("" if torch.cuda.is_available() else "; torch sees no CUDA GPU")


def _path(device: torch.device) -> tuple[str, str]:
    """What every operator does with an fp32, fp16 or bf16 tensor on `device`, and why."""
    reason = backend.why_reference(torch.ones(1, device=device))
    if reason is not None:
        return "reference", reason
    fault = backend.missing if backend.extension is None else backend.extension.why_unusable()
    if fault:
        return "error", f"{fault}. Rebuild with nvcc on PATH, or set CROWDOPS_REFERENCE=1 for the slower reference"
    return "kernel", "the kernels fit this device. Only fp64, second derivatives and torch.func take the reference"
