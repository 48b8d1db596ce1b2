"""The README's chart: our speed-up over each rival, for the first case of each operator and network."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from crowdops.bench.case import Case
from crowdops.bench.tables import figure

from .evidence import Evidence
from .report import title

COLOURS = {
    "plain PyTorch": "#4c78a8",
    "torch.compile": "#72b7b2",
    "torchvision": "#f58518",
    "deformops": "#b279a2",
    "fussim": "#e45756",
    "SciPy": "#54a24b",
}


def draw(evidence: Evidence, path: Path) -> None:
    first: dict[str, Case] = {}
    for case in evidence.cases("operators", "networks"):
        if evidence.timed(case):
            first.setdefault(case.operator, case)

    chart = Figure(layout="constrained")
    axes = chart.subplots()
    row, ticks, legend = 0.0, [], {}
    for case in first.values():
        duels = {family: duel for family in COLOURS if (duel := evidence.closest(case, [family]))}
        ticks.append(row + (len(duels) - 1) / 2)
        for family, duel in duels.items():
            legend[family] = axes.barh(row, duel.lead - 1, 0.9, left=1, color=COLOURS[family])
            text = f"{figure(duel.lead)}×"
            axes.annotate(text, (max(1, duel.lead), row), (4, 0), textcoords="offset points", va="center", size=9)
            row += 1
        row += 0.5

    on_gpu = evidence.results.device == "cuda"
    chart.set_size_inches(8, 1.4 + 0.19 * row)
    axes.set_yticks(
        ticks,
        [f"{case.operator}  {case.shape.replace('->', '→').replace('x', '×')}" for case in first.values()],
        size=9,
    )
    axes.set_xscale("log")
    axes.set_xlim(0.85 * min(1, axes.dataLim.x0), 2 * max(1, axes.dataLim.x1))
    axes.set_ylim(row - 0.5, -1)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.set_xlabel("speed-up, with the backward pass where there is one")
    axes.legend(legend.values(), [f"over {family}" for family in legend], loc="center right", frameon=False)
    chart.suptitle(f"{'The kernels' if on_gpu else 'The reference path (no kernels)'} on {title(evidence)}", size=11)
    with matplotlib.rc_context({"svg.hashsalt": "crowdops", "svg.fonttype": "none"}):  # the same results, the same file
        chart.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
