"""The decoder's outputs: from this rank's tokens back to the shape and order of the batch."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.utils import ModelOutput

from ringspan import remedies
from ringspan.comm.host_copies import late_check
from ringspan.errors import UnsupportedError
from ringspan.schedule.ranges import to_device
from ringspan.sharded import FEW_NUMBERS, ShardedTensor
from ringspan_patches.model.absent_cache import note_absent_cache
from ringspan_patches.model.call import Step
from ringspan_patches.model.general.run import GeneralRun
from ringspan_patches.model.output_gradients import link_gradients
from ringspan_patches.model.shard import Shard

# As good as zero, but a loss on its square still has a gradient, by which it is noticed.
_FAINT = 1e-15


def restore_from_the_general_path(step: Step, run: GeneralRun, inputs: Mapping[str, Any], outputs: Any) -> Any:
    """The outputs have the batch's shape already, as sharded tensors."""
    last = outputs[0]
    plain: dict[int, Tensor] = {}
    if step.receiver:
        single_token = step.receiver.receive(run.shard, run.bare(last))
        if isinstance(outputs, tuple):
            outputs = single_token, *outputs[1:]
        else:
            outputs[next(iter(outputs))] = single_token

    def restored(x: ShardedTensor) -> Tensor:
        if id(x) not in plain:
            goes_on_from_the_copy = x is last and not step.receiver
            plain[id(x)] = x.full_tensor() if goes_on_from_the_copy else link_gradients(x.full_tensor(), x, run.shard)
        return plain[id(x)]

    outputs = outputs if step.decision.shards_outputs else tree_map_only(ShardedTensor, restored, outputs)
    if isinstance(outputs, ModelOutput):
        note_absent_cache(step.decoder, inputs, outputs)
    return outputs


@torch.compiler.disable
def restore_outputs(step: Step, shard: Shard, outputs: Any) -> Any:
    """From [1, local tokens, ...] to [rows, length, ...], in place."""
    last = outputs.get("last_hidden_state")
    for name, value in outputs.items():
        if name == "hidden_states" and not step.receiver and isinstance(value, tuple) and value[-1] is last:
            outputs[name] = *_whole(step, shard, name, value[:-1]), outputs.last_hidden_state  # one tensor, as it was
        elif name == "last_hidden_state" and step.receiver:
            outputs[name] = step.receiver.receive(shard, value)
        elif name == "pooler_output":  # the decoder has pooled whichever token came first in the shard
            outputs[name] = step.decoder.pooler(outputs.last_hidden_state)
        else:
            outputs[name] = _whole(step, shard, name, value)
    return outputs


def _whole(step: Step, shard: Shard, name: str, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, tuple | list):
        return type(value)(_whole(step, shard, name, item) for item in value)
    if isinstance(value, Tensor) and name == "router_logits" and value.ndim == 2:
        return link_gradients(_whole(step, shard, name, value[None]).flatten(0, 1), value, shard, serves_hooks=False)
    if not isinstance(value, Tensor) or value.shape[:2] != (1, len(shard.slots)):
        raise UnsupportedError(f"The model returns {name}, which ringspan cannot put back in sequence order.")
    if step.decision.shards_outputs:
        # A router's loss sums over the tokens, so however few its numbers are, they need never be gathered.
        whole: Tensor = shard.as_whole(
            value, few=0 if name == "router_logits" else min(FEW_NUMBERS, value.shape[-1] // 2)
        )
    else:
        whole = shard.restore(value)
    if whole.requires_grad and shard.batch.padded:
        padding = ~shard.real.view(*shard.real.shape, *[1] * (whole.ndim - 2))
        if name == "router_logits":  # uneven, because a loss on the softmax has no gradient where all are equal
            uneven = torch.linspace(0.5, 1, whole.shape[-1], dtype=whole.dtype, device=whole.device)
            whole = whole.addcmul(padding.to(whole.dtype), uneven)
        elif step.decision.runs_user_code:
            whole = whole + padding.to(whole.dtype) * _FAINT
        refuse_a_gradient_at_padding(whole, shard)
    return link_gradients(whole, value, shard) if name == "hidden_states" else whole


def refuse_a_gradient_at_padding(whole: Tensor, shard: Shard) -> None:
    whole.register_hook(partial(_refuse_padding, (~shard.batch.real).nonzero().T))


def _refuse_padding(padding: Tensor, grad: Tensor | None) -> None:
    """`padding` is [2, places], on the host. All ranks see the same gradient, so all raise.

    An overflow in fp16 is no sign of use.
    """

    def refuse(is_used: Tensor) -> None:
        if is_used:
            raise UnsupportedError(
                "The loss depends on outputs at padding positions, which were not computed. Leave them out of the "
                f"loss, or set {remedies.option('skip_padding', False)}."
            )

    if grad is not None:
        rows, columns = padding if isinstance(grad, ShardedTensor) else to_device(padding, grad.device)
        late_check(grad[rows, columns].nan_to_num(0, 0, 0).any(), refuse)()
