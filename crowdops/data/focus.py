"""Importance sampling: draw crowded crops more often, and weigh each so that the expected gradient stays the same.

A crop's gradient grows with its heads. Drawn evenly from sparse scenes, most crops teach little and a few decide the
step. Here a photo, and then a window in it, is drawn with odds that rise with its density.
"""

from collections.abc import Sequence

import numpy as np

WINDOWS = 16  # the candidates for one crop


class Focus:
    """The odds within one dataset, whose photos have `densities` heads per pixel.

    The share `focus` of the draws follows the density, and the rest is even, so that empty places are seen too.
    """

    def __init__(self, densities: Sequence[float], focus: float) -> None:
        self.mean = float(np.mean(densities))
        self.focus = focus if self.mean else 0.0
        self.windows = WINDOWS if self.focus else 1
        self._photo_odds = self._odds(np.array(densities))
        self._ends = self._photo_odds.cumsum()[:-1]

    def photo(self, place: float) -> tuple[int, float]:
        """The number and weight of the photo at `place`, which is drawn evenly from 0 to the number of photos."""
        number = int(np.searchsorted(self._ends, place, side="right"))
        return number, 1 / self._photo_odds[number]

    def window(self, densities: np.ndarray, random: np.random.Generator) -> tuple[int, float]:
        """The number and weight of one of the evenly drawn windows that have `densities`."""
        if not self.focus:
            return 0, 1.0
        odds = self._odds(densities)
        number = int(np.searchsorted(odds.cumsum()[:-1], random.uniform(0, odds.sum()), side="right"))
        return number, odds.mean() / odds[number]

    def _odds(self, densities: np.ndarray) -> np.ndarray:
        return 1 - self.focus + self.focus * densities / (self.mean or 1)
