"""Score a model on annotated photos, against the number of annotated points."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from crowdops.data.errors import InputError
from crowdops.data.frames import Frame
from crowdops.data.sample import Sample
from crowdops.engine.counter import Counter
from crowdops.engine.files import atomic
from crowdops.engine.metrics import GAME_LEVELS, Metrics, Score
from crowdops.engine.tables import write_rows
from crowdops.models.base import CountSettings, DensityModel
from crowdops.models.counting import Count

CLEAR_GAIN = 0.95


def count_samples(counter: Counter, samples: Sequence[Sample]) -> Iterator[tuple[Sample, Count]]:
    """Count every photo. One that cannot be read is an error, since a mean over the others is another benchmark."""
    counts = counter(Frame.photo(sample.image, sample.region) for sample in samples)
    for sample, counted in zip(tqdm(samples, unit="photo", leave=False, disable=None), counts, strict=True):
        if isinstance(counted, InputError):
            raise counted
        yield sample, counted.result


def evaluate(counter: Counter, samples: Sequence[Sample]) -> list[Score]:
    return [
        Score.of(sample.image, sample.scene, sample.heads(result.size), result)
        for sample, result in count_samples(counter, samples)
    ]


def choose_settings(
    model: DensityModel, candidates: Sequence[CountSettings], datasets: Sequence[Sequence[Sample]]
) -> list[Metrics]:
    """Give `model` the settings that count `datasets` best, a later candidate having to be clearly better.

    Each dataset's MAE is weighed against its mean count. Returns the winner's metrics.
    """
    counter = Counter(model)
    means = [1 + sum(len(sample.points) for sample in samples) / len(samples) for samples in datasets]
    best = None
    for model.settings in candidates:
        metrics = [Metrics.of(evaluate(counter, samples)) for samples in datasets]
        error = sum(each.mae / mean for each, mean in zip(metrics, means, strict=True))
        if best is None or error < CLEAR_GAIN * best[0]:
            best = error, model.settings, metrics
    assert best is not None
    _, model.settings, metrics = best
    return metrics


def write_report(scores: Sequence[Score], folder: Path) -> None:
    """Write `metrics.json`, `per_image.csv` and `counts.png`."""
    metrics = Metrics.of(scores)
    with atomic(folder / "metrics.json") as scratch:
        scratch.write_text(json.dumps(asdict(metrics), indent=2) + "\n", encoding="utf-8")
    columns = ("file", "true", "predicted", "error", *(f"game{level}" for level in range(1, GAME_LEVELS)))
    with (
        atomic(folder / "per_image.csv") as scratch,
        scratch.open("w", encoding="utf-8", newline="") as file,
        write_rows(file, "csv", columns) as write,
    ):
        for score in scores:
            write(score.image, score.true, score.predicted, score.predicted - score.true, *score.game[1:])
    with atomic(folder / "counts.png") as scratch:
        _plot(scores, metrics, scratch)


def _plot(scores: Sequence[Score], metrics: Metrics, path: Path) -> None:
    from matplotlib.figure import Figure

    true, predicted = [score.true for score in scores], [score.predicted for score in scores]
    limits = min(0.0, *predicted), 1.05 * max(1.0, *true, *predicted)
    figure = Figure(figsize=(5, 5), dpi=150, layout="constrained")
    axes = figure.add_subplot(xlabel="annotated count", ylabel="predicted count", xlim=limits, ylim=limits, aspect=1)
    axes.plot(limits, limits, color="0.6", linewidth=1)
    axes.scatter(true, predicted, s=12, alpha=0.7, clip_on=False)
    axes.set_title(f"{metrics.images} photos: MAE {metrics.mae:.1f}, RMSE {metrics.rmse:.1f}")
    figure.savefig(path)
