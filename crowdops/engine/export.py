"""A model as one ONNX file that needs nothing of this package."""

import json
import logging
import warnings
from copy import deepcopy
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

import crowdops
from crowdops.data.errors import InputError, RunError
from crowdops.engine.files import atomic
from crowdops.engine.inference import fold_norms
from crowdops.models.base import DensityModel

TRACED_SHAPE = (2, 3, 200, 232)
TOLERANCE = 1e-3  # The summed error of the cells, over their summed size.


class _Deployed(nn.Module):
    """RGB in 0..1 to densities."""

    def __init__(self, model: DensityModel) -> None:
        super().__init__()
        self.model = model
        self.mean, self.std = (
            nn.Buffer(torch.tensor(values).view(3, 1, 1)) for values in (model.settings.mean, model.settings.std)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.model((images - self.mean) / self.std)


def export_onnx(model: DensityModel, path: Path) -> None:
    """Write `model` and its tiling for any batch, height and width, once ONNX Runtime has matched it at two sizes.

    The input `images` is (N,3,H,W) RGB in 0..1. The outputs are `density` (N,1,h,w) and `count` (N).
    """
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise InputError(f"export needs {', '.join(missing)}: pip install 'crowdops[onnx]'")
    from crowdops.engine.onnx_tiling import add_tiling

    description = json.dumps({"stride": model.stride} | asdict(model.settings))
    model = deepcopy(model).cpu().float().eval().requires_grad_(False)
    model.settings = replace(model.settings, scale=1.0, max_short_side=None)  # The graph does not resize.
    fold_norms(model)
    deployed = _Deployed(model).eval()
    with crowdops.use_reference(), torch.no_grad():
        program = _trace(deployed)
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
        program.model.metadata_props["crowdops"] = description
        proto = program.model_proto
        add_tiling(proto, model.settings, model.stride)
        with atomic(path) as scratch:
            scratch.write_bytes(proto.SerializeToString())
            _check(model, scratch)


def _trace(deployed: _Deployed) -> torch.onnx.ONNXProgram:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # The exporter warns of optional packages and of its own deprecations.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                deployed,
                (torch.zeros(TRACED_SHAPE),),
                input_names=["window"],
                output_names=["tile_density"],
                dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    return program


def _check(model: DensityModel, path: Path) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    for height, width in ((29, 31), (67, model.settings.tile + 43)):
        image = torch.randint(256, (1, 3, height, width), generator=torch.Generator().manual_seed(0)) / 255
        expected = model.count(image).density
        actual = torch.from_numpy(session.run(["density"], {"images": image.numpy()})[0][0, 0])
        if actual.shape != expected.shape or not (actual - expected).abs().sum() <= TOLERANCE * expected.abs().sum():
            raise RunError(f"the exported model differs from the original at {width}x{height}; nothing was written")
