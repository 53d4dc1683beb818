"""One picture of a run: every contender's speed relative to stock Inductor."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.suites import Row

CHARTED_SUITES = ("chains", "blocks", "serving")
COLOURS = {
    "eager": "#cccccc",
    "tuned": "#56b4e9",
    "liger": "#009e73",
    "hand": "#cc79a7",
    "always": "#f0e442",
    "op": "#e69f00",
    "fusewright": "#d55e00",
    "floor": "#333333",
}


def draw(suites: Mapping[str, Mapping[str, Row]], title: str, path: Path) -> None:
    """Writes nothing if no case has a time for stock Inductor to compare with."""
    panels = {suite: speedups for suite in CHARTED_SUITES if (speedups := _speedups(suites.get(suite, {})))}
    if not panels:
        return
    figure = Figure(figsize=(12, 4 * len(panels)), layout="constrained")
    figure.suptitle(title)
    for position, (suite, speedups) in enumerate(panels.items(), start=1):
        _draw_panel(figure.add_subplot(len(panels), 1, position, title=suite), speedups)
    figure.savefig(path, dpi=120)


def _speedups(rows: Mapping[str, Row]) -> dict[str, dict[str, float]]:
    return {
        case: {name: results["stock"]["us"] / results[name]["us"] for name in COLOURS if name in results}
        for case, row in rows.items()
        if "stock" in (results := row["contenders"])
    }


def _draw_panel(axes: Axes, speedups: Mapping[str, Mapping[str, float]]) -> None:
    names = [name for name in COLOURS if any(name in case for case in speedups.values())]
    width = 0.8 / max(len(names), 1)
    for slot, name in enumerate(names):
        offset = (slot + 0.5) * width - 0.4
        bars = {index + offset: case[name] for index, case in enumerate(speedups.values()) if name in case}
        axes.bar(list(bars), list(bars.values()), width, label=name, color=COLOURS[name])
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="stock")
    axes.set_xticks(range(len(speedups)), list(speedups), rotation=35, ha="right")
    axes.set_ylabel("speed relative to stock torch.compile")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
