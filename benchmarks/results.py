"""One machine's measurements, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from crowdops.bench import machine
from crowdops.bench.case import Case, Contender
from crowdops.bench.measure import Measurement
from crowdops.data.errors import InputError
from crowdops.engine.files import atomic

from .rivals import PACKAGES


@dataclass
class Results:
    """`limits` are those of `floors.measure_limits`; `measurements` go by a case's name and then a contender's."""

    device: str
    hardware: str
    versions: dict[str, str]
    seed: int
    limits: dict[str, float] = field(default_factory=dict)
    measurements: dict[str, dict[str, Measurement]] = field(default_factory=dict)

    @classmethod
    def begin(cls, device: torch.device, seed: int) -> "Results":
        versions = machine.versions(*PACKAGES)
        if device.type == "cuda":
            versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
        return cls(device.type, machine.hardware(device), versions, seed)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            results = cls(**json.loads(path.read_text(encoding="utf-8")))
            for found in results.measurements.values():
                found.update({name: Measurement(**fields) for name, fields in found.items()})  # type: ignore[arg-type]
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: is no file of benchmark results ({error})") from error
        return results

    def write(self, path: Path) -> None:
        """A line for each case, so that a diff of two runs can be read."""
        head = asdict(self)
        lines = [
            f"{json.dumps(case)}: {json.dumps({name: _short(fields) for name, fields in found.items()})}"
            for case, found in head.pop("measurements").items()
        ]
        text = json.dumps(head, indent=1)[:-2] + ',\n "measurements": {\n  ' + ",\n  ".join(lines) + "\n }\n}\n"
        with atomic(path) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def same_setup(self, other: "Results") -> bool:
        return (self.hardware, self.versions, self.seed) == (other.hardware, other.versions, other.seed)

    def installed(self, case: Case) -> list[Contender]:
        return [each for each in case.contenders if each.needs is None or each.needs in self.versions]

    def get(self, case: Case, contender: str) -> Measurement | None:
        return self.measurements.get(case.name, {}).get(contender)


def _short(fields: dict[str, object]) -> dict[str, object]:
    rounded = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in fields.items()}
    return {name: value for name, value in rounded.items() if value is not None}
