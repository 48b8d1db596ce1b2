"""The cases of `crowdops bench`: every operator once, at a size that the networks use or that a CPU does quickly."""

from dataclasses import replace

import torch

from ..data.errors import InputError, RunError
from ..ops import backend
from . import cases
from .case import Case

LOSSES = ("nd_loss", "ssim", "counting_loss", "density_map")


def why_not_kernels(device: torch.device) -> str | None:
    """Why timings on `device` would be the reference's. Raises if nothing can be timed there."""
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"the benchmarks time a CPU or a CUDA GPU, not {device}")
    x = torch.ones(1, device=device)
    try:
        return None if backend.takes_kernel(x) else backend.why_reference(x)
    except RuntimeError as error:
        raise RunError(str(error)) from error


def as_usual(case: Case, on_gpu: bool, half: str = "bf16") -> Case:
    """On a GPU, a layer in half precision and channels_last; else fp32 and NCHW, with torchvision in fp32 alone."""
    if on_gpu:
        return case if case.operator in LOSSES else replace(case, dtype=half, layout="channels_last")
    for_gpus = "torchvision tf32", "torchvision fp16"
    return replace(case, contenders=tuple(each for each in case.contenders if each.name not in for_gpus))


def quick_cases(device: torch.device) -> list[Case]:
    on_gpu = device.type == "cuda"
    n, side = (4, 50) if on_gpu else (1, 32)
    chosen = [
        cases.deform_conv2d((n, 512, side, side), 128),
        cases.nd_conv2d((n, 128, side, side), 64),
        cases.nd_loss((4, 18, 50, 50)),
        cases.strip_pool((4, 64, 50, 50)),
        cases.strip_block((4, 64, 50, 50)),
        cases.eca((n, 512, 50, 50)),
        cases.norm_act((n, 128, 4 * side, 4 * side)),
        cases.mfg_head((1, 256, 192, 256) if on_gpu else (1, 256, 48, 64)),
        cases.ssim((1, 3, 1080, 1920) if on_gpu else (1, 3, 192, 256)),
        cases.counting_loss((1, 1, 192, 256)),
        cases.density_map(1000, (768, 1024)),
    ]
    half = "fp16" if on_gpu and torch.cuda.get_device_capability(device) < (8, 0) else "bf16"
    return [as_usual(case, on_gpu, half) for case in chosen]
