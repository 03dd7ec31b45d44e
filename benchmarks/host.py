"""What the host does between a call of the model and its first attention kernel, for a row of 1M tokens."""

import statistics
import time
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.plans import packed_row
from benchmarks.report import Result
from ringspan.attention.executor import Executor
from ringspan.comm.transport import Messages, Transport, Wait
from ringspan.kernels.flash import FlashKernel
from ringspan.options import Options
from ringspan_patches.attach import attach
from ringspan_patches.model import step
from ringspan_patches.model.shard_attention import ShardAttention


def planning(quick: bool) -> list[Result]:
    tokens, results = 2**14 if quick else 2**20, []
    packed = packed_row(tokens, 0, lambda rng: 320 * rng.lognormvariate(0, 1))
    for docs in [tokens], packed:
        for cp in 8, 64:
            slowest = max(_median_seconds(docs, rank, cp, 1 if quick else 7) for rank in (0, cp // 2))
            setting = f"{tokens:,} tokens, {len(docs):,} document(s), cp {cp}"
            results.append(Result(f"Host ms before the first attention: {setting}", {"ringspan": 1000 * slowest}))
    return results


class _Mirror(Transport):
    """A ring in which every other rank has just what this one has."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.names = rank, range(size)

    def all_gather(self, tensor: torch.Tensor, moment: str = "") -> torch.Tensor:
        return tensor.expand(self.size, *tensor.shape)

    def _post(self, sends: Messages, receives: Messages) -> Wait:
        return lambda: None


class _Planned(Exception):
    pass


def _work_out_the_launches(executor: Executor, *_: Any) -> None:
    """All that the first layer's forward would work out for FlashAttention, and keep for the other layers."""
    device, timetable = torch.device("cpu"), executor.timetable
    for tiles in timetable.local, *(tiles for each in timetable.rounds for tiles in each.tiles):
        if len(tiles.table):
            FlashKernel().calls(tiles, 1, device)
    for fetch in (fetch for each in timetable.rounds for fetch in each.fetches):
        fetch.own_keys.on(device)
    raise _Planned


def _median_seconds(docs: list[int], rank: int, cp: int, rounds: int) -> float:
    """For a narrow model with the 32 layers of Llama-8B. Its embedding and first projections are left out."""
    shape = {"hidden_size": 2, "intermediate_size": 2, "num_attention_heads": 1, "head_dim": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=32, **shape)).train()
    attach(model, _Mirror(rank, cp), Options())
    ids = torch.randint(256, (1, sum(docs)), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    if len(docs) > 1:
        batch["position_ids"] = torch.cat([torch.arange(length) for length in docs])[None]

    moments: list[float] = []

    def noting_the_time(owner: object, name: str) -> Any:
        method = getattr(owner, name)

        def noting(*args: Any, **kwargs: Any) -> Any:
            moments.append(time.process_time())
            return method(*args, **kwargs)

        return patch.object(owner, name, noting)

    def seconds() -> float:
        start = time.process_time()
        with suppress(_Planned):
            model(**batch)
        layers_begin, attention_begins = moments[-2:]
        return time.process_time() - start - (attention_begins - layers_begin)

    with (
        patch.object(Executor, "forward", _work_out_the_launches),
        noting_the_time(step, "run_layers"),
        noting_the_time(ShardAttention, "__call__"),
    ):
        seconds()  # the first call also probes the model
        return statistics.median(seconds() for _ in range(rounds))
