"""SPCANet: congested crowd counting by strip pooling combined with attention."""

from torch import Tensor, nn

from ..nn import ECA, StripPooling
from ..nn.mfg_head import to_density
from ..ops import _checks as check
from . import _parts as parts
from .base import DensityModel

BACKEND = (512, 512, 512, 512, 128, 64)


class SPCANet(DensityModel):
    """VGG16-BN to conv4_3, ECA, six dilated layers, strip pooling and a 1×1 convolution.

    Args:
        width: a factor on every layer's channels.
        deformable: how many of the last dilated layers are `NDConv2d`.
        softplus: keeps the density positive; the paper has none.
    """

    stride = 8

    def __init__(
        self,
        width: float = 1.0,
        deformable: int = 2,
        strip_pooling: bool = True,
        eca: bool = True,
        softplus: bool = True,
    ) -> None:
        super().__init__(width=width, deformable=deformable, strip_pooling=strip_pooling, eca=eca, softplus=softplus)
        plain = len(BACKEND) - check.integer("deformable", deformable, 0, len(BACKEND))
        widths = [parts.scaled(channels, width) for channels in (512, *BACKEND)]
        self.trunk = parts.trunk(10, width, norm=True)
        self.eca = ECA(widths[0], 3) if eca else nn.Identity()
        self.backend = nn.Sequential(
            *(parts.layer(*widths[i : i + 2], norm=True, dilation=2, deformable=i >= plain) for i in range(6))
        )
        self.strip_pooling = StripPooling(widths[-1]) if strip_pooling else nn.Identity()
        self.head = parts.head(widths[-1], softplus)
        self.softplus = softplus

    def forward(self, images: Tensor) -> Tensor:
        features = self.strip_pooling(self.backend(self.eca(self.trunk(parts.begin(images)))))
        return parts.end(to_density(self.head, features), self.softplus)
