"""One annotated photo, as every reader returns it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crowdops.data.errors import InputError
from crowdops.data.region import Region


@dataclass(frozen=True, eq=False)
class Sample:
    """A photo's file and its heads.

    Attributes:
        points: (P,2) in fp32, as x, y in pixels of the upright photo.
        source: the file that holds the points.
        region: the only part of the photo that is annotated and scored, if not all of it.
        scene: the camera, in datasets that are scored per scene.
        sigma: the fixed sigma that is usual for the dataset; None where it is geometry-adaptive.
    """

    image: Path
    points: np.ndarray
    source: Path
    region: Region | None = None
    scene: str | None = None
    sigma: float | None = None

    def heads(self, size: tuple[int, int]) -> np.ndarray:
        """The points that count, in a photo of (height, width) `size`. Refuses points made for another size."""
        height, width = size
        extent = np.array([width, height])
        stray = int(((self.points < -0.1 * extent) | (self.points > 1.1 * extent)).any(axis=1).sum())
        if stray > 0.2 * len(self.points):  # Public datasets have a few strays; they move to the nearest edge.
            raise InputError(
                f"{self.source}: {stray} of {len(self.points)} points lie far outside {self.image.name}, which is "
                f"{width}x{height}; was it resized or rotated after labelling, or are x and y swapped?"
            )
        return self.points if self.region is None else self.points[self.region.contains(self.points, size)]


def as_points(values: object) -> np.ndarray:
    """`values` as a (P,2) array. Raises ValueError, which `errors.reading` ties to the file."""
    points = np.asarray(values, dtype=np.float64)
    if points.size == 0:
        return np.zeros((0, 2), dtype=np.float32)
    points = np.atleast_2d(points)
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"expected one x and one y for each head, got an array of shape {points.shape}")
    if not (np.abs(points) < 1e9).all():
        raise ValueError("a coordinate is not a finite number of pixels")
    return points.astype(np.float32)
