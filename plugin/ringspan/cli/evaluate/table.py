"""A report as text."""

import textwrap

from ringspan.cli.evaluate.report import Report

_NOT_MEASURED, _NOT_FINITE = "-", "not finite"


def as_text(report: Report) -> str:
    models = report["models"]
    sections = ["\n".join(map(_introduction, models))]
    if any(model["loss_by_position"] for model in models):
        sections.append("Loss by position, in nats per token\n" + _aligned(_loss_rows(models)))
    if any(model["needles"] for model in models):
        title = "Needles found, by length and depth, with the answer's mean log-probability\n"
        sections.append(title + _aligned(_needle_rows(report)))
    if report["notes"]:
        sections.append("\n".join(map(as_note, report["notes"])))
    return "\n\n".join(sections)


def as_note(note: str) -> str:
    return textwrap.fill(note, 116, initial_indent="Note: ", subsequent_indent=" " * 6, break_on_hyphens=False)


def printable(text: object) -> str:
    """Make a name safe to print. It may hold line ends, escape codes, or bytes that are not text."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def _introduction(model: Report) -> str:
    context = f"{model['trained_context']:,}" if model["trained_context"] else "unknown"
    chat = ", asked through its chat template" * model["chat_template"]
    return f"{model['label']}: {printable(model['name'])} ({model['dtype']}, trained context {context}{chat})"


def _loss_rows(models: list[Report]) -> list[list[str]]:
    header = [title for model in models for title in (f"{model['label']} loss", "tokens", "documents")]
    rows = [["positions", *header, ""]]
    for buckets in zip(*(model["loss_by_position"] for model in models), strict=True):
        start, stop, row = buckets[0]["start"], buckets[0]["stop"], []
        for bucket in buckets:
            loss = _figure(bucket["loss"], 3) if bucket["tokens"] else _NOT_MEASURED
            row += [loss, f"{bucket['tokens']:,}", f"{bucket['documents']:,}"]
        rows.append([f"{start:,} to {stop - 1:,}", *row, _past_context(models, stop)])
    return rows


def _needle_rows(report: Report) -> list[list[str]]:
    rows = [["length", "model", *(f"{depth}%" for depth in report["depths"]), ""]]
    for length in report["lengths"]:
        for model in report["models"]:
            cells = {
                cell["depth"]: f"{cell['found']}/{cell['tried']} ({_figure(cell['logprob'], 2)})"
                for cell in model["needles"]
                if cell["length"] == length
            }
            figures = [cells.get(depth, _NOT_MEASURED) for depth in report["depths"]]
            rows.append([f"{length:,}", model["label"], *figures, _past_context([model], length)])
    return rows


def _past_context(models: list[Report], tokens: int) -> str:
    labels = [model["label"] for model in models if tokens > (model["trained_context"] or tokens)]
    return f"past the trained context of {' and '.join(labels)}" if labels else ""


def _figure(value: float | None, decimals: int) -> str:
    return _NOT_FINITE if value is None else f"{value:.{decimals}f}"


def _aligned(rows: list[list[str]]) -> str:
    """Align a table's columns. Figures are set to the right, and the last column is a remark."""
    widths = [*(max(map(len, column)) for column in list(zip(*rows, strict=True))[:-1]), 0]
    return "\n".join("   ".join(map(str.rjust, row, widths)).rstrip() for row in rows)
