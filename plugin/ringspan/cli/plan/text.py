"""The planner's answer as text."""

from textwrap import indent
from typing import Any

from ringspan.cli.plan.lengths import format_length
from ringspan.costs.hardware import GIB
from ringspan.planner.search import MOST_GPUS

Report = dict[str, Any]


def as_text(report: Report, config: str, config_file: str, is_written: bool) -> str:
    documents = f" in {report['documents']} documents" * (report["documents"] > 1)
    sections = [
        f"{report['model']}: {report['parameters'] / 1e9:.2f}B parameters, "
        f"sequences of {format_length(report['seq_len'])} tokens{documents}, {_gpus(report['gpus'])}\n{_job(report)}",
        _memory(report),
        _work(report),
    ]
    if report["fits"]:
        sections += [_time(report), _ranking(report), f"Recommended: {_settings(report)}"]
    else:
        sections.append(_refusal(report))
    if config:
        sections += [
            f"{'Written to' if is_written else 'Save this as'} {config_file}:\n{indent(config, '  ')}".rstrip()
        ]
        sections.append(_launch(report))
    if report["unpacked"]:
        sections.append(_unpacked(report["unpacked"]))
    sections.append("\n".join(f"Note: {note}" for note in report["notes"]))
    return "\n\n".join(filter(None, sections))


def _job(report: Report) -> str:
    training = report["training"]
    trained = f"LoRA of rank {training['lora']}" if training["lora"] else "Full training"
    sharding = "FSDP2" if training["zero"] is None else f"ZeRO-{training['zero']}"
    on_the_host = {None: "", "optimizer": " with the optimizer on the host", "all": " with all state on the host"}
    sharding += on_the_host[training["zero_offload"]]
    return f"{trained}, {training['dtype']} weights, {training['optimizer']}, {sharding}"


def _memory(report: Report) -> str:
    memory = report["memory"]
    verdict = f"of {_size(memory['usable_bytes'])} usable: {'fits' if report['fits'] else 'does not fit'}"
    lines = [f"Memory per GPU at its peak, computed for {_settings(report)}"]
    lines += [f"  {kind:38}{size / GIB:8.2f} GiB" for kind, size in memory["bytes_by_kind"].items()]
    lines.append(f"  {'total':38}{memory['total_bytes'] / GIB:8.2f} GiB {verdict}")
    lines.append(f"  {'set aside for NCCL':38}{memory['nccl_bytes'] / GIB:8.2f} GiB")
    if memory["host_bytes"]:
        usable = _size(memory["usable_host_bytes"])
        lines.append(f"  {'offloaded to the host':38}{memory['host_bytes'] / GIB:8.2f} GiB of {usable} usable")
    for name, tokens in report["longest_row"].items():
        longest = (
            f"{format_length(tokens)}, with {_settings(report['longest_row_settings'][name])}" if tokens else "none"
        )
        lines.append(f"  Longest sequence that fits {name.replace('_', ' ')}: {longest}")
    return "\n".join(lines)


def _work(report: Report) -> str:
    layouts, cp = report["layouts"], report["mesh"]["cp"]
    measures = {
        "busiest rank over the mean": lambda work: f"{work['busiest_over_mean']:.2f}",
        "capacity wasted": lambda work: f"{work['capacity_wasted']:.0%}",
        "most received per layer, forward": lambda work: _size(work["forward_bytes_per_layer"]),
        "most received per layer, backward": lambda work: _size(work["backward_bytes_per_layer"]),
        "seconds per step (estimate)": lambda work: f"{work['estimated_step_seconds']:,.1f}",
    }
    lines = [f"{f'Attention over a ring of {cp}':38}" + "".join(f"{name:>12}" for name in layouts)]
    for rank in range(cp) if cp <= 8 else (0, 1, cp // 2, cp - 2, cp - 1):
        shares = (work["pairs_per_rank"][rank] / sum(work["pairs_per_rank"]) for work in layouts.values())
        lines.append(f"  {f'work of rank {rank}':36}" + "".join(f"{share:12.1%}" for share in shares))
    for name, cell in measures.items():
        lines.append(f"  {name:36}" + "".join(f"{cell(work):>12}" for work in layouts.values()))
    if hiding_length := report["estimated_hiding_length"]:
        link = f"At {report['link_gb_per_second']:g} GB/s"
        link = "At the measured rates" if "link_gb_per_second" in report["measured_rates"] else link
        sent = "latents" if layouts["zigzag"]["sends_latent"] else "transfers"
        lines.append(f"  {link}, {sent} hide behind compute in documents above {hiding_length:,} tokens (estimate)")
    return "\n".join(lines)


def _time(report: Report) -> str:
    time, source = report["time"], "measured" if report["measured_rates"] else "nominal"
    kinds = {kind: seconds for kind, seconds in time["seconds_by_kind"].items() if seconds}
    lines = [f"Seconds for a step of {_rows(report['rows'])}, estimated from {source} rates"]
    lines += [f"  {kind:38}{seconds:8.2f}" for kind, seconds in (kinds | {"total": time["step_seconds"]}).items()]
    return "\n".join(lines)


def _ranking(report: Report) -> str:
    lines = ["The best meshes that fit, by speed and headroom (estimate)", f"  {'tokens/s':>10}{'MFU':>7}{'GiB':>7}"]
    for each in [report | report["time"], *report["runners_up"]]:
        figures = f"{each['tokens_per_second']:10,.0f}{each['mfu']:7.1%}{each['total_bytes'] / GIB:7.1f}"
        lines.append(f"  {figures}  {_settings(each)}")
    return "\n".join(lines)


def _launch(report: Report) -> str:
    lines, training = ["Start it with:", f"  {report['command']}"], report["training"]
    if "$MACHINE" in report["command"]:
        lines.append(
            "Run that on each machine, with MACHINE set to its number from 0, and HEAD to the first's address."
        )
    if not training["pipeline"]:
        precision = f"load {training['dtype']} weights" if training["zero"] is None else "turn bf16 on"
        precision = "load nf4 weights" if training["dtype"] == "nf4" else precision
        adapters = f", add LoRA of rank {training['lora']}" * bool(training["lora"])
        accumulation = f", and accumulate {report['microbatches']} batches" * (report["microbatches"] > 1)
        lines.append(
            f"The script must {precision}{adapters} and use {training['optimizer']}, "
            f"with a batch size of 1{accumulation}."
        )
    return "\n".join(lines)


def _unpacked(comparison: Report) -> str:
    names = {1: "plain data parallelism", "dynamic": "dynamic"}
    lines = [f"Without packing, with a batch size of {comparison['batch_size']} for each GPU (estimate)"]
    lines.append(f"  {'':24}{'s/step':>10}{'tokens/s':>12}{'GiB':>8}")
    for each in comparison["choices"]:
        figures = f"{each['step_seconds']:10.2f}{each['tokens_per_second']:12,.0f}{each['total_bytes'] / GIB:8.1f}"
        name = names.get(each["cp"], f"cp={each['cp']}")
        lines.append(f"  {name:24}{figures}{'' if each['fits'] else '  does not fit'}")
    if (cp := comparison["recommended"]) is None:
        return "\n".join([*lines, "The largest batches fit none of these. Lower --batch-size, or pack the sequences."])
    if cp == 1:
        verdict = "plain data parallelism. No ring is needed."
    elif cp == "dynamic":
        verdict = 'dynamic. It is also ringspan.enable(cp="dynamic"), or "context_parallel": "dynamic".'
    else:
        verdict = f"cp={cp}, with a batch size of {cp * comparison['batch_size']} for each ring."
    return "\n".join([*lines, f"Recommended for unpacked sequences: {verdict}", f"  {comparison['command']}"])


def _refusal(report: Report) -> str:
    memory, longest, fewest = report["memory"], report["longest_row"]["with_offload"], report["fewest_gpus"]
    if memory["total_bytes"] > memory["usable_bytes"]:
        kind, size = max(memory["bytes_by_kind"].items(), key=lambda item: item[1])
        reason = f"the leanest options need {_size(memory['total_bytes'])} per GPU, {_size(size)} of it for {kind}"
    else:
        reason = f"offload needs {_size(memory['host_bytes'])} of host memory per GPU, more than --host-memory"
    nearest = [f"--seq-len {format_length(longest)} on {_gpus(report['gpus'])}"] * bool(longest)
    nearest += (
        [f"this length on {_gpus(fewest)}" + ", with another --cp" * (fewest <= report["gpus"])] if fewest else []
    )
    remedy = f"The nearest that fits: {', or '.join(nearest)}." if nearest else f"Nor does it on {_gpus(MOST_GPUS)}."
    return f"It does not fit: {reason}.\n{remedy}"


def _settings(setup: Report) -> str:
    return ", ".join(f"{name}={value}" for name, value in (setup["mesh"] | setup["options"]).items())


def _gpus(count: int) -> str:
    return f"{count} GPU" + "s" * (count != 1)


def _rows(count: int) -> str:
    return f"{count} sequence" + "s" * (count != 1)


def _size(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.1f} MiB"
