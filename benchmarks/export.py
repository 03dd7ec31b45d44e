"""The memory that rank 0 needs for an export, on top of its own shards."""

import tempfile

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM

import ringspan
from benchmarks.harness import run_ranks
from benchmarks.report import Result
from benchmarks.resident import peak_bytes, resident_bytes, return_freed_tensors


def export(quick: bool) -> list[Result]:
    width = 128 if quick else 1024
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=8 * width, num_hidden_layers=12, **sizes)
    weights, added = run_ranks(2, _measure, config)
    return [Result(f"MB that an export adds to rank 0's peak, {weights / 1e6:.0f} MB of weights, cp 2", added)]


def _measure(config: AutoConfig) -> tuple[int, dict[str, float]]:
    return_freed_tensors()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    ringspan.parallelize(model, ringspan.init_mesh(cp=2))
    on_rank_0 = StateDictOptions(full_state_dict=True, cpu_offload=True)
    with tempfile.TemporaryDirectory() as folder:
        ways = {
            "ringspan": lambda: model.save_pretrained(folder),
            "ringspan in bf16": lambda: model.save_pretrained(folder, dtype=torch.bfloat16),
            "gathered first": lambda: model.save_pretrained(
                folder, state_dict=get_model_state_dict(model, options=on_rank_0)
            ),
        }
        added = {}
        for name, save in ways.items():
            save()  # the first call also imports modules
            before = resident_bytes()
            added[name] = (peak_bytes(save) - before) / 1e6
    return 4 * model.num_parameters(), added
