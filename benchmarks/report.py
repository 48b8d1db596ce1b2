"""Turns results into verdicts for a terminal, and into the generated part of the docs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from crowdops.bench.case import OURS, Case
from crowdops.bench.tables import duration, size, speed_up
from crowdops.data.errors import InputError
from crowdops.engine.files import atomic

from .bars import BARS, UNKNOWN, Verdict
from .evidence import Evidence, device_time
from .floors import memory_floor

INEXACT = 0.05  # a rival's error is shown from here on
MARK = "<!-- Everything below is written by `python -m benchmarks report`. -->"


def verdicts(evidence: Evidence) -> str:
    """Each bar with its closest case, or with up to three of its misses."""
    lines = []
    for bar in BARS:
        if bar.device == evidence.results.device:
            verdict = bar.judge(evidence)
            lines.append(f"{_status(verdict)}: {bar.subject}: {bar.target}")
            shown = [check for check in verdict.checks if check.margin < 1][:3] or verdict.checks[:1]
            lines += [f"    {check.text}" for check in shown]
    return "\n".join(lines)


def update_page(page: Path, machines: Sequence[Evidence]) -> None:
    written, mark, _ = page.read_text(encoding="utf-8").partition(MARK)
    if not mark:
        raise InputError(f"{page}: has no line {MARK}")
    parts = [_machine(evidence) for evidence in machines]
    if not any(evidence.results.device == "cuda" for evidence in machines):
        rows = [(bar.subject, bar.target, UNKNOWN) for bar in BARS if bar.device == "cuda"]
        parts.insert(0, "**No kernel has been timed on a GPU**, and the code that would time one has not run there.")
        notice = "These are targets for an H100 or H200, in device time and with the backward pass unless stated."
        parts.append(f"### On a GPU\n\n{notice}\n\n{_table(('Work', 'Target', 'Verdict'), rows)}")
    with atomic(page) as scratch:
        scratch.write_text("\n\n".join([written + MARK, *parts]) + "\n", encoding="utf-8")


def title(evidence: Evidence) -> str:
    results = evidence.results
    return results.hardware if results.device == "cuda" else f"one thread of an {results.hardware} CPU"


def _status(verdict: Verdict) -> str:
    met = sum(check.margin >= 1 for check in verdict.checks)
    missed, unknown = len(verdict.checks) - met, verdict.expected - len(verdict.checks)
    counts = [f"{count} {word}" for count, word in ((met, "met"), (missed, "missed"), (unknown, "open")) if count]
    return f"{verdict.status} ({', '.join(counts)})" if len(counts) > 1 else verdict.status


def _machine(evidence: Evidence) -> str:
    results = evidence.results
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    path = "the CUDA kernels" if results.device == "cuda" else "the plain-PyTorch reference, not the kernels"
    bars = [(bar, bar.judge(evidence)) for bar in BARS if bar.device == results.device]
    rows = [(bar.subject, bar.target, _status(x), x.checks[0].text if x.checks else "") for bar, x in bars]
    parts = [
        f"### On {title(evidence)}",
        f"From `python -m benchmarks run --device {results.device}`, which times {path}. Versions: {versions}.",
        _table(("Work", "Target", "Verdict", "Worst case"), rows),
    ]
    for group, cases in evidence.groups.items():
        lines = [line for case in cases if (line := _line(evidence, case))]
        if lines:
            shown = [name for name in lines[0] if any(line[name] for line in lines)]
            parts += [f"#### {group.capitalize()}", _table(shown, ([line[name] for name in shown] for line in lines))]
    return "\n\n".join(parts)


def _line(evidence: Evidence, case: Case) -> dict[str, str] | None:
    results = evidence.results
    ours = results.get(case, OURS)
    if ours is None:
        return None
    on_gpu = results.device == "cuda"
    floors = [found for each in case.contenders if each.floor and (found := evidence.timed(case, each.name))]
    floor = device_time(floors[0]) if floors else memory_floor(case, results.limits) if on_gpu else None
    rivals = [each.name for each in case.contenders[1:] if not each.floor and results.get(case, each.name)]
    return {
        "Case": f"{case.operator} {case.shape}",
        "Type": f"{case.dtype} {case.layout}",
        "Pass": "both" if case.backward else "forward",
        "Time": ours.problem or duration(device_time(ours)),
        "Eager": duration(ours.eager) if on_gpu else "",
        "Floor": duration(floor) if floor else "",
        "Peak": size(ours.peak_bytes),
        "Our speed-up over each rival (its time, its peak)": "; ".join(_rival(evidence, case, name) for name in rivals),
    }


def _rival(evidence: Evidence, case: Case, name: str) -> str:
    duel, found = evidence.duel(case, name), evidence.timed(case, name)
    if duel is None or found is None:
        return f"{name} does not run" if found is None else name
    eager = f"eager {duration(found.eager)}" if evidence.results.device == "cuda" else ""
    error = f"error {found.error:.0e}" if (found.error or 0) > INEXACT else ""
    details = filter(None, (duration(duel.theirs), eager, found.peak_bytes and size(found.peak_bytes), error))
    return f"**{speed_up(duel.ours, duel.theirs)}** {name} ({', '.join(map(str, details))})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
