"""The pictures that files, folders and videos hold, one at a time and not yet decoded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from crowdops.data.errors import InputError, reading
from crowdops.data.images import IMAGE_SUFFIXES, list_files, read_image
from crowdops.data.region import Region

VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"}
)


@dataclass(frozen=True)
class Frame:
    """A photo, or the frame number `index` of a video, shown `seconds` after its start."""

    path: Path
    decode: Callable[[], Image.Image]
    region: Region | None = None
    index: int | None = None
    seconds: float | None = None

    @classmethod
    def photo(cls, path: Path, region: Region | None = None) -> "Frame":
        return cls(path, partial(read_image, path), region)

    @classmethod
    def failed(cls, path: Path, error: InputError) -> "Frame":
        """Stands for what could not be read, so that its error is reported in its turn."""

        def decode() -> Image.Image:
            raise error

        return cls(path, decode)


def find_files(paths: Sequence[Path], recursive: bool = False) -> dict[Path, Path]:
    """The files among `paths` and the photos and videos in its folders, each with its path below what was named."""
    files: dict[Path, Path] = {}
    for path in paths:
        if path.is_dir():
            inside = list_files(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES, recursive)
            if not inside:
                raise InputError(f"{path}: holds no photos or videos{'' if recursive else '; for subfolders, add -r'}")
            files |= {file: file.relative_to(path) for file in inside}
        elif path.exists():
            files[path] = Path(path.name)
        else:
            raise InputError(f"{path}: no such file or folder")
    return files


def read_frames(path: Path, region: Region | None = None, every: int = 1) -> Iterator[Frame]:
    """The one frame of a photo, or each `every`-th of a video."""
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        yield Frame.photo(path, region)
        return
    try:
        for index, (frame, seconds) in enumerate(_decode_video(path)):
            if index % every == 0:
                yield Frame(path, partial(_upright, frame), region, index, seconds)
    except InputError as error:
        yield Frame.failed(path, error)


def _decode_video(path: Path) -> Iterator[tuple[Any, float]]:
    try:
        import av
    except ImportError as error:
        raise InputError(f"{path}: video needs PyAV: pip install 'crowdops[video]'") from error
    # An absolute path, or FFmpeg would take a name such as "tcp:..." for an address.
    with reading(path, "video"), av.open(str(path.absolute())) as container:
        if not container.streams.video:
            raise ValueError("it has no picture track")
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        period = 1 / float(stream.guessed_rate or 25)
        start, end = None, 0.0
        for frame in container.decode(stream):
            time = end if frame.time is None else frame.time
            start = time if start is None else start
            end = time + (float(frame.duration * frame.time_base) if frame.duration and frame.time_base else period)
            yield frame, time - start
        if start is None:
            raise ValueError("it has no frames")
        # FFmpeg takes a file that is cut short for one that has ended.
        promised = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else 0.0
        if not promised and len(container.streams) == 1:
            promised = (container.duration or 0) / av.time_base
        if end < promised - max(0.5, 2 * period):
            raise ValueError(f"it breaks off after {end:.1f} of {promised:.1f} seconds")


def _upright(frame: Any) -> Image.Image:
    image = frame.to_image()
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
