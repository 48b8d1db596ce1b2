"""Heat maps laid over photos and videos."""

from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from scipy.ndimage import gaussian_filter

from crowdops.data.images import resize
from crowdops.data.region import Region
from crowdops.engine.files import atomic
from crowdops.models.counting import Count

LONGEST_SIDE = 4096
FULL_HEAT = 0.5  # people in a cell. It is fixed, so that colours compare between photos and do not flicker in a video.
MILLISECOND = Fraction(1, 1000)


def overlay(image: Image.Image, result: Count, region: Region | None = None) -> Image.Image:
    """`image` under its heat map, with the count in a corner and the outline of `region`."""
    shrink = min(1.0, LONGEST_SIDE / max(image.size))
    size = max(1, round(image.height * shrink)), max(1, round(image.width * shrink))
    picture = resize(image, size).copy()
    heat = np.sqrt((gaussian_filter(result.density.numpy(), 0.7) / FULL_HEAT).clip(0, 1))
    covered = (
        0,
        0,
        min(heat.shape[1], image.width / result.cell[1]),
        min(heat.shape[0], image.height / result.cell[0]),
    )
    layer = Image.fromarray((heat * 255).astype(np.uint8)).resize(picture.size, Image.Resampling.BILINEAR, covered)
    layer.putpalette(_palette(), "RGBA")
    layer = layer.convert("RGBA")
    picture.paste(layer, mask=layer)
    if region is not None:
        inside = region.draw(result.size).resize(picture.size, Image.Resampling.NEAREST)
        picture.paste("white", mask=inside.filter(ImageFilter.FIND_EDGES))
    height = max(12, min(picture.size) // 16)
    font = ImageFont.load_default(height)
    ImageDraw.Draw(picture).text(
        (height // 3, height // 4), f"{result.count:,.0f}", "white", font, stroke_width=1 + height // 16, stroke_fill=0
    )
    return picture


def write_photo(picture: Image.Image, path: Path) -> None:
    with atomic(path) as scratch:
        picture.save(scratch, "JPEG", quality=90)


def write_video(pictures: Iterable[tuple[Image.Image, float]], path: Path) -> None:
    """Encode pictures, each with its time in seconds, as H.264 in MP4. No pictures give no file."""
    import av

    pictures = iter(pictures)
    if (first := next(pictures, None)) is None:
        return
    with atomic(path) as scratch, av.open(str(scratch.absolute()), "w", "mp4") as container:
        stream = container.add_stream("h264", options={"preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in first[0].size)  # H.264 needs even sides.
        codec.pix_fmt, codec.time_base = "yuv420p", MILLISECOND
        shown = -1
        for picture, seconds in chain([first], pictures):
            frame = av.VideoFrame.from_image(picture)
            shown = max(shown + 1, round(seconds / MILLISECOND))
            frame.pts, frame.time_base = shown, MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@cache
def _palette() -> bytes:
    """Blue to red, and clear where there is nobody."""
    from matplotlib import colormaps

    heat = np.linspace(0, 1, 256)
    colours = colormaps["turbo"](heat)
    colours[:, 3] = (4 * heat - 0.15).clip(0, 0.6)
    return bytes((255 * colours).astype(np.uint8))
