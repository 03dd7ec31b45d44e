"""A report as a picture: the loss by position above, and each model's needles below."""

import math
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from ringspan.cli.evaluate.report import Report
from ringspan.cli.evaluate.table import printable
from ringspan.cli.plan.lengths import format_length

_STYLES = {"A": ("tab:blue", "--"), "B": ("tab:orange", ":")}  # both marks show where two contexts end together
_LONGEST_NAME = 44


def draw(report: Report, file: Path) -> None:
    models = report["models"]
    rows = []
    if any(model["loss_by_position"] for model in models):
        rows += [["loss"] * len(models), ["documents"] * len(models)]
    heights = [2.8, 0.7][: len(rows)]
    if any(model["needles"] for model in models):
        rows.append([model["label"] for model in models])
        heights.append(0.9 + 0.45 * len(report["depths"]))
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # a name may hold a $
        width = max(8, len(models) * (2 + 0.8 * len(report["lengths"])))
        figure = Figure(figsize=(width, sum(heights) + 0.9), layout="constrained")
        mosaic: Any = rows
        panels = figure.subplot_mosaic(mosaic, height_ratios=heights)
        if "loss" in panels:
            _draw_loss(panels["loss"], panels["documents"], report)
        for model in models:
            if model["label"] in panels:
                _draw_needles(panels[model["label"]], model, report)
        if not report["complete"]:
            figure.suptitle("The run did not finish")
        figure.savefig(file, format="png", dpi=130)


def _draw_loss(axes: Any, counts: Any, report: Report) -> None:
    longest = report["lengths"][-1]
    for model in report["models"]:
        buckets, context, (colour, dashes) = (
            model["loss_by_position"],
            model["trained_context"],
            _STYLES[model["label"]],
        )
        edges = [0, *(bucket["stop"] for bucket in buckets)]
        middles = [(bucket["start"] + bucket["stop"]) / 2 for bucket in buckets]
        losses = [math.nan if bucket["loss"] is None else bucket["loss"] for bucket in buckets]
        axes.plot(middles, losses, color=colour, marker="o", markersize=4, label=_name(model))
        if context:  # one that lies beyond the axis is still named in the legend
            mark = f"trained context of {model['label']}, {context:,}"
            axes.axvline(context, color=colour, linestyle=dashes, linewidth=1.2, label=mark)
        counts.stairs([bucket["documents"] for bucket in buckets], edges, color=colour, linestyle=dashes, baseline=None)
    caveat = ": the tokenizers differ, so compare shapes and not heights" * report["tokenizers_differ"]
    axes.set(title=f"Loss by position{caveat}", ylabel="nats per token")
    axes.legend(fontsize=9, frameon=False)
    axes.tick_params(labelbottom=False)
    most = max(1, *(model["loss_by_position"][0]["documents"] for model in report["models"]))
    counts.set(xlabel="position", ylabel="documents", ylim=(0, 1.3 * most), yticks=[0, most])
    ticks = range(0, longest + 1, max(1, 2 ** math.ceil(math.log2(longest / 8))))
    for panel in axes, counts:
        panel.set_xticks(ticks, map(format_length, ticks))
        panel.set_xlim(0, 1.01 * longest)
        panel.spines[["top", "right"]].set_visible(False)


def _draw_needles(axes: Any, model: Report, report: Report) -> None:
    lengths, depths, context = report["lengths"], report["depths"], model["trained_context"]
    shares = [[math.nan] * len(lengths) for _ in depths]
    for cell in model["needles"]:
        row, column = depths.index(cell["depth"]), lengths.index(cell["length"])
        shares[row][column] = share = cell["found"] / cell["tried"]
        logprob = "not finite" if cell["logprob"] is None else f"{cell['logprob']:.1f}"
        text, ink = f"{cell['found']}/{cell['tried']}\n({logprob})", "black" if 0.2 < share < 0.8 else "white"
        axes.text(column, row, text, ha="center", va="center", fontsize=9, color=ink)
    colours = colormaps["RdBu"].with_extremes(bad="lightgrey")
    axes.imshow(shares, cmap=colours, vmin=-0.15, vmax=1.15, aspect="auto")
    label = "tokens in the prompt"
    if context:
        within = sum(length <= context for length in lengths)
        axes.axvline(within - 0.5, color="black", linestyle="--", linewidth=2.5, clip_on=False)
        label += f"\n(dashes: trained context, {context:,})"
    axes.set_title(f"{_name(model)}\nneedles found (log-probability of the answer)", fontsize=10)
    axes.set_xticks(range(len(lengths)), map(format_length, lengths))
    axes.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
    axes.set(xlabel=label, ylabel="depth")
    axes.spines[:].set_visible(False)


def _name(model: Report) -> str:
    """Label a model. A long path keeps its end, where checkpoints differ."""
    name = printable(model["name"])
    return f"{model['label']}: {name if len(name) <= _LONGEST_NAME else '...' + name[3 - _LONGEST_NAME :]}"
