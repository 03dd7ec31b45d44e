"""The planner's answer as data, which `--json` prints."""

from dataclasses import asdict, replace
from typing import Any

from ringspan.cli.plan.configs import Kind, Names, accelerate_config, deepspeed_config, launch_command, pretrain_config
from ringspan.cli.plan.lengths import format_length
from ringspan.costs.hardware import GIB
from ringspan.planner.job import Job, Setup, Training
from ringspan.planner.memory import estimate_memory
from ringspan.planner.search import ROOMY, Candidate, Search, is_packed
from ringspan.planner.timing import estimate_time
from ringspan.planner.work import count_work, hiding_length, kv_bytes, load_of, masks_of, sends_latent
from ringspan.schedule.layout import Layout

LAYOUTS = {"contiguous": Layout.contiguous, "zigzag": Layout.zigzag}
_RUNNERS_UP = 4
_BEFORE_HOPPER = 500  # TFLOP/s; torch's own kernel for packed rows is the fastest only on cards below this


def make_report(search: Search, docs: list[int], kind: Kind, names: Names) -> dict[str, Any]:
    job, length, ranking = search.job, sum(docs), search.ranking(docs)
    shape, hardware = job.shape, job.hardware
    setup = ranking[0].setup if ranking else search.leanest(length)
    memory = estimate_memory(job, setup, length)
    longest = {"without_offload": search.longest(offload=False), "with_offload": search.longest(offload=True)}
    has_config = bool(ranking) and (setup.cp > 1 or kind == "pretrain")
    return {
        "model": names.model,
        "parameters": shape.parameters,
        "seq_len": length,
        "documents": len(docs),
        "gpus": search.gpus,
        "training": asdict(job.training),
        "fits": bool(ranking),
        **_settings(setup),
        "rows": setup.rows,
        "microbatches": setup.microbatches,
        "memory": {
            "bytes_by_kind": memory.kinds,
            "total_bytes": memory.total,
            "nccl_bytes": memory.nccl,
            "usable_bytes": hardware.budget - memory.nccl,
            "host_bytes": memory.host,
            "usable_host_bytes": int(hardware.host_memory * GIB),
        },
        "time": _summary(ranking[0]) | {"seconds_by_kind": ranking[0].timing.kinds} if ranking else None,
        "runners_up": [_settings(each.setup) | _summary(each) for each in ranking[1:][:_RUNNERS_UP]],
        "longest_row": {name: tokens for name, (tokens, _) in longest.items()},
        "longest_row_settings": {name: taker and _settings(taker) for name, (_, taker) in longest.items()},
        "fewest_gpus": search.fewest_gpus(length),
        "layouts": {name: _on_layout(layout(docs, setup.cp), job, setup) for name, layout in LAYOUTS.items()},
        "link_gb_per_second": hardware.bandwidth(setup.cp * setup.tp),
        "measured_rates": {name: rate for name, rate in hardware.measured._asdict().items() if rate},
        "estimated_hiding_length": hiding_length(shape, hardware, setup),
        "configs": _configs(search, docs, setup, kind, names) if has_config else None,
        "command": launch_command(kind, setup, names) if has_config else None,
        "notes": _notes(search, docs, setup, kind, ranking),
    }


def _settings(setup: Setup) -> dict[str, Any]:
    return {"mesh": setup.mesh, "options": setup.changes}


def _summary(candidate: Candidate) -> dict[str, Any]:
    setup, memory, timing = candidate
    return {
        "rows": setup.rows,
        "step_seconds": timing.seconds,
        "tokens_per_second": timing.tokens_per_second,
        "mfu": timing.mfu,
        "total_bytes": memory.total,
    }


def _on_layout(layout: Layout, job: Job, setup: Setup) -> dict[str, Any]:
    """Count each rank's work and traffic under a layout. A head-parallel group shares both evenly."""
    shape, docs, group_size = job.shape, list(layout.doc_lengths), setup.options.head_parallel
    work = count_work(layout.merged(group_size), masks_of(shape, docs))
    forward, backward = max(work.fetched), max(map(sum, zip(work.fetched, work.returned, strict=True)))
    latent = sends_latent(job, setup, load_of(work, shape, setup, sum(docs)))
    token_bytes = kv_bytes(shape, setup, latent) / group_size / shape.attention_layers
    return {
        "pairs_per_rank": [(pairs + place) // group_size for pairs in work.pairs for place in range(group_size)],
        "busiest_over_mean": work.imbalance,
        "capacity_wasted": 1 - 1 / work.imbalance,
        "sends_latent": latent,
        "forward_bytes_per_layer": round(forward * token_bytes),
        "backward_bytes_per_layer": round(backward * token_bytes),
        "estimated_step_seconds": estimate_time(job, setup, work, sum(docs), is_packed(shape, docs)).seconds,
    }


def _configs(search: Search, docs: list[int], setup: Setup, kind: Kind, names: Names) -> dict[str, Any]:
    """Write each framework's config: the requested one for `setup`, the others for their best setup or None."""
    training = search.job.training
    alternatives = {
        "accelerate": (accelerate_config, Training(training.lora, "bf16" if training.lora else "fp32")),
        "deepspeed": (deepspeed_config, Training(training.lora, "bf16", zero=3)),
    }
    configs: dict[str, Any] = {}
    for framework, (write, alternative) in alternatives.items():
        if framework == kind:
            configs[framework] = write(setup, search.job)
            continue
        alternative = replace(alternative, optimizer=training.optimizer, rows=training.rows)
        job = replace(
            search.job, training=replace(alternative, dtype="nf4") if training.dtype == "nf4" else alternative
        )
        ranking = replace(search, job=job).ranking(docs)
        configs[framework] = write(ranking[0].setup, job) if ranking and ranking[0].setup.cp > 1 else None
    return configs | ({"pretrain": pretrain_config(setup, sum(docs), names)} if kind == "pretrain" else {})


def _notes(search: Search, docs: list[int], setup: Setup, kind: Kind, ranking: list[Candidate]) -> list[str]:
    shape, training = search.job.shape, search.job.training
    notes = list(shape.caveats)
    if shape.positions and max(docs) > shape.positions:
        notes.append(
            f"The config allows {format_length(shape.positions)} positions. Longer documents need RoPE scaling."
        )
    hardware = search.job.hardware
    if is_packed(shape, docs) and hardware.gpu.tflops > _BEFORE_HOPPER and not hardware.measured.packed_kernel_tflops:
        notes.append("For these times on packed or windowed sequences, install flash-attn-3 or flash-attn-4.")
    if training.optimizer == "adafactor" and training.zero is None:
        notes.append("Trainer's adafactor fails on FSDP2's sharded weights. Try your own on a small model first.")
    if training.dtype == "nf4":
        notes.append(
            "Load the model with BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4'), with bf16 as its "
            "compute dtype and its quant_storage. Embeddings and stacked experts stay in bf16."
        )
    if ranking and search.is_tight(ranking[0].memory):
        notes.append(f"This fills over {ROOMY:.0%} of the usable memory. Try a few steps before you rely on it.")
    if setup.cp == 1 and kind != "pretrain":
        options = "".join(f", {name}={value!r}" for name, value in setup.changes.items())
        notes.append(
            "No config turns ringspan on at cp 1. For these figures, turn on activation checkpointing and call "
            f"ringspan.parallelize(model, ringspan.init_mesh(), compute_dtype=torch.bfloat16{options})."
        )
    if kind == "accelerate" and shape.limits.stages > 1:
        with_stages = replace(search, job=replace(search.job, training=replace(training, pipeline=True))).ranking(docs)
        best = next((each for each in with_stages if each.setup.pp > 1), None)
        if best and (not ranking or best.timing.tokens_per_second > ranking[0].timing.tokens_per_second):
            mesh = ", ".join(f"{name}={size}" for name, size in best.setup.mesh.items())
            notes.append(
                f"With pipeline stages, {mesh} fits and makes {best.timing.tokens_per_second:,.0f} tokens/s. "
                "accelerate has none, so that needs ringspan.pipeline in a loop of your own, or --pretrain."
            )
    return notes
