"""The decoder's forward: whole batches go in and whole outputs come out, but the layers see one shard."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_map_only
from transformers.utils import ModelOutput

from ringspan import remedies
from ringspan.comm.host_copies import late_check
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Arguments, Method
from ringspan.nn.randomness import own_random_stream
from ringspan.schedule.ranges import to_device
from ringspan.sharded import FEW_NUMBERS, ShardedTensor
from ringspan.sharded.offload import offloading
from ringspan_patches.features.prefixes.shard import ForestShard
from ringspan_patches.model import embeddings as families
from ringspan_patches.model.absent_cache import note_absent_cache
from ringspan_patches.model.attention import NeedsGeneralPath
from ringspan_patches.model.call import Step
from ringspan_patches.model.general.decoder import run_on_sharded_tensors
from ringspan_patches.model.on_ring import HeadAlone, ModelOnRing
from ringspan_patches.model.output_gradients import link_gradients
from ringspan_patches.model.padding import needs_the_general_path
from ringspan_patches.model.shard import Shard

# As good as zero, but a loss on its square still has a gradient, by which it is noticed.
_FAINT = 1e-15


class DecoderForward:
    def __init__(self, ring: ModelOnRing) -> None:
        self.ring = ring

    def __call__(self, decoder: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        ring = self.ring
        if isinstance(ring.running, HeadAlone):
            return ring.running.outputs
        inputs = Arguments(decoder, args, kwargs).named
        with ring.joined(inputs) as step:
            if step is None:
                return forward(*args, **kwargs)
            shard = None if step.is_general else _shard_for_the_fast_path(ring, step, inputs)
            if shard is None:
                return _on_the_general_path(ring, step, forward, inputs)
            with ring.naming_the_ring(step.survey):
                outputs = run_layers(ring, step, shard, forward, step.local_inputs(shard, inputs))
            outputs = _restore(step, shard, outputs)
        note_absent_cache(decoder, inputs, outputs)
        as_dict = decoder.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        return outputs if as_dict else outputs.to_tuple()


@torch.compiler.disable
def _shard_for_the_fast_path(ring: ModelOnRing, step: Step, inputs: dict[str, Any]) -> Shard | None:
    """None if the stock code would be wrong on it."""
    try:
        if not needs_the_general_path(ring, step, inputs):
            with ring.naming_the_ring(step.survey):
                return ring.shard(step, inputs, may_share=True)
    except NeedsGeneralPath:
        if ring.tensor_parallel or ring.is_pipeline_stage or step.book:  # none of which has a general path
            raise
    step.is_general = True
    return None


@torch.compiler.disable
def _on_the_general_path(ring: ModelOnRing, step: Step, forward: Method, inputs: dict[str, Any]) -> Any:
    run, outputs = run_on_sharded_tensors(ring, step, forward, inputs)
    _finish(ring, step, run.shard, outputs)
    last = outputs[0]
    plain: dict[int, Tensor] = {}
    if step.receive_hidden:
        step.receive_hidden(run.shard, local := run.bare(last))
        step.single_token = local[:, :1].detach()
        if isinstance(outputs, tuple):
            outputs = step.single_token, *outputs[1:]
        else:
            outputs[next(iter(outputs))] = step.single_token

    def restored(x: ShardedTensor) -> Tensor:
        if id(x) not in plain:
            goes_on_from_the_copy = x is last and not step.receive_hidden
            plain[id(x)] = x.full_tensor() if goes_on_from_the_copy else link_gradients(x.full_tensor(), x, run.shard)
        return plain[id(x)]

    outputs = outputs if step.shards_outputs else tree_map_only(ShardedTensor, restored, outputs)
    if isinstance(outputs, ModelOutput):
        note_absent_cache(ring.decoder, inputs, outputs)
    return outputs


def run_layers(ring: ModelOnRing, step: Step, shard: Shard, forward: Method, local_inputs: dict[str, Any]) -> Any:
    """The decoder's own forward, on this rank's tokens."""
    with ExitStack() as stack:
        stack.enter_context(shard.running())
        if isinstance(shard, ForestShard):
            stack.enter_context(ring.sharing.watching_for_noise())
        stack.enter_context(own_random_stream(ring.transport.rank, shard.device))
        share = len(shard.slots) / shard.batch.length
        stack.enter_context(families.whole_row_noise(ring.decoder.get_input_embeddings(), share))
        if shard.offloader:
            stack.enter_context(offloading(shard.offloader, len(shard.slots)))
        outputs = forward(**local_inputs)
    _finish(ring, step, shard, outputs)
    return outputs


def _finish(ring: ModelOnRing, step: Step, shard: Shard, outputs: Any) -> None:
    shard.finish()
    ring.averaging.watch(outputs)
    ring.counter.count(shard, step.survey)
    if ring.after_forward:
        ring.after_forward(shard)


@torch.compiler.disable
def _restore(step: Step, shard: Shard, outputs: Any) -> Any:
    last = outputs.get("last_hidden_state")
    for name, value in outputs.items():
        if name == "hidden_states" and not step.receive_hidden and isinstance(value, tuple) and value[-1] is last:
            outputs[name] = *_whole(step, shard, name, value[:-1]), outputs.last_hidden_state  # one tensor, as it was
        elif name == "last_hidden_state" and step.receive_hidden:
            step.receive_hidden(shard, value)
            outputs[name] = step.single_token = value[:, :1].detach()
        elif name == "pooler_output":
            outputs[name] = families.pool(step.decoder, outputs.last_hidden_state)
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
        raise UnsupportedError(f"The model returns {name}, which ringspan cannot put back in the row's order.")
    if step.shards_outputs:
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
        elif step.runs_own_code:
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


class Generate:
    """`model.generate` needs no other rank of the ring. `ringspan.generate` is in generation/."""

    def __init__(self, ring: ModelOnRing) -> None:
        self.ring = ring

    def __call__(self, model: Any, generate: Method, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, FSDPModule) for module in model.modules()):
            kwargs.setdefault("synced_gpus", True)  # a rank that is done must go on serving its weights
        with self.ring.unsharded():
            return generate(*args, **kwargs)
