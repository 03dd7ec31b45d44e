"""Results, as a Markdown table and as bar charts."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill

HEADER = "| Measure | ringspan | Peers |\n|---|---|---|"


@dataclass(frozen=True)
class Result:
    measure: str
    values: dict[str, float]  # by rival, ringspan's first

    def __str__(self) -> str:
        (_, ours), *peers = self.values.items()
        others = "; ".join(f"{name}: {_number(value)}" for name, value in peers)
        return f"| {self.measure} | {_number(ours)} | {others} |"


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 1 or isinstance(value, int) else f"{value:.2f}"


def plot(results: Iterable[Result], path: Path) -> None:
    """A chart for each result that has peers."""
    from matplotlib.figure import Figure

    if not (shown := [result for result in results if len(result.values) > 1]):
        return
    heights = [0.95 + 0.3 * len(result.values) for result in shown]
    figure = Figure(figsize=(7.5, sum(heights)), layout="constrained")
    charts = figure.subplots(len(shown), squeeze=False, height_ratios=heights)[:, 0]
    for axes, result in zip(charts, shown, strict=True):
        colours = ["#1f6fb4", *["#b0b7bf"] * (len(result.values) - 1)]
        bars = axes.barh(list(result.values), list(result.values.values()), color=colours)
        axes.bar_label(bars, list(map(_number, result.values.values())), padding=4, backgroundcolor="white")
        axes.margins(x=0.12)
        axes.set_title(fill(result.measure, 60), loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
