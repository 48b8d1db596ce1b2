"""What a training run is asked to do. An unfinished run stores its plan, and resumes from nothing else."""

import hashlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from crowdops.data.datasets import hold_back, read_dataset
from crowdops.data.sample import Sample
from crowdops.engine.recipes import FAST, Recipe
from crowdops.models.pretrained import DEFAULT_TRUNK

MAX_SHORT_SIDE = 2048


@dataclass(frozen=True)
class Plan:
    """A run's options.

    Attributes:
        data: datasets, of which only the training splits are read.
        arguments: of the architecture's constructor.
        settings: fields of `CountSettings` that differ from the defaults, or from those of `init`.
        pretrained: VGG16 weights for the trunk, as a Hugging Face repository or a file; None starts from scratch.
        init: a crowdops model to fine-tune, in place of `architecture`, `arguments` and `pretrained`.
        minutes: if given, the schedule spans this much training time, in place of the recipe's steps.
        holdout: the share of each dataset's training photos that is kept out of training and scored at the end.
        precision: fp32, bf16 or fp16; None chooses for the hardware.
        fold, labels: as for `read_dataset`.
    """

    data: list[str]
    recipe: Recipe = FAST
    architecture: str = "spcanet"
    arguments: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    pretrained: str | None = DEFAULT_TRUNK
    init: str | None = None
    minutes: float | None = None
    holdout: float = 0.0
    fold: int | None = None
    labels: list[str] = field(default_factory=list)
    seed: int = 0
    precision: str | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Plan":
        return replace(cls(**fields), recipe=Recipe.from_dict(fields["recipe"]))

    def without_folders(self) -> dict[str, Any]:
        """The plan for a model that is passed on, and so should not tell where its maker keeps files."""

        def name(source: str | None) -> str | None:
            return Path(source).name if source and (Path(source).is_absolute() or Path(source).exists()) else source

        data = [Path(path).name for path in self.data]
        return asdict(self) | {"data": data, "pretrained": name(self.pretrained), "init": name(self.init)}

    def read_data(self) -> tuple[list[list[Sample]], list[list[Sample]]]:
        """Each dataset's photos to train on, and those held back."""
        splits = [hold_back(read_dataset(path, "train", self.fold, self.labels), self.holdout) for path in self.data]
        return [training for training, _ in splits], [held_back for _, held_back in splits]


def fingerprint(datasets: list[list[Sample]]) -> str:
    """Changes when a photo is added, removed, renamed or labelled anew."""
    digest = hashlib.sha256()
    for samples in datasets:
        for sample in samples:
            digest.update(repr(sample.image.name).encode() + sample.points.tobytes())
    return digest.hexdigest()
