"""How many operators a rank calls in a step, beside the plain model on as many tokens. These are counts, not times.

On a GPU each call costs the host some microseconds, so with too many of them the card runs out of work. The rules:

- A *call* is whatever torch dispatches, views and operators on host tensors included.
- A *launch* is a call that gives the device work: not a view, and not an allocation.
- A GPU kernel is one call and one launch, for both models. Nothing here needs its values, so it returns zeros.
- A message is one call, and a batch of messages one launch.

It needs a GPU's branches, so run it on the simulated device: python -m tests.simulated python -m benchmarks.operators
"""

import copy
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Messages, Transport, Wait
from ringspan.kernels import cudnn, merge
from ringspan.options import Options
from ringspan_patches.attach import attach
from ringspan_patches.features.recurrent import rules
from tests.support.recurrent_stand_in import with_package

DEVICE = "cuda"
LAYERS, TOKENS = 32, 4096  # the tokens are a rank's
# The widths change no count. The kinds of layer and Gemma's window are those of the published models.
_SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "use_cache": False}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
MODELS = {
    "Llama": ("llama", {}),
    "Gemma 3": ("gemma3_text", {"sliding_window": 1024}),
    "Qwen3.5": (
        "qwen3_5_text",
        {
            **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
            **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
            "rope_parameters": {"rope_theta": 1e4, "mrope_section": [1, 1, 0]},
        },
    ),
}


@dataclass
class Count:
    launches: int = 0
    calls: int = 0


class Case(NamedTuple):
    model: str
    documents: Sequence[int]  # of the whole row
    cp: int = 2
    checkpoints: bool = False


def main() -> None:
    row = packed_row(2 * TOKENS, seed=0)
    cases = [Case("Llama", [2 * TOKENS]), Case("Gemma 3", row), Case("Qwen3.5", row)]
    cases += [case._replace(checkpoints=True) for case in cases]
    cases += [Case("Llama", [4 * TOKENS], cp=4)]
    for cp, median in (4, 600), (2, 60), (2, 3000):
        cases += [Case(model, packed_row(cp * TOKENS, seed=1, median=median), cp) for model in ("Gemma 3", "Qwen3.5")]
    print(f"On the simulated device: one forward and backward, {LAYERS} layers, {TOKENS:,} tokens a rank, bf16.\n")
    print("| Model | Documents | cp | Launches | Over the plain model's | Calls | Over the plain model's |")
    print("|---|---|---|---|---|---|---|")
    for case in cases:
        ring, plain = count(case)
        figures = (
            f"{ours:,} | {ours / theirs:.2f}" for ours, theirs in zip(astuple(ring), astuple(plain), strict=True)
        )
        name = case.model + ", checkpointed" * case.checkpoints
        print(f"| {name} | {len(case.documents)} | {case.cp} | {' | '.join(figures)} |", flush=True)


def packed_row(tokens: int, seed: int, median: int = 600) -> list[int]:
    """Documents of log-normal lengths. The last is cut where the row ends."""
    draws = torch.randn(tokens, generator=torch.Generator().manual_seed(seed))
    ends = (median * draws.exp()).ceil().long().cumsum(0)
    return torch.tensor([0, *ends[ends < tokens], tokens]).diff().tolist()


def count(case: Case, layers: int = LAYERS) -> tuple[Count, Count]:
    """For the busiest rank, and for the plain model on the first 1 / cp of the row."""
    kind, settings = MODELS[case.model]
    config = AutoConfig.for_model(kind, **copy.deepcopy(_SIZES | _HEADS | settings), num_hidden_layers=layers)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE).train()
    if case.checkpoints:
        model.gradient_checkpointing_enable()

    def play(transport: Transport) -> Count:
        own, transport._post = copy.deepcopy(model), _counting_messages(transport._post)  # type: ignore[method-assign]
        attach(own, transport, Options())
        return _second_step(own, _batch(case.documents, sum(case.documents)))

    with _kernels_as_one_call(sys.modules[type(model).__module__]):
        by_rank = play_ring(case.cp, play)
        model.config._attn_implementation = "one_kernel"
        plain = _second_step(model, _batch(case.documents, sum(case.documents) // case.cp))
    return Count(max(each.launches for each in by_rank), max(each.calls for each in by_rank)), plain


def _batch(documents: Sequence[int], tokens: int) -> dict[str, Any]:
    """The row's first tokens, as a collator would give them."""
    ids = torch.randint(3, 64, (1, tokens), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    if len(documents) > 1:
        edges = torch.tensor([0, *documents]).cumsum(0).clamp(max=tokens).unique()
        batch |= {"position_ids": torch.cat([*map(torch.arange, edges.diff())])[None], "cu_seq_lens_q": edges.int()}
    return {name: value.to(DEVICE) for name, value in batch.items()}


def _second_step(model: Any, batch: dict[str, Any]) -> Count:
    """The first also probes the model and checks the kernels, which happens once in a job."""
    for _ in range(2):
        model.zero_grad()
        _this_rank.count = Count()
        with _Counting(), torch.autograd.set_multithreading_enabled(False):
            model(**batch).loss.backward()
    return _this_rank.count


_this_rank = threading.local()


def _note(name: str, calls: int = 1, launches: int = 1) -> None:
    _this_rank.count.calls += calls
    _this_rank.count.launches += launches


class _Counting(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.name(), kwargs or {}
        if "attention" in name:
            meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
            result = tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=DEVICE), op(*meta_args, **meta_kwargs))
        else:
            result = op(*args, **kwargs)
        on_device = any(isinstance(x, Tensor) and x.device.type == DEVICE for x in tree_leaves((args, result)))
        _note(name, launches=on_device and not (op.is_view or "empty" in name or "_unsafe_view" in name))
        return result


def _counting_messages(post: Callable[[Messages, Messages], Wait]) -> Callable[[Messages, Messages], Wait]:
    """In place of the copies by which a ring in one process delivers them."""

    def counting(sends: Messages, receives: Messages) -> Wait:
        _note("messages", len(sends) + len(receives), bool(sends or receives))
        with _disable_current_modes():
            wait = post(sends, receives)

        def wait_uncounted() -> None:
            with _disable_current_modes():
                wait()

        return wait_uncounted

    return counting


class _Kernel(torch.autograd.Function):
    """One call forward and one backward. `results` makes what the real kernel would return."""

    @staticmethod
    def forward(ctx: Any, results: Callable[[], Any], *operands: Tensor | None) -> Any:
        _note("kernel")
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        with _disable_current_modes():
            return results()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        _note("kernel")
        operands = ctx.saved_tensors
        with _disable_current_modes():
            return None, *(None if x is None else torch.zeros_like(x) for x in operands)


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **_: Any) -> tuple[Tensor, None]:
    """The plain model at its leanest: it builds no mask, and one kernel serves all documents."""
    return _Kernel.apply(lambda: torch.zeros_like(q), q, k, v).transpose(1, 2), None


AttentionInterface.register("one_kernel", _attention)


def causal_conv1d_fn(x: Tensor, weight: Tensor, bias: Any = None, seq_idx: Any = None, activation: Any = None) -> Any:
    return _Kernel.apply(lambda: torch.zeros_like(x), x, weight, bias)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    states = 1 if cu_seqlens is None else len(cu_seqlens) - 1, v.shape[2], k.shape[3], v.shape[3]

    def results() -> tuple[Tensor, Tensor | None]:
        return v.new_zeros(v.shape), v.new_zeros(states, dtype=torch.float32) if output_final_state else None

    return _Kernel.apply(results, q, k, v, g, beta, initial_state)


def _merge_consecutive(total: Tensor | None, shares: Any, result: Tensor, *_: Any) -> None:
    _note("merge")
    with _disable_current_modes():
        result.zero_()


@contextmanager
def _kernels_as_one_call(modelling_file: Any) -> Iterator[None]:
    packages = {"causal_conv1d_fn": causal_conv1d_fn, "torch_chunk_gated_delta_rule": chunk_gated_delta_rule}
    triton_merge = SimpleNamespace(merge_consecutive=_merge_consecutive, merge_scattered=lambda *_: _note("merge"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merge, "chosen_merge", lambda *_: merge.fused_where_possible)
        patch.setattr(cudnn.LengthHistory, "recurs", lambda *_: True)  # as in a job of one length
        patch.setattr(rules, "keeps_documents_apart", lambda *_: True)  # zeros could not show it
        patch.setitem(sys.modules, "ringspan.kernels.fused_merge", triton_merge)
        for name, function in packages.items():
            if kernel := getattr(modelling_file, name, None):
                patch.setattr(modelling_file, name, with_package(name, kernel, function, patch, DEVICE))
        yield


if __name__ == "__main__":
    main()
