"""Choosing a device, and a precision that is fast on it."""

import torch

from crowdops.data.errors import InputError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | None = None, local_rank: int = 0) -> torch.device:
    """The named device, or else this process's GPU if there is one, or else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"unknown device {name!r}; try cpu, cuda, cuda:1 or mps") from error
    if device.type == "cuda":
        device = torch.device("cuda", local_rank if device.index is None else device.index)
        if device.index >= torch.cuda.device_count():
            raise InputError(f"there is no device {device}: PyTorch sees {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(device)
    elif device.type != "cpu" and not (device.type == "mps" and torch.backends.mps.is_available()):
        raise InputError(f"the device {name} is not available")
    return device


def training_precision(name: str | None, device: torch.device) -> torch.dtype:
    """The named precision, or else half precision where the hardware has it. Emulated bf16 is slower than fp32."""
    if name is not None:
        return PRECISIONS[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32
