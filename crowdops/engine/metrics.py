"""The scores that crowd-counting papers report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crowdops.models.counting import Count

GAME_LEVELS = 4


@dataclass(frozen=True)
class Score:
    """One photo. `game[L]` sums the absolute count errors of its 2^L × 2^L blocks."""

    image: Path
    scene: str | None
    true: int
    predicted: float
    game: tuple[float, ...]

    @classmethod
    def of(cls, image: Path, scene: str | None, heads: np.ndarray, result: Count) -> "Score":
        game = tuple(grid_error(result, heads, level) for level in range(GAME_LEVELS))
        return cls(image, scene, len(heads), result.count, game)


@dataclass(frozen=True)
class Metrics:
    """Means over photos. NAE leaves out the empty ones, and is None if all are. `scenes` holds each camera's MAE."""

    images: int
    mae: float
    rmse: float
    nae: float | None
    game: list[float]
    scenes: dict[str, float]
    scene_mae: float | None

    @classmethod
    def of(cls, scores: Sequence[Score]) -> "Metrics":
        true = np.array([score.true for score in scores])
        error = np.abs(np.array([score.predicted for score in scores]) - true)
        cameras = np.array([score.scene or "" for score in scores])
        scenes = {str(scene): float(error[cameras == scene].mean()) for scene in np.unique(cameras) if scene}
        return cls(
            images=len(scores),
            mae=float(error.mean()),
            rmse=float(np.sqrt(np.square(error).mean())),
            nae=float((error[true > 0] / true[true > 0]).mean()) if true.any() else None,
            game=np.mean([score.game for score in scores], axis=0).tolist(),
            scenes=scenes,
            scene_mae=float(np.mean(list(scenes.values()))) if scenes else None,
        )


def grid_error(result: Count, heads: np.ndarray, level: int) -> float:
    """GAME at one level. A cell that a block's edge cuts is shared by area; heads are counted as points."""
    blocks = 2**level
    density = result.density.double().numpy()
    down, across = (_shares(*axis, blocks) for axis in zip(result.size, result.cell, density.shape, strict=True))
    height, width = result.size
    y, x = heads[:, 1].clip(0, height), heads[:, 0].clip(0, width)
    true, _, _ = np.histogram2d(y, x, bins=blocks, range=((0, height), (0, width)))
    return float(np.abs(down @ density @ across.T - true).sum())


def _shares(length: int, cell: float, cells: int, blocks: int) -> np.ndarray:
    """(blocks, cells): how much of each cell of one axis lies in each block."""
    edges = np.minimum(np.arange(cells + 1) * cell, length)
    borders = np.linspace(0, length, blocks + 1)[:, None]
    return np.diff(((borders - edges[:-1]) / np.diff(edges)).clip(0, 1), axis=0)
