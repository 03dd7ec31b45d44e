"""The decoder's forward on the general path."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.comm.host_link import any_rank
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Method, intercepting, plain_method, swapped
from ringspan.schedule.ranges import to_device
from ringspan.sharded import ShardedTensor
from ringspan.sharded.offload import offloading
from ringspan_patches.model.attention import RingMask, ring_masks
from ringspan_patches.model.batch import tokens_of
from ringspan_patches.model.call import Step
from ringspan_patches.model.general.islands import prepare_islands
from ringspan_patches.model.general.masks import ShardedMask, making_sharded_masks
from ringspan_patches.model.general.rank_hooks import RankHooks, hooks_of_each_rank
from ringspan_patches.model.general.run import GeneralRun
from ringspan_patches.model.keywords import CACHE_NAMES
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.shard import Shard


@torch.compiler.disable
def run_on_sharded_tensors(
    ring: ModelOnRing, step: Step, shard: Shard, forward: Method, inputs: Mapping[str, Any]
) -> tuple[GeneralRun, Any]:
    """The decoder's outputs are sharded, or plain where its code has gathered them."""
    ring.follow_the_first_ranks_draws(step.device)
    hooked, rank_hooks = _agree_on_hooks(ring, step)
    run = GeneralRun(shard, step.undeclared, hooked, partial(ring.on_any_rank, device=step.device))
    prepare_islands(step.survey.in_decoder, step.undeclared)
    with ExitStack() as stack:
        for config in step.survey.text_configs:  # a model around the decoder may have named the ring
            stack.enter_context(swapped(config, "_attn_implementation_internal", step.attention))
        stack.enter_context(making_sharded_masks(shard, run.spread(), step.attention))
        stack.enter_context(intercepting(ring.decoder.get_input_embeddings(), partial(_embed, run, step)))
        stack.enter_context(ring.averaging.watching_inside(step.survey.in_decoder))
        if shard.offloader:
            stack.enter_context(offloading(shard.offloader, len(shard.slots)))
        with torch.compiler.set_stance("force_eager"):
            outputs = forward(**_arguments(run, step, inputs))
    if rank_hooks is not None and ring.on_any_rank(rank_hooks.has_changed_something, step.device):
        raise UnsupportedError(
            "A hook that only some ranks of a ring have changes a module's input or output. Register it on all ranks."
        )
    return run, outputs


def _agree_on_hooks(ring: ModelOnRing, step: Step) -> tuple[set[nn.Module], RankHooks | None]:
    """The modules that have a hook on any rank, and what serves those that not all ranks of the ring have."""
    modules = step.survey.in_decoder
    if step.device.type == "meta":
        return set(), None
    in_the_ring = hooks_of_each_rank(modules, ring.transport, step.device)
    anywhere = set[Any]().union(*in_the_ring)
    on_some_ranks = defaultdict(set)
    for number, name in anywhere - set.intersection(*in_the_ring):
        on_some_ranks[number].add(name)
    hooked = {modules[number] for number, _ in anywhere}
    if replicas := ring.replicas_in_step():  # a trial of an island gathers weights
        flags = any_rank([module in hooked for module in modules], replicas, step.device)
        hooked = set(compress(modules, flags))
    if not on_some_ranks:
        return hooked, None
    rank_hooks = ring.until_the_next_step.enter_context(RankHooks())
    for number, names in sorted(on_some_ranks.items()):
        rank_hooks.serve(modules[number], names)
    return hooked, rank_hooks


def _embed(run: GeneralRun, step: Step, table: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The token IDs are plain, so this is where the hidden states begin to be sharded."""
    batch = run.shard.batch

    def is_per_token(x: Any) -> bool:
        return type(x) is Tensor and x.shape[:2] == (batch.rows, batch.length)

    if args and is_per_token(args[0]) and table not in run.undeclared:
        args = run.sharded(args[0]), *args[1:]
    vectors = forward(*args, **kwargs)
    return step.end_open_calls(run.sharded(vectors) if is_per_token(vectors) else vectors)


def _arguments(run: GeneralRun, step: Step, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's, with sharded vectors and masks, and no cache."""
    arguments = {name: x for name, x in inputs.items() if name not in CACHE_NAMES}
    shape = tokens_of(inputs).shape[:2]
    for name, x in inputs.items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 and x.shape[:2] == shape:
            arguments[name] = run.sharded(x)
    if inputs.get("inputs_embeds") is not None:
        arguments["inputs_embeds"] = step.end_open_calls(arguments["inputs_embeds"])
    mask: Any = inputs.get("attention_mask")
    if ring_masks(mask):
        dtype = tokens_of(inputs).dtype if step.attention == "eager" else torch.bool
        sharded = partial(_sharded_mask, run, dtype)
        arguments["attention_mask"] = (
            {kind: sharded(x) for kind, x in mask.items()} if isinstance(mask, dict) else sharded(mask)
        )
    if inputs.get("position_ids") is None and run.shard.batch.packed:  # they restart where `cu_seq_lens_q` says
        arguments["position_ids"] = to_device(run.shard.batch.positions, run.shard.device)
    parameters = inspect.signature(plain_method(step.decoder)).parameters
    takes_the_switch = "use_cache" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return arguments | {"use_cache": False} if takes_the_switch else arguments


def _sharded_mask(run: GeneralRun, dtype: torch.dtype, made: RingMask) -> ShardedTensor:
    return ShardedMask.of(run.shard, run.spread(), made.function, dtype)
