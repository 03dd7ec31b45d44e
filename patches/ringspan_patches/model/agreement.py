"""The collective at the start of a step: the ranks compare their batches, and pool what only some of them know."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringspan import remedies
from ringspan.comm.agreement import outline, require_agreement
from ringspan.comm.host_copies import HostCopies
from ringspan.comm.host_link import any_rank
from ringspan.nn.buffers import equalize_buffers
from ringspan.sharded import ShardedTensor
from ringspan_patches.model.call import Call
from ringspan_patches.model.on_ring import ModelOnRing, OnRing
from ringspan_patches.model.survey import Survey
from ringspan_patches.model.weight_hooks import agree_on_weight_hooks, watch_weights

_COMPARED = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cu_seq_lens_q"),
    *("labels", "shift_labels", "num_items_in_batch", "token_type_ids"),
)


def agree(ring: ModelOnRing, call: Call, *flags: bool) -> list[bool]:
    return agree_on_inputs(ring, call.survey, call.inputs, call.device, *flags, copies=call.copies)


def agree_on_inputs(
    ring: OnRing,
    survey: Survey,
    inputs: Mapping[str, Any],
    device: torch.device,
    *flags: bool,
    copies: HostCopies | None = None,
) -> list[bool]:
    """Whether each flag, such as that a module has a hook, is set on any rank that works on this batch."""
    watched = watch_weights(ring, survey)
    mine = [sum(each.take_over_hooks() for each in watched) > 0, *flags]
    if ring.tensor_parallel:
        mine = any_rank(mine, ring.tensor_parallel, device)
    values = _to_compare(inputs, survey.decoder_modules[0].training)
    has_weight_hooks, *answers = require_agreement(values, ring.transport, device, _remedy(), copies, mine)
    agree_on_weight_hooks(ring, watched, has_weight_hooks, device)
    if ring.is_first_forward():
        equalize_buffers([ring.root, *survey.names], ring.transport, device, not isinstance(ring, ModelOnRing))
    return answers


def compare_inputs(call: Call, inputs: Mapping[str, Any]) -> None:
    """Raise on all ranks of the ring unless they have the same inputs."""
    require_agreement(_to_compare(inputs, call.decoder.training), call.transport, call.device, _remedy(), call.copies)


def _remedy() -> str:
    return f"Give every rank of a ring the same full batch: {remedies.same_batch()}"


def _to_compare(inputs: Mapping[str, Any], is_training: bool) -> dict[str, object]:
    values = {name: _comparable(inputs.get(name)) for name in _COMPARED}
    given = {name: value for name, value in sorted(inputs.items()) if value is not None}
    # Such as pixels, or the targets of the user's own head.
    further = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.ndim and name not in values}
    # Switches such as output_hidden_states decide which messages a rank sends.
    values["their other arguments"] = [(name, name in further, x is True) for name, x in given.items()]
    values["training mode or torch.no_grad"] = is_training, torch.is_grad_enabled()
    return values | {name: _comparable(x) for name, x in further.items()}


def _comparable(value: Any) -> object:
    if isinstance(value, ShardedTensor):  # such as a teacher's logits: no two ranks hold the same values
        return outline(value)
    return value if isinstance(value, Tensor | int | float | None) else type(value).__name__
