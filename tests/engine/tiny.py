"""Models and plans that are small enough for tests."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from crowdops.engine.plan import Plan
from crowdops.engine.recipes import FAST
from crowdops.models import SPCANet
from crowdops.models.base import CountSettings, DensityModel

WIDTH = 0.0625


def model(architecture=SPCANet, **arguments):
    """Random weights whose output varies with the input."""
    torch.manual_seed(0)
    network = architecture(width=WIDTH, **arguments)
    for name, parameter in network.named_parameters():
        if "offset" in name or parameter.dim() == 0 or len(parameter) == 1:
            nn.init.normal_(parameter, std=0.1)
    return network.eval()


def plan(data, recipe=FAST, steps=4, **options):
    recipe = replace(recipe, augmentation=replace(recipe.augmentation, crop=32), batch=2, steps=steps, freeze=0)
    return Plan(
        [str(data)], recipe, **{"arguments": {"width": WIDTH}, "pretrained": None, "precision": "fp32"} | options
    )


class Brightness(DensityModel):
    """Counts one person for each 255 of red, and records the largest input that it saw."""

    stride = 8

    def __init__(self, **settings):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.settings = CountSettings(mean=(0, 0, 0), std=(1, 1, 1), **settings)
        self.longest = 0

    def forward(self, images):
        self.longest = max(self.longest, *images.shape[2:])
        return F.avg_pool2d(images[:, :1] * self.gain, self.stride, ceil_mode=True, divisor_override=1)
