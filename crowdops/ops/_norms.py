"""What the fused operators need to know of the `BatchNorm2d` modules that they stand in for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import backend

CUMULATIVE = -1.0  # the kernel's momentum for `momentum=None`


def uses_batch(norm: Any) -> bool:
    """Whether the norm takes its statistics from the batch."""
    return norm.training or norm.running_mean is None


def check_count(values: int, shape: Sequence[int]) -> None:
    if values == 1:
        raise ValueError(f"BatchNorm needs more than one value per channel in training, got input {tuple(shape)}")


def update_running_statistics(norms: Sequence[Any], statistics: Tensor) -> None:
    """One launch for norms that agree in their settings. `statistics` is (3, all their channels)."""
    first = norms[0]
    if first.training and first.track_running_stats and first.running_mean is not None:
        means, variances, counters = (
            [norm._buffers[name] for norm in norms] for name in ("running_mean", "running_var", "num_batches_tracked")
        )
        momentum = CUMULATIVE if first.momentum is None else first.momentum
        torch.ops.crowdops.update_running_statistics.default(means, variances, counters, statistics, momentum)


if backend.extension is not None:
    torch.library.register_fake("crowdops::update_running_statistics", lambda *_: None)
