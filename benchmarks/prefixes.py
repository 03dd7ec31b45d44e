"""What sharing a prefix saves, and what the search costs where there is none."""

import copy
import statistics
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

import ringspan
from benchmarks.harness import in_turns, run_ranks
from benchmarks.report import Result
from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Transport
from ringspan.nn.intercept import swapped
from ringspan.options import Options
from ringspan_patches.attach import attach
from ringspan_patches.features.prefixes.sharing import PrefixSharing
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import ring_of

VOCABULARY = 4096


def shared_prefixes(quick: bool) -> list[Result]:
    prompt, completion = (256, 16) if quick else (4096, 256)
    trees = {  # the branches at each level, and their length
        "4 chosen and rejected answers": [(4, prompt), (2, completion)],
        "a group of 8 completions": [(1, prompt), (8, completion)],
        "a rollout of 3 turns": [(1, prompt), (2, completion), (2, completion), (2, completion)],
    }
    results = []
    for name, levels in trees.items():
        rows, distinct = _rows(levels)
        for cp in (2, 8):
            computed = {"ringspan": _busiest_rank(rows, cp, True), "unshared": _busiest_rank(rows, cp, False)}
            measure = f"Tokens on the busiest rank x cp over distinct tokens, {name}, cp {cp}"
            results.append(Result(measure, {rival: tokens * cp / distinct for rival, tokens in computed.items()}))

    group, _ = _rows(trees["a group of 8 completions"])
    speedup = run_ranks(2, _speedup, group, prompt, 1 if quick else 3)
    measure = f"A step's speed over the unshared step's, 8 completions of {completion} after {prompt:,} tokens, cp 2"
    results.append(Result(measure, {"ringspan": speedup}))
    for count, length in (8, prompt), (64, prompt // 32), (2, prompt // 8):
        measure = f"Percent of a step spent searching {count} rows of {length:,} tokens that share nothing, cp 2"
        results.append(Result(measure, {"ringspan": 100 * run_ranks(2, _search_share, _rows([(count, length)])[0])}))
    return results


def _rows(levels: list[tuple[int, int]]) -> tuple[Tensor, int]:
    """One for each leaf of a random tree, and the tree's tokens."""
    generator = torch.Generator().manual_seed(0)
    rows, distinct = [torch.zeros(0, dtype=torch.long)], 0
    for branches, length in levels:
        draw = partial(torch.randint, VOCABULARY, (length,), generator=generator)
        rows = [torch.cat([row, draw()]) for row in rows for _ in range(branches)]
        distinct += len(rows) * length
    return pad_sequence(rows, batch_first=True), distinct


def _model(width: int, layers: int) -> Any:
    torch.manual_seed(0)
    heads = {"num_attention_heads": max(1, width // 64), "num_key_value_heads": max(1, width // 128)}
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **shape, **heads)).train()


class _TokenCounter(Feature):
    def after_layers(self, step: Any, shard: Any) -> None:
        self.tokens = len(shard.slots)


def _busiest_rank(rows: Tensor, cp: int, share: bool) -> int:
    model = _model(width=8, layers=1)

    @torch.no_grad()
    def play(transport: Transport) -> int:
        attach(own := copy.deepcopy(model), transport, Options(share_prefixes=share)).add(counter := _TokenCounter())
        own.model(rows)
        return counter.tokens

    return max(play_ring(cp, play))


def _speedup(rows: Tensor, prompt: int, rounds: int) -> float:
    """A forward and backward of the completions' log-probabilities, as GRPO asks for them."""
    mesh, labels = ringspan.init_mesh(cp=2), rows.masked_fill(torch.arange(rows.shape[1]) < prompt, -100)

    def step(model: Any, length: int | None = None) -> None:
        ringspan.token_logprobs(model, input_ids=rows[:, :length], labels=labels[:, :length]).sum().backward()

    models = {str(share): ringspan.parallelize(_model(256, 2), mesh, share_prefixes=share) for share in (True, False)}
    for model in models.values():
        step(model, 32)
    seconds = in_turns({name: partial(step, model) for name, model in models.items()}, rounds)
    return seconds["False"] / seconds["True"]


def _search_share(rows: Tensor) -> float:
    """The search is timed by itself, because it is far below the noise between two steps."""
    model = ringspan.parallelize(_model(256, 2), ringspan.init_mesh(cp=2))
    ring, searches = ring_of(model), []
    sharing = ring and ring.find(PrefixSharing)
    assert sharing is not None
    search = sharing.choose_shard

    def timed_search(step: Any, *arguments: Any) -> Any:
        start = time.perf_counter()
        forest = search(step, *arguments)
        searches.append(time.perf_counter() - start)
        return forest

    with swapped(sharing, "choose_shard", timed_search):
        seconds = in_turns({"step": lambda: model(input_ids=rows, labels=rows).loss.backward()}, 3)
    return statistics.median(searches) / seconds["step"]
