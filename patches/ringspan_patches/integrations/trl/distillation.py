"""DistillationTrainer: each rank builds the student's and the teacher's logits for 1/cp of the completions' tokens.

Completions are at the ends of the rows, which few ranks hold. So their hidden states are first dealt out evenly:

    row     p p p p p p p p p p p p c c c c        c c c c
    rank    0 0 0 0 1 1 1 1 1 1 1 1 0 0 0 0   ->   0 0 1 1   ->   TRL's divergence   ->   sum over the ring
"""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ringspan import sharded
from ringspan.comm.collectives import entering_the_shard, leaving_the_shard
from ringspan_patches.integrations.accelerate.replicas import current_ring
from ringspan_patches.integrations.patching import Function

LOSS_PARAMETERS = (
    *("student_hidden_states", "teacher_hidden_states", "student_lm_head_weight", "student_lm_head_bias"),
    *("completion_mask", "num_items_in_batch"),
)


def keep_hidden_states_sharded(
    plain: Function, trainer: Any, unwrapped_model: Any, input_ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if (ring := current_ring()) is None:
        return plain(trainer, unwrapped_model, input_ids, *args, **kwargs)
    (on_ring,) = ring.attach(unwrapped_model)
    options = on_ring.options
    if _only_trl_reads_them(trainer, on_ring, input_ids.device):
        options = replace(options, outputs="whole" if options.outputs == "whole" else "sharded", skip_padding=True)
    with on_ring.called_with(options=options):
        return plain(trainer, unwrapped_model, input_ids, *args, **kwargs)


def _only_trl_reads_them(trainer: Any, on_ring: Any, device: torch.device) -> bool:
    from ringspan_patches.model.provenance import written_by
    from ringspan_patches.model.registry import forward_author, hooked_module

    trunk = on_ring.path[1:]
    is_known = (
        all(written_by(method, "trl.") for method in (trainer._compute_loss, trainer._get_last_hidden_state))
        and all(map(forward_author, trunk[:-1]))
        and hooked_module(trunk) is None
    )
    return not on_ring.on_any_rank(not is_known, device)


def score_a_share_of_the_tokens(plain: Function, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the sum of the entropies and the number of tokens. The hidden states may be sharded or whole."""
    if (ring := current_ring()) is None:
        return plain(*args, **kwargs)
    given = inspect.signature(plain).bind(*args, **kwargs).arguments
    scored = given["completion_mask"] != 0
    count = scored.sum()
    ranks = sharded.ShardGroup(ring.transport, ring.device, rows=0, few=0)
    spread = sharded.Spread.even(ranks, int(count))

    student, teacher = (_share(given[f"{who}_hidden_states"][scored], spread) for who in ("student", "teacher"))
    given |= {
        "student_hidden_states": student,
        "teacher_hidden_states": teacher,
        "completion_mask": scored.new_ones(student.shape[:2]),
    }
    if given.get("num_items_in_batch") is None:
        given["num_items_in_batch"] = count.clamp(min=1)
    for name in ("student_lm_head_weight", "student_lm_head_bias"):
        if isinstance(weight := given.get(name), DTensor):
            # The backward of `full_tensor` averages nothing, so the ranks' gradients must be added up before it.
            given[name] = entering_the_shard(ranks.use(weight.full_tensor().to(student.dtype)), ring.transport)
    loss, entropy, _ = plain(**given)
    return ranks.sum(leaving_the_shard(loss, ring.transport)), ranks.sum(entropy), count


def _share(hidden: Tensor, spread: sharded.Spread) -> Tensor:
    """From [tokens, width] to [1, this rank's tokens, width]."""
    part = sharded.part_of_any(hidden, sharded.Form.of(hidden.shape, [0], spread))
    return entering_the_shard(part.reshape(1, spread.count, hidden.shape[-1]), spread.ring.transport)
