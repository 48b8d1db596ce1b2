"""Fast, exact CUDA operators for crowd counting, and the networks that they compose into."""

from typing import TYPE_CHECKING, Any

from . import models, nn
from ._version import __version__
from .nn.convert import convert
from .ops import (
    adaptive_sigma,
    counting_loss,
    deform_conv2d,
    density_map,
    eca,
    nd_loss,
    ssim,
    ssim_loss,
    strip_pool,
    use_reference,
)

if TYPE_CHECKING:
    from .engine.checkpoint import load

__all__ = [
    "__version__",
    "adaptive_sigma",
    "convert",
    "counting_loss",
    "deform_conv2d",
    "density_map",
    "eca",
    "load",
    "models",
    "nd_loss",
    "nn",
    "ssim",
    "ssim_loss",
    "strip_pool",
    "use_reference",
]


def __getattr__(name: str) -> Any:
    if name == "load":  # on demand: the engine imports more than torch
        from .engine.checkpoint import load

        return load
    raise AttributeError(f"module 'crowdops' has no attribute {name!r}")
