"""The last step of a run: remove the model's steady over- or undercount of whole training photos.

A short run ends some per cent off, since it learns from resampled, recoloured crops and from a loss that favours the
median. That share is missing from every count, and costs more MAE than many further steps win back.
"""

import math
from collections.abc import Sequence

import torch

from crowdops.data.sample import Sample
from crowdops.engine.counter import Counter
from crowdops.engine.evaluate import count_samples
from crowdops.models.base import DensityModel

FEWEST_PHOTOS, MOST_PHOTOS = 20, 200  # fewer would add more noise than they remove, and more add nothing
LARGEST_FACTOR = 1.5  # a model that is further off has another fault, which no shift mends


@torch.no_grad()
def level(model: DensityModel, samples: Sequence[Sample]) -> float:
    """Shift the bias before the softplus so that the counts of `samples` add up to their heads. Returns the shift."""
    if len(samples) < FEWEST_PHOTOS or not model.arguments["softplus"]:
        return 0.0
    heads, counted, slope = 0, 0.0, 0.0
    for sample, result in count_samples(Counter(model), samples):
        heads += len(sample.heads(result.size))
        counted += result.count
        slope -= (-result.density).expm1().sum(dtype=torch.float64).item()  # a softplus d has the slope 1 - exp(-d)
    if not heads or not slope:
        return 0.0
    factor = min(max(heads / counted, 1 / LARGEST_FACTOR), LARGEST_FACTOR)
    shift = math.log(factor) * counted / slope  # One Newton step on the total's logarithm, which is nearly linear.
    model.last_layer().get_parameter("bias").add_(shift)
    return shift
