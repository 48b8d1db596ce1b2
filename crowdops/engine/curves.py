"""Training curves, as TensorBoard event files."""

from pathlib import Path


class Curves:
    """Appends to the curves in `folder`. What an earlier, killed process wrote after `step` is marked as void."""

    def __init__(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import, and only the leading process needs it.

        self._writer = SummaryWriter(folder, purge_step=step + 1, flush_secs=30)

    def add(self, step: int, **values: float) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"train/{name}", value, step)

    def close(self) -> None:
        self._writer.close()
