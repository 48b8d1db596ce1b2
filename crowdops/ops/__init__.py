"""The operators as functions: each checks its arguments, and runs its kernels or its reference."""

from .backend import use_reference
from .deform_conv2d import deform_conv2d
from .density_map import adaptive_sigma, density_map
from .eca import eca
from .mfg_head import mfg_head
from .nd_conv2d import nd_conv2d
from .nd_loss import nd_loss
from .norm_act import norm_act
from .ssim import counting_loss, ssim, ssim_loss
from .strip_block import strip_block
from .strip_pool import strip_pool

__all__ = [
    "adaptive_sigma",
    "counting_loss",
    "deform_conv2d",
    "density_map",
    "eca",
    "mfg_head",
    "nd_conv2d",
    "nd_loss",
    "norm_act",
    "ssim",
    "ssim_loss",
    "strip_block",
    "strip_pool",
    "use_reference",
]
