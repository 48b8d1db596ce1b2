"""Training recipes: the default one, the bundled model's, and each paper's own."""

import math
from dataclasses import dataclass, replace
from typing import Any

from crowdops.data.augment import Augmentation
from crowdops.data.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """Everything about a run but its data and its network.

    Attributes:
        loss: a key of `losses.LOSSES`. `nd_weight` times the NDloss is added to it.
        optimiser: adamw, adam, sgd or muon.
        rate: the peak learning rate. A pretrained trunk takes `trunk_rate` times it.
        schedule: cosine (after a warm-up), linear or constant.
        batch: crops for each step and process.
        average: the share of the run over which the weights are averaged; 0 keeps the last step's.
        freeze: how many of a pretrained trunk's first layers stay as they are.
        settle: the last share of the run in which norms use their running statistics. A small batch's own statistics
            tell how crowded it is, and normalising by them blurs the counts.
        softplus: whether the model ends in one.
        rescale: bring a pretrained trunk without norms to the activations of one with them.
        tiled: a new SPCANet or MGANet counts in tiles of the crop's size. Its pooling and attention span their whole
            input, and miscount one of another size than they were trained on.
        init_deviation: draw the convolutions after the trunk from a normal distribution with this deviation.
        level: whole training photos, of this share of the crops' pixels, set the final count's level; 0 leaves it.
        clip: the longest gradient that is applied.
    """

    augmentation: Augmentation
    loss: str
    optimiser: str
    rate: float
    schedule: str
    batch: int
    steps: int
    trunk_rate: float = 1.0
    weight_decay: float = 0.0
    nd_weight: float = 1e-3
    average: float = 0.0
    freeze: int = 0
    settle: float = 0.0
    softplus: bool = False
    rescale: bool = False
    tiled: bool = False
    init_deviation: float | None = None
    clip: float | None = None
    level: float = 0.0

    def rate_factor(self, progress: float) -> float:
        """The learning rate over its peak, when the share `progress` of the run is done."""
        if self.schedule == "cosine":
            return min(1.0, 0.05 + progress / WARM_UP) * (1 + math.cos(math.pi * progress)) / 2
        return 1 - progress if self.schedule == "linear" else 1.0

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Recipe":
        return replace(cls(**fields), augmentation=Augmentation(**fields["augmentation"]))


WARM_UP = 0.03

FAST = Recipe(
    Augmentation(crop=192, zoom=1.43, colour=True, sigma=2.0, focus=0.9),
    loss="poisson",
    optimiser="muon",
    rate=1e-3,
    schedule="cosine",
    batch=8,
    steps=4000,
    trunk_rate=0.3,
    weight_decay=0.05,
    average=1 / 14,
    settle=0.9,
    softplus=True,
    rescale=True,
    tiled=True,
    level=0.1,
)
SMALL = replace(FAST, rate=2e-3, batch=4, steps=10_000, freeze=2)
ADAMW = replace(FAST, optimiser="adamw", rate=3e-4, settle=0.0)
RECIPES = {"fast": FAST, "small": SMALL, "adamw": ADAMW}
RECIPE_NAMES = (*RECIPES, "paper")
SCRATCH_RATE = 1.5e-3

_PLAIN_CROPS = Augmentation(crop=400, zoom=1.0, colour=False, sigma=None)
PAPERS = {
    "spcanet": Recipe(_PLAIN_CROPS, "squared", "adam", 1e-4, "constant", batch=4, steps=30_000),
    "mganet": Recipe(_PLAIN_CROPS, "counting", "sgd", 1e-3, "linear", 1, 120_000, init_deviation=0.01, clip=1.0),
    "csrnet": Recipe(_PLAIN_CROPS, "squared", "sgd", 1e-6, "constant", 1, 120_000, init_deviation=0.01),
}


def get_recipe(name: str, architecture: str, from_scratch: bool = False) -> Recipe:
    if name not in RECIPE_NAMES:
        raise InputError(f"unknown recipe {name!r}; choose from {', '.join(RECIPE_NAMES)}")
    if name == "paper":
        return PAPERS[architecture]
    recipe = RECIPES[name]
    if from_scratch:
        return replace(recipe, rate=max(recipe.rate, SCRATCH_RATE), trunk_rate=1.0, freeze=0)
    return recipe
