"""`crowdops count`."""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import numpy as np
from tqdm import tqdm

from crowdops.cli import options, report
from crowdops.data.errors import InputError
from crowdops.data.frames import VIDEO_SUFFIXES, find_files, read_frames
from crowdops.data.images import read_image
from crowdops.data.region import Region
from crowdops.engine.checkpoint import load
from crowdops.engine.counter import Counted
from crowdops.engine.files import first_free, require_new
from crowdops.engine.tables import FORMATS, write_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, help="photos, videos, and folders of them")
    parser.add_argument("-r", "--recursive", action="store_true", help="look into subfolders too")
    parser.add_argument("-o", "--out", type=Path, metavar="FILE", help="write the counts to a new .csv or .json file")
    parser.add_argument("--format", choices=FORMATS, help="default: by the suffix of --out, or else a table")
    parser.add_argument("--overlays", type=Path, metavar="FOLDER", help="write each photo and video with its heat map")
    parser.add_argument(
        "--region",
        help="count only in a box LEFT,TOP,RIGHT,BOTTOM, a polygon 'X,Y X,Y X,Y ...' or a mask image's white",
    )
    parser.add_argument(
        "--every", type=options.at_least(int, 1), default=1, metavar="N", help="count each Nth frame of a video"
    )
    options.add_counting_options(parser)


def run(args: argparse.Namespace) -> int:
    files = find_files(args.inputs, args.recursive)
    region = parse_region(args.region) if args.region else None
    form = args.format or {".csv": "csv", ".json": "json"}.get(args.out.suffix.lower() if args.out else "", "table")
    if args.out:
        require_new(args.out)
    if args.overlays:
        args.overlays.mkdir(parents=True, exist_ok=True)
    counter = options.counter(load(args.model), args)
    timed = any(path.suffix.lower() in VIDEO_SUFFIXES for path in files)
    failures = 0

    with ExitStack() as stack:
        file = sys.stdout
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(args.out.open("x", encoding="utf-8", newline=""))
        columns = ("file", "frame", "seconds", "count") if timed else ("file", "count")
        write = stack.enter_context(write_rows(file, form, columns))
        # Rows that scroll by on a terminal are progress enough.
        bar = stack.enter_context(tqdm(total=None if timed else len(files), leave=False, disable=file.isatty() or None))

        def written() -> Iterator[Counted]:
            nonlocal failures
            for each in counter(frame for path in files for frame in read_frames(path, region, args.every)):
                bar.update()
                if isinstance(each, InputError):
                    failures += 1
                    bar.clear()
                    report(each)
                else:
                    frame = each.frame
                    write(frame.path, *((frame.index, frame.seconds) if timed else ()), each.result.count)
                    yield each

        for path, frames in groupby(written(), lambda each: each.frame.path):
            if args.overlays:
                _write_overlay(frames, args.overlays / files[path])
    return 1 if failures else 0


def parse_region(text: str) -> Region:
    try:
        numbers = [float(number) for number in re.split(r"[\s,;]+", text.strip())]
    except ValueError:
        white = np.asarray(read_image(text).convert("L")) > 127
        if white.all() or not white.any():
            raise InputError(f"{text}: a mask must be white inside the region and opaque black outside it") from None
        return Region.mask(white)
    if len(numbers) == 4:
        return Region.box(*numbers)
    if len(numbers) % 2:
        raise InputError(f"--region needs pairs of x and y, got {len(numbers)} numbers")
    return Region.polygon(np.reshape(numbers, (-1, 2)))


def _write_overlay(frames: Iterable[Counted], path: Path) -> None:
    from crowdops.engine.overlay import overlay, write_photo, write_video

    pictures = ((overlay(each.image, each.result, each.frame.region), each.frame.seconds or 0.0) for each in frames)
    if path.suffix.lower() in VIDEO_SUFFIXES:
        write_video(pictures, first_free(path.with_suffix(".mp4")))
    else:
        write_photo(next(pictures)[0], first_free(path.with_suffix(".jpg")))
