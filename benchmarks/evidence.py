"""Compares our measurements with the rivals', like with like."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from crowdops.bench.case import OURS, Case
from crowdops.bench.measure import Measurement

from .results import Results
from .suite import suite


@dataclass(frozen=True)
class Duel:
    """Our figure and one rival's."""

    rival: str
    ours: float
    theirs: float

    @property
    def lead(self) -> float:
        return self.theirs / self.ours


def device_time(found: Measurement) -> float | None:
    """On a CPU, which has no other, the eager time."""
    return found.graph or found.queued or found.eager


class Evidence:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.groups = suite(results.device, results.seed)

    def cases(self, *groups: str, **fields: Any) -> list[Case]:
        """Those of `groups` whose attributes have the values in `fields`."""
        chosen = [case for group in groups for case in self.groups[group]]
        return [case for case in chosen if all(getattr(case, name) == value for name, value in fields.items())]

    def timed(self, case: Case, contender: str = OURS) -> Measurement | None:
        found = self.results.get(case, contender)
        return found if found is not None and found.eager and not found.problem else None

    def duel(self, case: Case, rival: str, clock: str = "device") -> Duel | None:
        """By "device" time, "eager" time, "peak_bytes", or "device vs eager", where only the rival's is eager."""
        ours, theirs = self.timed(case), self.timed(case, rival)
        if ours is None or theirs is None:
            return None
        if clock == "device vs eager":
            pair = device_time(ours), theirs.eager
        else:
            fields = ("graph", "queued", "eager") if clock == "device" else (clock,)
            pairs = [(getattr(ours, field), getattr(theirs, field)) for field in fields]
            pair = next((pair for pair in pairs if all(pair)), (None, None))
        return Duel(rival, pair[0], pair[1]) if pair[0] and pair[1] else None

    def closest(self, case: Case, rivals: Sequence[str] = (), clock: str = "device") -> Duel | None:
        """With the best of the installed rivals whose names begin with one of `rivals` (by default, of all of them).

        None while any of them is still to be measured. A rival that failed does not count.
        """
        others = [each for each in self.results.installed(case) if each.name != OURS]
        names = [each.name for each in others if (each.name.startswith(tuple(rivals)) if rivals else not each.floor)]
        if any(self.results.get(case, name) is None for name in names):
            return None
        duels = [duel for name in names if (duel := self.duel(case, name, clock))]
        return min(duels, key=lambda duel: duel.lead, default=None)
