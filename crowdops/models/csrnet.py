"""CSRNet (Li, Zhang and Chen, CVPR 2018), the usual baseline."""

from torch import Tensor, nn

from ..nn.mfg_head import to_density
from . import _parts as parts
from .base import DensityModel

BACKEND = (512, 512, 512, 256, 128, 64)


class CSRNet(DensityModel):
    """VGG16 to conv4_3, six dilated layers and a 1×1 convolution.

    Args:
        width: a factor on every layer's channels.
        softplus: keeps the density positive; the paper has none.
    """

    stride = 8

    def __init__(self, width: float = 1.0, softplus: bool = True) -> None:
        super().__init__(width=width, softplus=softplus)
        widths = [parts.scaled(channels, width) for channels in (512, *BACKEND)]
        self.trunk = parts.trunk(10, width, norm=False)
        self.backend = nn.Sequential(*(parts.layer(*widths[i : i + 2], norm=False, dilation=2) for i in range(6)))
        self.head = parts.head(widths[-1], softplus)
        self.softplus = softplus

    def forward(self, images: Tensor) -> Tensor:
        return parts.end(to_density(self.head, self.backend(self.trunk(parts.begin(images)))), self.softplus)
