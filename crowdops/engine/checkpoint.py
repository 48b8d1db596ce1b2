"""Checkpoints: one safetensors file with the weights, and all that rebuilds the model and repeats its counts."""

import json
import os
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save as serialise
from torch import Tensor

from crowdops.data.errors import InputError, reading
from crowdops.engine.files import atomic
from crowdops.models import CSRNet, MGANet, SPCANet
from crowdops.models.base import CountSettings, DensityModel

FORMAT_VERSION = 1
ARCHITECTURES: dict[str, type[DensityModel]] = {"spcanet": SPCANet, "mganet": MGANet, "csrnet": CSRNet}
BUNDLED = Path(__file__).parent.parent / "weights"
DEFAULT_MODEL = "spcanet-small"
_METADATA_KEY = "crowdops"
_RESUME_PREFIX = "resume/"


@dataclass(frozen=True)
class Checkpoint:
    """A `model`, a record of its `training` that JSON can hold, and the tensors that an unfinished run resumes from."""

    model: DensityModel
    training: dict[str, Any] = field(default_factory=dict)
    resume: dict[str, Tensor] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        """Write atomically: whatever happens, `path` is the earlier file or the new one, whole."""
        names = {architecture: name for name, architecture in ARCHITECTURES.items()}
        if type(self.model) not in names:
            raise TypeError(f"a checkpoint holds one of {', '.join(ARCHITECTURES)}, got {type(self.model).__name__}")
        tensors = self.model.state_dict() | {_RESUME_PREFIX + name: value for name, value in self.resume.items()}
        tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        description = {
            "format_version": FORMAT_VERSION,
            "architecture": names[type(self.model)],
            "arguments": self.model.arguments,
            "settings": asdict(self.model.settings),
            "training": self.training,
            "crc32": _checksum(tensors),
        }
        with atomic(path) as scratch:
            scratch.write_bytes(serialise(tensors, {_METADATA_KEY: json.dumps(description)}))

    @classmethod
    def read(cls, name_or_path: str | os.PathLike[str]) -> "Checkpoint":
        """Open a bundled model by name, a checkpoint file, or a training run's folder. The model is on the CPU."""
        path = locate(name_or_path)
        with reading(path, "crowdops checkpoint"), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _METADATA_KEY not in metadata:
                raise ValueError("it holds tensors but describes no model")
            description = json.loads(metadata[_METADATA_KEY])
            if description["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path}: has format version {description['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade crowdops"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            if _checksum(tensors) != description["crc32"]:
                raise ValueError("its tensors do not match their checksum")
            resume = {
                name.removeprefix(_RESUME_PREFIX): tensors.pop(name).clone()
                for name in list(tensors)
                if name.startswith(_RESUME_PREFIX)
            }
            return cls(_build(description, tensors), description["training"], resume)


def locate(name_or_path: str | os.PathLike[str]) -> Path:
    """The file that a name or path stands for. A bundled name wins over a folder of that name: write `./name`."""
    bundled = {path.stem: path for path in BUNDLED.glob("*.safetensors")}
    if isinstance(name_or_path, str) and name_or_path in bundled:
        return bundled[name_or_path]
    path = Path(name_or_path)
    for candidate in (path, path / "model.safetensors", path / "last.safetensors"):
        if candidate.is_file():
            return candidate
    if path.is_dir():
        raise InputError(f"{path}: holds neither model.safetensors nor last.safetensors")
    raise InputError(f"{path}: no such checkpoint; the bundled models are: {', '.join(bundled)}")


def load(name_or_path: str | os.PathLike[str] = DEFAULT_MODEL, device: torch.device | str = "cpu") -> DensityModel:
    """A trained model in eval mode, ready to count: a bundled one by name, a checkpoint file, or a run's folder."""
    return Checkpoint.read(name_or_path).model.to(device).eval()


def save(model: DensityModel, path: str | os.PathLike[str]) -> None:
    """Write `model` so that `load` opens it. Like `torch.save`, this replaces `path`."""
    Checkpoint(model).write(Path(path))


def _checksum(tensors: dict[str, Tensor]) -> int:
    """safetensors notices a file that is cut short, but not changed bytes, which would give wrong counts."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _build(description: dict[str, Any], tensors: dict[str, Tensor]) -> DensityModel:
    architecture, arguments = ARCHITECTURES[description["architecture"]], description["arguments"]
    # Every trunk has over a million weights times its width squared. A damaged width could ask for any memory.
    if 1e6 * arguments["width"] ** 2 > sum(tensor.numel() for tensor in tensors.values()):
        raise ValueError(f"the width {arguments['width']} does not fit its tensors")
    with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's random numbers alone.
        model = architecture(**arguments)
    expected = model.state_dict()
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in expected or name not in tensors or expected[name].shape != tensors[name].shape:
            raise ValueError(f"the tensor {name} does not fit the model that it describes")
    model.load_state_dict(tensors)
    settings = description["settings"]
    model.settings = CountSettings(**settings | {"mean": tuple(settings["mean"]), "std": tuple(settings["std"])})
    return model
