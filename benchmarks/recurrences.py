"""What recurrent layers send, compute and keep on a rank. These are counts, not times."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.report import Result
from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Messages, Transport, Wait
from ringspan.options import Options
from ringspan_patches.attach import attach
from tests.modules.shares import NoTracker

Count = TypeVar("Count")

_SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "use_cache": False}
# The heads are in the proportions of Qwen3.5-9B's, and an eighth as wide.
_QWEN = {
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32},
    **{"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_TWO_HEADS = {
    "a delta net": (
        "qwen3_5_text",
        _QWEN | {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "layer_types": ["linear_attention"]},
    ),
    "Mamba-2": ("mamba2", {"num_heads": 2, "head_dim": 64, "state_size": 16, "n_groups": 1, "chunk_size": 64}),
}


def recurrences(quick: bool) -> list[Result]:
    return [_traffic(1024 if quick else 4096), *_more_ranks_than_heads(*((1024, [8]) if quick else (8192, [4, 8, 16])))]


def _traffic(length: int) -> Result:
    layers = ["linear_attention"] * 3 + ["full_attention"]
    model = _model("qwen3_5_text", **_QWEN, num_hidden_layers=4, layer_types=layers).bfloat16()
    ours = bytes_of_a_step(model, 4, length)
    with patch("ringspan_patches.features.recurrent.trade.Trade.bytes_for", return_value=-1):
        trading = bytes_of_a_step(model, 4, length)
    measure = f"MB that a step of a small Qwen3.5 sends, {length:,} tokens, cp 4"
    return Result(measure, {"ringspan": ours / 1e6, "trading tokens for heads": trading / 1e6})


def _more_ranks_than_heads(length: int, rings: list[int]) -> list[Result]:
    results = []
    for name, (kind, settings) in _TWO_HEADS.items():
        model = _model(kind, **settings, num_hidden_layers=1)
        whole = _work_and_memory(model, _ids(length))
        for cp in rings:
            by_rank = _on_each_rank(model, cp, lambda own, _: _work_and_memory(own, _ids(length)))
            busiest = map(max, zip(*by_rank, strict=True))
            for measure, ours, theirs in zip(("FLOPs", "Activations"), busiest, whole, strict=True):
                label = f"{measure} on the busiest rank over one process's, {name} with 2 heads, cp {cp}"
                results.append(Result(label, {"ringspan": ours / theirs}))
    return results


def bytes_of_a_step(model: Any, cp: int, length: int) -> int:
    """All that the ranks send in a forward and a backward."""

    def count(own: Any, transport: Transport) -> int:
        sent, post = [], transport._post

        def counting(sends: Messages, receives: Messages) -> Wait:
            sent.extend(data.nbytes for _, data in sends)
            return post(sends, receives)

        with patch.object(transport, "_post", counting):
            own(input_ids=_ids(length), labels=_ids(length)).loss.backward()
        return sum(sent)

    return sum(_on_each_rank(model, cp, count))


def _work_and_memory(model: Any, ids: Tensor) -> tuple[int, int]:
    """The FLOPs of the decoder's forward and backward, and the bytes that it keeps in between."""
    weights, kept = {weight.data_ptr() for weight in model.parameters()}, {}

    def note(x: Tensor) -> Tensor:
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    convolution = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    counter = FlopCounterMode(display=False, custom_mapping=convolution)
    counter.mod_tracker = NoTracker()  # it would hook the weights that a mixer passes to its kernels
    with counter:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            hidden = model.base_model(input_ids=ids)[0]
        hidden.sum().backward()
    return counter.get_total_flops(), sum(each.nbytes() for address, each in kept.items() if address not in weights)


def _convolution_backward_flops(grad: Any, x: Any, weight: Any, *_: Any, **__: Any) -> int:
    """From shapes. torch's own formula takes no notice of groups."""
    return 4 * grad.numel() * weight[1:].numel()


def _on_each_rank(model: Any, cp: int, count: Callable[[Any, Transport], Count]) -> list[Count]:
    def play(transport: Transport) -> Count:
        own = copy.deepcopy(model)
        attach(own, transport, Options())
        own(input_ids=_ids(2))  # it probes the model
        return count(own, transport)

    return play_ring(cp, play)


def _ids(length: int) -> Tensor:
    return torch.randint(3, 97, (1, length), generator=torch.Generator().manual_seed(0))


def _model(kind: str, **settings: Any) -> Any:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **copy.deepcopy(_SIZES | settings))).train()
