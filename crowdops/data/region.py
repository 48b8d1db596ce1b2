"""Regions of interest: the part of a photo in which people count."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from crowdops.data.errors import InputError


class Region:
    """A polygon in a photo's pixels, or a mask that is stretched over the photo."""

    def __init__(self, outline: np.ndarray | None, mask: Image.Image | None) -> None:
        self._outline, self._mask = outline, mask

    @classmethod
    def polygon(cls, vertices: Sequence[Sequence[float]] | np.ndarray) -> "Region":
        """The inside of three or more (x, y) `vertices`."""
        outline = np.asarray(vertices, dtype=np.float64)
        if outline.ndim != 2 or outline.shape[1] != 2 or len(outline) < 3 or not (np.abs(outline) < 1e6).all():
            raise InputError(f"a region needs three or more (x, y) vertices in pixels, got {outline.tolist()}")
        if outline.max() <= 1:
            raise InputError(f"a region is given in pixels, not in shares of the photo's size; got {outline.tolist()}")
        return cls(outline, None)

    @classmethod
    def box(cls, left: float, top: float, right: float, bottom: float) -> "Region":
        """The inside of a rectangle."""
        if right <= left or bottom <= top:
            raise InputError(f"a region's box is left, top, right, bottom; got {left}, {top}, {right}, {bottom}")
        return cls.polygon([(left, top), (right, top), (right, bottom), (left, bottom)])

    @classmethod
    def mask(cls, inside: np.ndarray) -> "Region":
        """The non-zero pixels of an (H,W) array."""
        if inside.ndim != 2 or not inside.any():
            raise InputError(f"a region's mask must be 2-D and not all zero, got shape {inside.shape}")
        return cls(None, Image.fromarray((inside != 0).astype(np.uint8) * 255))

    def draw(self, size: tuple[int, int]) -> Image.Image:
        """The region on a photo of (height, width) `size`: 255 inside, 0 outside."""
        height, width = size
        if self._mask is not None:
            if abs(self._mask.width * height / (self._mask.height * width) - 1) > 0.02:
                raise InputError(
                    f"the region's mask is {self._mask.width}x{self._mask.height}, "
                    f"which is not the shape of this {width}x{height} image"
                )
            return self._mask.resize((width, height), Image.Resampling.NEAREST)
        assert self._outline is not None
        canvas = Image.new("L", (width, height))
        # Pillow fills the pixels that its outline touches. Pulling the far sides in by one makes a box exact.
        far = self._outline > (self._outline.min(0) + self._outline.max(0)) / 2
        ImageDraw.Draw(canvas).polygon((np.rint(self._outline) - far).ravel().tolist(), fill=255)
        if canvas.getbbox() is None:
            raise InputError(f"the region lies outside this {width}x{height} image")
        return canvas

    def contains(self, points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Which of the (x, y) `points` of a photo of `size` lie inside. Those off the photo take its nearest pixel."""
        x, y = points.clip(0, (size[1] - 1, size[0] - 1)).astype(np.int64).T
        return np.asarray(self.draw(size))[y, x] > 0
