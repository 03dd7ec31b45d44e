"""The option `memory` stays within its budget, by the device's own peak, from the first step on."""

from contextlib import nullcontext, suppress

import pytest
import torch
from peft import LoraConfig, get_peft_model

import ringspan
from ringspan.errors import UnsupportedError
from ringspan.planner.auto.feature import AutoMemory
from ringspan_patches.model.on_ring import ring_of
from tests.device.common import on_device
from tests.support import devices
from tests.support.models import plain_batch, tiny_model

SIZES = {"num_hidden_layers": 6, "hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
ROWS = 8, 1, 12, 4, 24, 512, 10, 1  # of 128 tokens, for each rank
MIB = 2**20


def train_within(budget, kind, changes, mode, cp):
    device, model = devices.current(), tiny_model(kind, attention="sdpa", **SIZES | changes)
    inner = model
    if kind == "mixtral":  # for experts this tiny, transformers would copy the weights for each token
        model.set_experts_implementation("grouped_mm")
    if mode == "lora":
        model = get_peft_model(model.bfloat16(), LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1))
    budget += torch.cuda.memory_allocated()  # what earlier tests have left
    precision = {"compute_dtype": torch.bfloat16} if mode == "fsdp" else {"data_parallel": "ddp"}
    model = ringspan.parallelize(model, ringspan.init_mesh(cp=cp), **precision, memory=budget / 2**30)
    optimizer, rungs, peaks = torch.optim.AdamW(model.parameters()), [], []
    torch.cuda.reset_peak_memory_stats()
    for rows in ROWS:
        with suppress(UnsupportedError):
            with torch.autocast(device.type, torch.bfloat16) if mode == "autocast" else nullcontext():
                loss = model(**on_device(plain_batch(rows * cp, 128))).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            rungs.append(ring_of(inner).find(AutoMemory).rung.checkpointed)
            peaks.append(round(torch.cuda.max_memory_allocated() / budget, 2))
    assert torch.cuda.max_memory_allocated() <= budget, (rungs, peaks)
    assert len(ROWS) // 2 < len(rungs) < len(ROWS) and min(rungs) < max(rungs)
    assert peaks[-1] > 0.6, "most of the budget should be put to use"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "mode", "cp"),
    [
        *(("llama", {}, mode, cp) for mode, cp in [("fsdp", 2), ("fp32", 1), ("autocast", 2), ("lora", 2)]),
        ("gemma3_text", {"sliding_window": 32}, "fsdp", 1),
        ("qwen3", {}, "autocast", 1),
        ("mixtral", {"num_local_experts": 4, "intermediate_size": 128}, "fsdp", 2),
        ("gpt2", {"attn_pdrop": 0}, "fp32", 2),
        ("phi3", {}, "lora", 1),
        ("olmo2", {}, "fsdp", 2),
    ],
)
def test_the_peak_stays_within_the_budget(device, ranks, kind, changes, mode, cp):
    if device.type != "cuda":
        pytest.skip("the CPU reports no peaks")
    ranks(2, train_within, (100 if mode in ("fp32", "autocast") else 50) * MIB, kind, changes, mode, cp)
