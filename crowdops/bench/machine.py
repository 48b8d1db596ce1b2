"""Names the hardware and the versions that a measurement depends on."""

import platform
from importlib import metadata
from pathlib import Path

import torch

from .._version import __version__


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    table = Path("/proc/cpuinfo")
    lines = table.read_text().splitlines() if table.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def versions(*packages: str) -> dict[str, str]:
    """Of Python, torch and ours, and of those `packages` that are installed."""
    found = {"crowdops": __version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    for package in packages:
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found
