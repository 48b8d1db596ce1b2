"""The operators as modules."""

from .deform_conv2d import DeformConv2d
from .eca import ECA
from .losses import CountingLoss, NDLoss, SSIMLoss
from .mfg_head import MFG, ChannelAttention, SpatialAttention
from .nd_collector import collect_nd_loss
from .nd_conv2d import NDConv2d
from .norm_act import ConvNormAct
from .strip_block import StripPooling

__all__ = [
    "ECA",
    "MFG",
    "ChannelAttention",
    "ConvNormAct",
    "CountingLoss",
    "DeformConv2d",
    "NDConv2d",
    "NDLoss",
    "SSIMLoss",
    "SpatialAttention",
    "StripPooling",
    "collect_nd_loss",
]
