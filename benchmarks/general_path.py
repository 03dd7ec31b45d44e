"""What hooks and subclasses cost: a step's time beside the stock model's, and a rank's memory beside one process's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

import ringspan
from benchmarks.harness import in_turns, run_ranks
from benchmarks.report import Result
from benchmarks.resident import fullest_ranks_peak, return_freed_tensors

VOCABULARY = 512


class OwnMLP(LlamaMLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


def _with_hooks(layer: Any) -> None:
    layer.register_forward_hook(lambda _, __, hidden: hidden + 0.01 * hidden.mean(1, keepdim=True))


def _with_own_mlp(layer: Any) -> None:
    layer.mlp.__class__ = OwnMLP


STOCK = "stock"
EDITS: dict[str, Callable[[Any], None]] = {
    STOCK: lambda layer: None,
    "a hook on every layer": _with_hooks,
    "a subclassed MLP": _with_own_mlp,
}


def general_path(quick: bool) -> list[Result]:
    results = []
    for tokens, rounds in ((64, 1),) if quick else ((8192, 7), (512, 30)):
        seconds = run_ranks(2, _seconds, tokens, rounds)
        ratios = {name: seconds[name] / seconds[STOCK] for name in EDITS if name != STOCK}
        results.append(Result(f"Time of a step over the stock model's, {tokens:,} tokens, cp 2", ratios))
    tokens = 64 if quick else 8192
    shares = {name: run_ranks(4, _peak, name, tokens) / max(1, run_ranks(1, _peak, name, tokens)) * 4 for name in EDITS}
    return [*results, Result(f"Peak memory of a rank over one process's, times cp, {tokens:,} tokens, cp 4", shares)]


def _model(edit: str) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, use_cache=False, **sizes)).train()
    for layer in model.model.layers:
        EDITS[edit](layer)
    ranks = dist.get_world_size()
    return model if ranks == 1 else ringspan.parallelize(model, ringspan.init_mesh(cp=ranks), "ddp")


def _step(model: Any, tokens: int) -> None:
    ids = torch.randint(VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(0))
    model(input_ids=ids, labels=ids).loss.backward()


def _seconds(tokens: int, rounds: int) -> dict[str, float]:
    models = {name: _model(name) for name in EDITS}
    for model in models.values():
        _step(model, 64)
    return in_turns({name: partial(_step, model, tokens) for name, model in models.items()}, rounds)


def _peak(edit: str, tokens: int) -> int:
    return_freed_tensors()
    _step(model := _model(edit), 64)  # loads the code, and makes the gradients
    return fullest_ranks_peak(partial(_step, model, tokens))
