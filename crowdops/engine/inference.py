"""A model made ready for inference: folded norms and, on CUDA, half precision and graph replay."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..nn import ConvNormAct, NDConv2d
from ..nn._fusing import is_plain, is_plain_norm
from .winograd import use_winograd

GRAPHS = 8  # input shapes whose graphs are kept
PATIENCE = 50  # a capture costs as much as many calls, and one large photo has many tiles of one shape
REMEMBERED = 256  # shapes whose calls are counted


def for_inference(
    model: nn.Module, dtype: torch.dtype | None = None, patience: int = PATIENCE
) -> Callable[[Tensor], Tensor]:
    """A function from images to densities that runs a private copy of `model`, as it is now, in eval mode.

    `dtype` is the precision of the convolutions on CUDA: by default bf16, or fp16 before Ampere. An input shape
    gets `patience` plain calls there before it gets a graph.
    """
    device = next(model.parameters()).device
    model = copy.deepcopy(model).eval().requires_grad_(False)
    fold_norms(model)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type != "cuda":
        use_winograd(model, fixed=True)
        return torch.no_grad()(model)
    if dtype is None:
        dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    half = dtype in (torch.bfloat16, torch.float16)
    for layer in model.modules():
        if half and isinstance(layer, ConvNormAct) and is_plain(layer.conv, nn.Conv2d):  # or autocast casts each time
            layer.conv.weight.data = layer.conv.weight.data.to(dtype)

    def run(images: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast("cuda", dtype if half else None, enabled=half, cache_enabled=False):
            return model(images)

    return Replay(run, patience)


@torch.no_grad()
def fold_norms(model: nn.Module) -> None:
    """Moves the running statistics of each `ConvNormAct` into its convolution, in place."""
    for layer in list(model.modules()):
        if not (isinstance(layer, ConvNormAct) and is_plain_norm(layer.norm) and layer.norm.running_mean is not None):
            continue
        conv, norm = layer.conv, layer.norm
        if is_plain(conv, nn.Conv2d) or is_plain(conv, NDConv2d):
            conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            layer.norm = None


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    images: Tensor
    density: Tensor


class Replay:
    """Calls `run`, through a CUDA graph for the shapes that keep coming.

    The graphs share one memory pool, which needs them captured on one stream. They are dropped only all at once: a
    pool shrinks no other way, and dropping one graph frees its stream's cuBLAS workspace, which the others use.
    """

    def __init__(self, run: Callable[[Tensor], Tensor], patience: int) -> None:
        self._run, self._patience = run, patience
        self._graphs: dict[object, _Graph] = {}
        self._sightings: dict[object, int] = {}
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None
        self._done: torch.cuda.Event | None = None

    def __call__(self, images: Tensor) -> Tensor:
        key = images.shape, images.dtype
        with self._lock, torch.inference_mode(False), torch.no_grad(), torch.cuda.device(images.device):
            if key not in self._graphs:
                if len(self._sightings) >= REMEMBERED:
                    self._sightings.clear()
                self._sightings[key] = self._sightings.get(key, 0) + 1
                if self._sightings[key] <= self._patience:
                    return self._run(images)
                del self._sightings[key]
                if len(self._graphs) >= GRAPHS:
                    torch.cuda.synchronize()
                    self._graphs.clear()
                self._graphs[key] = self._capture(images)
            return self._replay(self._graphs[key], images)

    def _capture(self, images: Tensor) -> _Graph:
        images = images.clone(memory_format=torch.channels_last)
        pool = next(iter(self._graphs.values())).graph.pool() if self._graphs else None
        graph, self._stream = torch.cuda.CUDAGraph(), self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # cuBLAS and cuDNN set themselves up for each stream
            self._run(images)
        with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
            density = self._run(images)
        return _Graph(graph, images, density)

    def _replay(self, graph: _Graph, images: Tensor) -> Tensor:
        if self._done is not None:  # the last replay may have been on another stream
            self._done.wait()
        graph.images.copy_(images)
        graph.graph.replay()
        density = graph.density.clone()
        self._done = torch.cuda.current_stream().record_event()
        return density
