"""The networks. Each takes ImageNet-normalised images (N, 3, H, W) and returns a density whose sum is the count."""

from .base import DensityModel
from .csrnet import CSRNet
from .mganet import MGANet
from .spcanet import SPCANet

__all__ = ["CSRNet", "DensityModel", "MGANet", "SPCANet"]
