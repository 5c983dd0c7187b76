"""One picture of a report: a panel of bars for each comparison of times."""

import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mithril_ckpt.bench.results import BenchReport, Comparison
from mithril_ckpt.bench.tables import amount
from mithril_ckpt.errors import InvalidArgument

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"mithril": "#1f6feb", "peer": "#d98324", "limit": "#9aa0a6"}
_LEGEND = {"mithril": "Mithril", "peer": "other checkpointers", "limit": "the machine's bare limit"}
_FORMATS = (".png", ".svg", ".pdf")


def check_possible(path: Path) -> None:
    """Before the run, so that it is not wasted."""
    if path.suffix.lower() not in _FORMATS:
        raise InvalidArgument(f"--chart must end in one of {', '.join(_FORMATS)}, not {path.name!r}")
    if find_spec("matplotlib") is None:
        raise InvalidArgument("--chart needs matplotlib: pip install matplotlib")


def draw(report: BenchReport, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels = [one for one in report.comparisons() if one.unit == "s"]
    columns = 2 if len(panels) > 1 else 1
    lines = [panels[at : at + columns] for at in range(0, len(panels), columns)]
    heights = [max(len(panel.series) for panel in line) + 1.2 for line in lines]
    figure = Figure(figsize=(6.4 * columns, 0.9 + 0.25 * sum(heights)), layout="constrained")
    if panels:
        grid = figure.add_gridspec(len(lines), columns, height_ratios=heights, hspace=0.02)
        for at, panel in enumerate(panels):
            _bars(figure.add_subplot(grid[divmod(at, columns)]), panel, heights[at // columns] - 1.2)
    machine, settings = report.machine, report.settings
    figure.suptitle(
        f"Median and range; shorter is better. {settings.size_bytes / 1e9:.3g} GB on {settings.device}, "
        f"{machine['cores']} cores.",
        fontsize=11,
    )
    handles = [Patch(color=_COLOURS[role], label=label) for role, label in _LEGEND.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def _bars(axes: "Axes", panel: Comparison, places: float) -> None:
    longest = max(max(one.samples) for one in panel.series)
    for place, one in enumerate(panel.series):
        axes.barh(place, one.median, 0.72, color=_COLOURS[one.role])
        axes.plot([min(one.samples), max(one.samples)], [place, place], color="#202124", linewidth=0.8)
        axes.text(max(one.samples) + longest / 60, place, amount(one.median, "s"), va="center", fontsize=9)
    axes.set_yticks(range(len(panel.series)), [one.name for one in panel.series], fontsize=9)
    axes.set(xlim=(0, 1.18 * longest), ylim=(places - 0.4, -0.6), xticks=[])
    axes.set_title(textwrap.fill(panel.title, 56), fontsize=9, fontweight="bold", loc="left", x=-0.25)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
