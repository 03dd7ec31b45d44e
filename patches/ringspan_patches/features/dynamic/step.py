"""The decoder's forward under dynamic context parallelism.

own batch -> pool the integers -> place -> fetch any vectors -> layers -> head, or results to their owners
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan.comm.timeline import named
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Arguments, Method, intercepting
from ringspan.schedule.layout import Layout, zigzag_over
from ringspan.schedule.placement import SubRing
from ringspan.schedule.pooling import place_pooled
from ringspan.schedule.ranges import to_device
from ringspan_patches.features.dynamic.batch import Members, pool_batches
from ringspan_patches.features.dynamic.exchange import Exchange
from ringspan_patches.features.dynamic.head import PooledHiddenStates
from ringspan_patches.features.dynamic.offers import per_token_inputs
from ringspan_patches.features.dynamic.pooling import Pooling
from ringspan_patches.features.media.deepstack import DEEPSTACK, IS_IMAGE, apart_again, beside_the_embeddings
from ringspan_patches.model.call import LocalHiddenStates, Step
from ringspan_patches.model.embeddings import needs_highest_position
from ringspan_patches.model.inputs import make_shard, take_local_inputs
from ringspan_patches.model.layers import kind_of
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.output_gradients import refuse_gradient_watchers
from ringspan_patches.model.outputs import restore_outputs
from ringspan_patches.model.probe.checks import Findings
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.step import DecoderForward, Reading, run_layers


class PooledDecoderForward(DecoderForward):
    def __init__(self, ring: ModelOnRing, pooling: Pooling) -> None:
        super().__init__(ring)
        self._pooling = pooling

    def run(self, step: Step, forward: Method, inputs: Mapping[str, Any], reading: Reading | None) -> Any:
        members = torch.compiler.disable(self._pooling.agree)(step, reading and reading.batch, inputs)
        if reading is None or members is None:
            return super().run(step, forward, inputs, reading)
        exchange, local = self._lay_out(step, members, inputs, reading.findings)
        with ExitStack() as stack:
            for rope in step.decoder.children() if needs_highest_position(step.decoder.config) else ():
                if "rope_type" in vars(rope):
                    stack.enter_context(intercepting(rope, partial(_angles_from_the_owners, exchange)))
            outputs = run_layers(self.ring, step, exchange.shard, forward, local)
        return _return_to_owners(step, exchange, inputs, outputs)

    @torch.compiler.disable
    def _lay_out(
        self, step: Step, members: Members, inputs: Mapping[str, Any], findings: Findings
    ) -> tuple[Exchange, dict[str, Any]]:
        """Also the decoder's arguments for the tokens that this rank computes."""
        own, tensors, on_host = members.own, per_token_inputs(inputs), step.on_host(inputs)
        vectors = {name: x for name, x in tensors.items() if x.is_floating_point()}
        integers = {name: on_host[name] for name in tensors if name not in vectors}
        if deepstack := max(offer.deepstack_layers for offer in members.offers):
            vectors["inputs_embeds"] = beside_the_embeddings(inputs, deepstack)
            integers[IS_IMAGE] = torch.zeros_like(own.real) if inputs.get(DEEPSTACK) is None else on_host[IS_IMAGE]
        # Equal tokens differ if their places in their sequences matter, or their owners' RoPE frequencies.
        if any(kind_of(module).reads_token_index for module in step.survey.in_decoder):
            integers[_INDEX] = torch.arange(own.length, device="cpu").expand(own.rows, -1)
        if needs_highest_position(step.decoder.config):
            integers[_OWNER] = torch.full((own.rows, own.length), members.transport.rank, device="cpu")
        with named("layout"):
            batch, pooled = pool_batches(members, integers)
            on_the_pool = replace(step, transport=members.transport)
            choices = (
                each.choose_shard(on_the_pool, batch, pooled, findings) for each in self.ring.features if not vectors
            )
            kind = next(filter(None, choices), None) or partial(_PlacedShard, self._place(members, batch.doc_lengths))
            shard = make_shard(on_the_pool, batch, inputs, kind, may_need_a_spare=False)
        if _INDEX in pooled:
            shard.columns = shard.take(pooled[_INDEX])[0]

        exchange = Exchange(members, shard)
        others = {name: x for name, x in inputs.items() if name not in (*tensors, DEEPSTACK, IS_IMAGE)}
        local = take_local_inputs(step, shard, others | {name: pooled[name] for name in tensors if name in pooled})
        for name, x in vectors.items():
            x = step.end_open_calls(x) if name == "inputs_embeds" else x
            if not x.requires_grad and any(offer.vectors_need_gradient for offer in members.offers):
                x = x.detach().requires_grad_()  # this rank must pass the others' gradients on
            local[name] = exchange.from_owners(members.computed(x))[None]
        if deepstack:
            local |= apart_again(local["inputs_embeds"], pooled[IS_IMAGE][:, shard.slots], deepstack)
        step.end_open_calls(torch.zeros(()))
        return exchange, local

    def _place(self, members: Members, lengths: list[int]) -> list[SubRing]:
        homes = [rank for rank, offer in enumerate(members.offers) for _ in range(offer.documents)]
        return place_pooled(lengths, self._pooling.flops(lengths), homes, members.transport.size, self._pooling.machine)


_INDEX, _OWNER = "index in the sequence", "owner"


class _PlacedShard(Shard):
    def __init__(self, sub_rings: list[SubRing], *arguments: Any) -> None:
        self._sub_rings = sub_rings
        super().__init__(*arguments)

    def _make_layout(self, sub_rings: bool) -> Layout:
        return zigzag_over(self.batch.doc_lengths, self._sub_rings, self.transport.size)


@torch.compiler.disable
def _angles_from_the_owners(exchange: Exchange, rope: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Such a RoPE scales by the highest position of its own batch, and remembers that. So each owner runs it."""
    own = exchange.members.own
    slots = torch.cat([own.slots, own.positions.argmax()[None] % (own.rows * own.length)])
    positions = to_device(own.positions.flatten(-2)[..., None, slots], exchange.shard.device)
    arguments = Arguments(rope, args, kwargs)
    positions = positions.expand(*arguments.named["position_ids"].shape[:-1], -1)
    angles = arguments.call(forward, position_ids=positions)  # each [..., tokens, frequencies]
    return tree_map_only(Tensor, lambda x: exchange.from_owners(x.movedim(-2, 0)[:-1]).movedim(0, -2), angles)


@torch.compiler.disable
def _return_to_owners(step: Step, exchange: Exchange, inputs: Mapping[str, Any], outputs: Any) -> Any:
    """From [1, local tokens, ...] to this rank's own batch. A head on local tokens gets those instead."""
    shard, last, receiver = exchange.shard, outputs["last_hidden_state"], step.receiver
    names = [name for name in outputs if name != "pooler_output"]  # that is worked out again
    is_read = receiver is None or (step.decision.has_unknown_reader and step.decision.head == "tiled loss")
    wanted = tree_leaves([outputs[name] for name in names if is_read or name != "last_hidden_state"])
    tensors = {id(x): x for x in wanted if isinstance(x, Tensor)}
    by_slot = [shard.for_each_slot(x if x.ndim == 2 and len(x) == len(shard.slots) else x[0]) for x in tensors.values()]
    if last.requires_grad:
        last.register_hook(partial(_refuse_own_gradients, step.survey.trainable))
    onward, arrived = exchange.to_owners(by_slot, last) if by_slot else (last, [])
    own = {key: mine if x.ndim == 2 else mine[None] for (key, x), mine in zip(tensors.items(), arrived, strict=True)}
    for name in names:
        outputs[name] = tree_map_only(Tensor, lambda x: own.get(id(x), x), outputs[name])

    own_shard = make_shard(step, exchange.members.own, inputs, may_need_a_spare=False)
    passing = None if receiver is None else _Passing(receiver, exchange, onward)
    outputs = restore_outputs(replace(step, receiver=passing), own_shard, outputs)
    for x in tree_leaves([outputs.get("hidden_states"), outputs.get("router_logits")]):
        if isinstance(x, Tensor) and x is not outputs["last_hidden_state"]:
            refuse_gradient_watchers(x)  # the next layer has gone on from another rank's tensor
    return outputs


class _Passing(LocalHiddenStates):
    """Hands the head the pooled tokens, in place of this rank's own."""

    def __init__(self, receiver: LocalHiddenStates, exchange: Exchange, pooled: Tensor) -> None:
        self._receiver, self._exchange, self._pooled = receiver, exchange, pooled

    def receive(self, shard: Shard, hidden: Tensor) -> Tensor:
        pooled: Any = PooledHiddenStates(self._exchange, shard, hidden)
        return self._receiver.receive(pooled, self._pooled)


def _refuse_own_gradients(trainable: list[tuple[nn.Module, str]], _: Tensor) -> None:
    """`torch.autograd.grad` for a weight would give the gradient of the tokens that this rank has computed."""
    if torch.autograd._is_checkpoint_valid():  # an ordinary backward
        return
    for module, name in trainable:
        try:
            torch._C._will_engine_execute_node(get_gradient_edge(module._parameters[name]).node)  # type: ignore[arg-type]
        except RuntimeError:  # torch's answer for a leaf that is asked for
            raise UnsupportedError(
                "Under dynamic context parallelism a rank computes other ranks' tokens, so torch.autograd.grad cannot "
                "give a weight's gradient for its own batch. Read `.grad` after backward(), or use a fixed cp."
            ) from None
