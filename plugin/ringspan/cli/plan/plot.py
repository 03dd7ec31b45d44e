"""The attention matrix coloured by rank, beside the work per rank."""

from pathlib import Path
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from ringspan.cli.plan.lengths import format_length
from ringspan.cli.plan.report import LAYOUTS
from ringspan.schedule.mask import Mask

_PIXELS = 768


def draw(report: dict[str, Any], docs: list[int], mask: Mask, file: Path) -> None:
    cp, length = report["mesh"]["cp"], sum(docs)
    colours = colormaps["tab10"](range(cp)) if cp <= 10 else colormaps["viridis"].resampled(cp)(range(cp))
    tokens = (2 * torch.arange(_PIXELS) + 1) * length // (2 * _PIXELS)
    start, stop = mask.at(tokens)
    seen = (start[:, None] <= tokens) & (tokens < stop[:, None])
    tallest = max(work["busiest_over_mean"] for work in report["layouts"].values())

    figure = Figure(figsize=(12, 3.5), layout="constrained")
    figure.suptitle(f"{format_length(length)} tokens on a ring of {cp}: each colour is one rank's queries")
    panels = figure.subfigures(1, 2, squeeze=False, wspace=0.05)[0]
    for panel, (name, work) in zip(panels, report["layouts"].items(), strict=True):
        matrix, bars = panel.subplots(1, 2)
        wasted = f"{work['capacity_wasted']:.0%} of the capacity wasted"
        panel.suptitle(f"{name}: busiest rank at {work['busiest_over_mean']:.2f}x the mean, {wasted}", fontsize=11)

        layout = LAYOUTS[name](docs, cp)
        owners = layout.owners[torch.searchsorted(layout.starts, tokens, right=True) - 1]
        pixels = torch.where(seen[..., None], torch.tensor(colours)[owners, None], 1.0)
        matrix.imshow(pixels.numpy(), interpolation="nearest")
        matrix.set(xlabel="keys", ylabel="queries", xticks=[], yticks=[])

        pairs = work["pairs_per_rank"]
        bars.bar(range(cp), [count * cp / sum(pairs) for count in pairs], color=colours)
        bars.axhline(1, color="black", linewidth=0.8, linestyle="--")
        bars.set(xlabel="rank", ylabel="work over the mean", ylim=(0, 1.05 * tallest), xticks=range(0, cp, -(-cp // 8)))
        bars.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=130)
