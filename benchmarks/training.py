"""A whole training step of a small Llama under gradient checkpointing: forward, backward, all-reduce and AdamW."""

from collections.abc import Callable
from unittest.mock import patch

import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import ringspan
from benchmarks.harness import Step, in_turns, on_rank_0, run_ranks
from benchmarks.report import Result
from benchmarks.rivals import DIM, HEADS, KV_HEADS, ONE_PROCESS, OURS, ULYSSES, start_deepspeed
from ringspan.attention.executor import Executor

LAYERS, VOCABULARY = 2, 512
RECOMPUTING = "keep_attention=False"


def training(quick: bool) -> list[Result]:
    tokens = 128 if quick else 6144
    seconds, forwards = run_ranks(2, _measure, tokens, 1 if quick else 5)
    setting = f"{LAYERS}-layer Llama, gradient checkpointing, {tokens:,} tokens, cp 2"
    speedup = {OURS: seconds[RECOMPUTING] / seconds[OURS]}
    return [
        Result("Ring forwards per layer per step, under gradient checkpointing", forwards),
        Result(f"Speed of that step, over its speed with {RECOMPUTING}", speedup),
        Result(f"Seconds per training step: {setting}", seconds),
    ]


def _measure(tokens: int, rounds: int) -> tuple[dict[str, float], dict[str, float]]:
    ids = torch.randint(VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(0))
    mesh, plain = ringspan.init_mesh(cp=2), _llama()

    def on_the_ring(keep_attention: bool) -> Step:
        model = ringspan.parallelize(_llama(), mesh, data_parallel=None, keep_attention=keep_attention)
        return _step(model, lambda: model(input_ids=ids, labels=ids).loss)

    steps = {OURS: on_the_ring(True), RECOMPUTING: on_the_ring(False), ULYSSES: _ulysses(ids)}
    alone = _step(plain, lambda: plain(input_ids=ids, labels=ids).loss, average=False)

    expected, forwards = alone(), {}
    for name, step in steps.items():  # the warm-up
        with patch.object(Executor, "forward", autospec=True, side_effect=Executor.forward) as ring_forward:
            if not (step() - expected).norm() <= 1e-4 * expected.norm():
                raise ArithmeticError(f"{name} does not get the gradients of one process.")
        if name != ULYSSES:
            forwards[name] = ring_forward.call_count / LAYERS
    return in_turns(steps | {ONE_PROCESS: on_rank_0(alone)}, rounds), forwards


def _llama(attention: str = "sdpa") -> nn.Module:
    """Narrow, so that attention dominates at a length that a CPU can time."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=DIM,
        use_cache=False,
        attn_implementation=attention,
    )
    model = LlamaForCausalLM(config).train()
    model.gradient_checkpointing_enable()
    return model


def _ulysses(ids: Tensor) -> Step:
    start_deepspeed()
    AttentionInterface.register("ulysses", sdpa_attention_forward)  # DeepSpeed replaces the entry that it is given
    model, ranks = _llama("ulysses"), dist.get_world_size()
    UlyssesSPAttentionHF.register_with_transformers(model, "ulysses", ranks, micro_batch_size=1)
    whole = ids, torch.arange(ids.shape[1])[None], pad(ids[:, 1:], (0, 1), value=-100)
    mine, positions, targets = (x.chunk(ranks, dim=1)[dist.get_rank()] for x in whole)
    batch = {"input_ids": mine, "position_ids": positions, "labels": mine, "shift_labels": targets}
    return _step(model, lambda: ranks * model(**batch, num_items_in_batch=ids.shape[1] - 1).loss)


def _step(model: nn.Module, loss: Callable[[], Tensor], average: bool = True) -> Step:
    """The step returns all its gradients in one vector."""
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-4)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss().backward()
        flat = torch.cat([weight.grad.flatten() for weight in weights])
        if average:
            dist.all_reduce(flat.div_(dist.get_world_size()))
            for weight, grad in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
                weight.grad = grad.view_as(weight)
        optimizer.step()
        return flat

    return step
