"""Each operator in plain PyTorch: its specification, and the path that CPU and MPS tensors take.

Arguments are checked, and their defaults given, in `crowdops.ops`.
"""

from .deform_conv2d import deform_conv2d
from .density_map import adaptive_sigma, density_map
from .eca import eca
from .mfg_head import channel_attention, mfg_head, spatial_attention
from .nd_conv2d import nd_conv2d
from .nd_loss import nd_loss
from .norm_act import activate, norm_act
from .ssim import counting_loss, ssim
from .strip_block import strip_block
from .strip_pool import strip_pool

__all__ = [
    "activate",
    "adaptive_sigma",
    "channel_attention",
    "counting_loss",
    "deform_conv2d",
    "density_map",
    "eca",
    "mfg_head",
    "nd_conv2d",
    "nd_loss",
    "norm_act",
    "spatial_attention",
    "ssim",
    "strip_block",
    "strip_pool",
]
