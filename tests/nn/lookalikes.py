"""Strip pooling and ECA as other code bases lay them out, with the knobs that turn them into near misses."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import DeformConv2d


class PooledECA(nn.Module):
    """Pool, convolution and gate are modules, as in ECANet."""

    def __init__(self, k_size=3, gate=nn.Sigmoid, pool=nn.AdaptiveAvgPool2d, **conv):
        super().__init__()
        self.k_size = k_size
        self.squeeze, self.conv, self.gate = pool(1), nn.Conv1d(1, 1, k_size, padding=k_size // 2, **conv), gate()

    def weights(self, x):
        return self.gate(self.conv(self.squeeze(x)[..., 0].transpose(1, 2))).transpose(1, 2)[..., None]

    def forward(self, x):
        return x * self.weights(x)


class MeanECA(nn.Module):
    """A mean and a view, and a branch on a part that is absent, as in timm."""

    def __init__(self, channels):
        super().__init__()
        self.channels, self.conv, self.second = channels, nn.Conv1d(1, 1, 5, padding=2, bias=False), None

    def forward(self, x):
        logit = self.conv(x.mean((2, 3)).view(-1, 1, self.channels))
        if self.second is not None:
            logit = self.second(logit)
        return x * logit.sigmoid().view(-1, self.channels, 1, 1)


class MixedPooling(nn.Module):
    """Pools are modules and ReLUs sit inside the Sequentials, as in SPNet."""

    def __init__(self, channels=8, bins=(20, 12), norm=nn.BatchNorm2d, act=nn.ReLU, order=1, **upsampling):
        super().__init__()
        self.pool1, self.pool2, self.pool3, self.pool4 = map(nn.AdaptiveAvgPool2d, (*bins, (1, None), (None, 1)))
        self.upsampling = {"mode": "bilinear", "align_corners": True} | upsampling
        m = channels // 4
        plan = {"1_1": (channels, m, 1), "1_2": (channels, m, 1), "2_3": (m, m, (1, 3)), "2_4": (m, m, (3, 1))}
        plan |= {f"2_{i}": (m, m, 3) for i in (0, 1, 2, 5, 6)} | {"3": (2 * m, channels, 1)}
        for name, sizes in sorted(plan.items())[::order]:
            conv = nn.Conv2d(*sizes, bias=False)
            conv.padding = tuple(side // 2 for side in conv.kernel_size)
            ending = [act(inplace=True)] if name in ("1_1", "1_2", "2_5", "2_6") else []
            self.add_module(f"conv{name}", nn.Sequential(conv, norm(sizes[1]), *ending))

    def forward(self, x):
        _, _, height, width = x.size()

        def branch(layer, pool, maps):
            return F.interpolate(layer(pool(maps)), (height, width), **self.upsampling)

        near, far = self.conv1_1(x), self.conv1_2(x)
        near = self.conv2_0(near) + branch(self.conv2_1, self.pool1, near) + branch(self.conv2_2, self.pool2, near)
        far = branch(self.conv2_4, self.pool4, far) + branch(self.conv2_3, self.pool3, far)
        return F.relu_(x + self.conv3(torch.cat([self.conv2_5(F.relu_(near)), self.conv2_6(F.relu_(far))], dim=1)))


class ForeignNet(nn.Module):
    def __init__(self, order=1):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.offsets = nn.Conv2d(8, 27, 3, stride=2, padding=1)
        self.deform = DeformConv2d(8, 8, 3, stride=2, padding=2, dilation=2, groups=2)
        self.tail = nn.Sequential(PooledECA(), MixedPooling(bins=(6, 3), order=order), MeanECA(8), nn.Conv2d(8, 1, 1))

    def forward(self, images):
        x = self.stem(images)
        offset, mask = self.offsets(x).split(18, 1)
        return self.tail(self.deform(x, offset, mask=mask.sigmoid()))
