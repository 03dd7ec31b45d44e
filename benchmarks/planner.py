"""The planner against what can check it: its memory against the trace, and its times against published runs."""

import argparse
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoConfig

from benchmarks.memory import llama, llama_3_8b
from benchmarks.memory_trace import trace
from ringspan.costs.hardware import GIB, GPUS, Hardware
from ringspan.planner.job import Job, Setup, Training
from ringspan.planner.memory import estimate_memory
from ringspan.planner.read_shape import read_shape
from ringspan.planner.timing import estimate_time
from ringspan.planner.work import count_work, masks_of
from ringspan.schedule.layout import Layout

H100 = Hardware(GPUS["h100"], host_memory=1024)


def few_layers(kind: str, layers: int = 3, **changes: Any) -> Any:
    """A family's default config, which has the widths of a published model."""
    return AutoConfig.for_model(kind, num_hidden_layers=layers, **changes)


MODELS = {
    "Llama-3-8B": lambda: llama_3_8b(layers=3),
    "Llama-2-7B": lambda: llama(32000, 4096, 11008, 3, 32, 32),
    "Gemma 3": lambda: few_layers("gemma3_text", layer_types=["sliding_attention", *["full_attention"] * 2]),
    "StarCoder2": lambda: few_layers("starcoder2"),
    "Falcon": lambda: few_layers("falcon"),
    "Arcee": lambda: few_layers("arcee"),
    "Phi-1": lambda: few_layers("phi"),
    "Mixtral": lambda: few_layers("mixtral"),
    "Qwen3 MoE": lambda: few_layers("qwen3_moe", head_dim=128),
    "gpt-oss": lambda: few_layers("gpt_oss", 4, num_local_experts=32),
    "Llama 4": lambda: few_layers("llama4_text", 4),
    "DeepSeek-V3": lambda: few_layers("deepseek_v3", first_k_dense_replace=1, n_routed_experts=32),
    "MiniCPM3": lambda: few_layers("minicpm3"),
    "Qwen3.5": lambda: few_layers("qwen3_5_text", 2, layer_types=["full_attention", "linear_attention"]),
    "Qwen3-Next": lambda: few_layers(
        "qwen3_next", 2, layer_types=["full_attention", "linear_attention"], num_experts=64
    ),
    "Qwen3.5 MoE": lambda: few_layers("qwen3_5_moe_text", layer_types=["full_attention", *["linear_attention"] * 2]),
    "Bamba": lambda: few_layers("bamba", attn_layer_indices=[1], mamba_d_state=128),
    "Falcon-H1": lambda: few_layers("falcon_h1"),
    "Nemotron-H": lambda: AutoConfig.for_model("nemotron_h", layers_block_type=["mamba", "attention", "mlp", "mamba"]),
    "LFM2": lambda: few_layers("lfm2", 4, full_attn_idxs=[2]),
}


class Case(NamedTuple):
    model: str
    tokens: int
    setup: Setup
    training: Training = Training()

    def __str__(self) -> str:
        job = {"lora": self.training.lora} if self.training.lora else {}
        settings = (
            self.setup.mesh | self.setup.changes | job | ({"dtype": "bf16"} if self.training.dtype == "bf16" else {})
        )
        return f"{self.model}, {self.tokens // 1024}K, " + ", ".join(f"{key}={x}" for key, x in settings.items())

    def traced_and_planned(self) -> dict[str, tuple[int, int]]:
        """Bytes on the device and on the host."""
        config, setup, training = MODELS[self.model], self.setup, self.training
        stored = torch.float32 if training.dtype == "fp32" else torch.bfloat16
        job = {"tp": setup.tp, "lora": training.lora, "stored": stored}
        with patch("torch.autocast", lambda *_, **__: nullcontext()):  # PEFT turns it off, and meta tensors have none
            traced = trace(config(), self.tokens, setup.gpus, setup.cp, setup.options, **job)
        # On meta tensors, the ring takes a network for its link.
        planned = estimate_memory(
            Job(read_shape(config()), Hardware.of(torch.device("meta")), training), setup, self.tokens
        )
        return {"device": (traced.device, planned.total), "host": (traced.host, planned.host)}


def on(cp: int, tp: int = 1, **options: Any) -> Setup:
    """8 GPUs."""
    return Setup(8 // cp // tp, cp, tp, changes=options)


TILES = {"tile_tokens": 2**13}
LORA = Training(lora=16, dtype="bf16")
CASES = [
    Case("Llama-3-8B", 2**12, on(1)),
    Case("Llama-3-8B", 2**19, on(4)),
    Case("Llama-3-8B", 2**18, on(2, tile_tokens=2**15, keep_attention=False)),
    Case("Llama-3-8B", 2**20, on(8, tile_tokens=2**15, tile_kv_heads=2, offload=True)),
    Case("Llama-2-7B", 2**19, on(8, offload=True)),
    Case("Llama-3-8B", 2**18, on(4), LORA),
    Case("Llama-3-8B", 2**18, on(8, **TILES), LORA),
    Case("Llama-3-8B", 2**15, on(4), Training(dtype="bf16")),
    Case("Llama-3-8B", 2**17, on(2, tp=4)),
    Case("Llama-3-8B", 2**17, on(4, tp=2, **TILES)),
    Case("Llama-3-8B", 2**19, on(8, head_parallel=8, **TILES)),
    Case("Llama-3-8B", 2**19, on(8, head_parallel=2, **TILES)),
    Case("Gemma 3", 2**18, on(4)),
    Case("StarCoder2", 2**18, on(4)),
    Case("Falcon", 2**18, on(4)),
    Case("Arcee", 2**18, on(4)),
    Case("Phi-1", 2**18, on(4)),
    Case("Mixtral", 2**18, on(4)),
    Case("Mixtral", 2**17, on(4, **TILES)),
    Case("Mixtral", 2**15, on(4), LORA),
    Case("Qwen3 MoE", 2**16, on(4), LORA),
    Case("Qwen3 MoE", 2**19, on(4)),
    Case("Qwen3 MoE", 2**17, on(4, **TILES)),
    Case("gpt-oss", 2**18, on(4)),
    Case("gpt-oss", 2**17, on(4, **TILES)),
    Case("Llama 4", 2**18, on(4)),
    Case("DeepSeek-V3", 2**16, on(4)),
    Case("DeepSeek-V3", 2**19, on(4)),
    Case("DeepSeek-V3", 2**18, on(2, tile_tokens=2**15, tile_kv_heads=16)),
    Case("MiniCPM3", 2**18, on(4)),
    Case("MiniCPM3", 2**16, on(1)),
    Case("Qwen3.5", 2**14, on(1)),
    Case("Qwen3.5", 2**16, on(4, tile_tokens=2**11)),
    Case("Qwen3-Next", 2**16, on(4)),
    Case("Qwen3.5 MoE", 2**16, on(4)),
    Case("Bamba", 2**17, on(4)),
    Case("Bamba", 2**16, on(1, **TILES)),
    Case("Falcon-H1", 2**17, on(4)),
    Case("Nemotron-H", 2**18, on(4)),
    Case("LFM2", 2**18, on(4, **TILES)),
]


def memory() -> Iterator[str]:
    yield "| Case | Trace, GiB | Planner, GiB | Error |\n|---|---|---|---|"
    for case in CASES:
        traced, planned = case.traced_and_planned()["device"]
        yield f"| {case} | {traced / GIB:.1f} | {planned / GIB:.1f} | {planned / traced - 1:+.1%} |"


def published() -> Iterator[str]:
    """These runs use torch's own ring. docs/performance.md has the sources."""
    qwen3 = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151936}
    qwen3_8b = few_layers("qwen3", 36, hidden_size=4096, intermediate_size=12288, num_attention_heads=32, **qwen3)
    qwen3_06b = few_layers("qwen3", 28, hidden_size=1024, intermediate_size=3072, num_attention_heads=16, **qwen3)
    runs = [("TRL, Qwen3-8B", qwen3_8b, 2**20, 8, 380), ("TRL, Qwen3-0.6B", qwen3_06b, 2**20, 8, 137)]
    for cp, tokens_per_second_and_gpu in (1, 3890), (2, 2540), (4, 1071), (8, 548):
        runs.append(("torchtitan, Llama 3.1 8B", llama_3_8b(), 2**15 * cp, cp, 2**15 / tokens_per_second_and_gpu))

    yield "| Run | Row | cp | Published, s | Planner, s | Error |\n|---|---|---|---|---|---|"
    for name, config, length, cp, seconds in runs:
        shape, setup = read_shape(config), on(cp, keep_attention=False, offload=name.startswith("TRL"))
        work = count_work(Layout.zigzag([length], cp), masks_of(shape, [length]))
        planned = estimate_time(Job(shape, H100), setup, work, length).seconds
        yield f"| {name} | {length // 1024}K | {cp} | {seconds:.3g} | {planned:.3g} | {planned / seconds - 1:+.0%} |"


def main() -> None:
    tables = {table.__name__: table for table in (memory, published)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, help="both by default")
    chosen = parser.parse_args().table
    for name in [chosen] if chosen else tables:
        for line in tables[name]():
            print(line, flush=True)


if __name__ == "__main__":
    main()
