"""Count a stream of frames, with decoding, the model and the copy of its results all overlapping."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from crowdops.data.errors import InputError
from crowdops.data.frames import Frame
from crowdops.data.prefetch import default_workers, prefetch
from crowdops.engine.inference import for_inference
from crowdops.models.base import DensityModel
from crowdops.models.counting import Count, Prepared, prepare, tiled_density


@dataclass(frozen=True)
class Counted:
    frame: Frame
    image: Image.Image
    result: Count


class Counter:
    """Gives `model.count`'s results, faster. It keeps the weights as they are when it is made.

    `dtype` is the precision of the convolutions on a CUDA device.
    """

    def __init__(self, model: DensityModel, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.device = model, next(model.parameters()).device
        self._forward = for_inference(model, dtype)

    def __call__(self, frames: Iterable[Frame]) -> Iterator[Counted | InputError]:
        """Each frame's count, or why it has none, in order. Only a few frames are in memory at a time."""
        waiting = None
        for loaded in prefetch(self._load, frames, default_workers(self.device)):
            # A GPU starts on this frame before the host waits for the last one's result.
            started = loaded if isinstance(loaded, InputError) else self._start(*loaded)
            if waiting is not None:
                yield _finish(waiting)
            waiting = started
        if waiting is not None:
            yield _finish(waiting)

    def _load(self, frame: Frame) -> tuple[Frame, Image.Image, Prepared] | InputError:
        try:
            image = frame.decode()
        except InputError as error:
            return error
        try:
            return frame, image, prepare(image, self.model, frame.region)
        except InputError as error:
            return InputError(f"{frame.path}: {error}")

    def _start(self, frame: Frame, image: Image.Image, photo: Prepared) -> "_Started":
        on_gpu = self.device.type == "cuda"
        density = tiled_density(photo, self.model, self._forward).to("cpu", non_blocking=on_gpu)
        copied = torch.cuda.current_stream(self.device).record_event() if on_gpu else None
        return _Started(frame, image, photo, density, copied)


@dataclass(frozen=True)
class _Started:
    frame: Frame
    image: Image.Image
    photo: Prepared
    density: Tensor
    copied: torch.Event | None


def _finish(started: _Started | InputError) -> Counted | InputError:
    if isinstance(started, InputError):
        return started
    if started.copied is not None:
        started.copied.synchronize()
    if not started.density.isfinite().all():
        return InputError(f"{started.frame.path}: the model's output is not finite; in fp16, try --precision fp32")
    return Counted(started.frame, started.image, started.photo.result(started.density))
