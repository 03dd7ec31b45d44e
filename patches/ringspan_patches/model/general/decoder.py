"""The decoder's forward on the general path."""

import inspect
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.comm.host_link import gather_on_host
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Method, intercepting, plain_method, swapped
from ringspan.schedule.ranges import to_device
from ringspan.sharded import ShardedTensor
from ringspan.sharded.offload import offloading
from ringspan_patches.model.attention import RingMask, ring_masks
from ringspan_patches.model.batch import tokens_of
from ringspan_patches.model.call import Step
from ringspan_patches.model.general.islands import prepare_islands
from ringspan_patches.model.general.masks import make_mask, sharded_mask
from ringspan_patches.model.general.rank_hooks import serving_hooks
from ringspan_patches.model.general.run import GeneralRun
from ringspan_patches.model.keywords import CACHE_NAMES
from ringspan_patches.model.mask_stand_ins import making_masks
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.shard import Shard


@torch.compiler.disable
def run_on_sharded_tensors(
    ring: ModelOnRing, step: Step, shard: Shard, forward: Method, inputs: Mapping[str, Any]
) -> tuple[GeneralRun, Any]:
    """The decoder's outputs are sharded, or plain where its code has gathered them."""
    _require_the_same_code(ring, step)
    ring.follow_the_first_ranks_draws(step.device)
    for feature in ring.features:
        feature.before_general_layers(step, shard)
    with ExitStack() as stack:
        hooked = stack.enter_context(serving_hooks(ring, step.survey.in_decoder, step.device))
        run = GeneralRun(shard, step.undeclared, hooked, partial(ring.on_any_rank, device=step.device))
        prepare_islands(step.survey.in_decoder, step.undeclared)
        for config in step.survey.text_configs:  # a model around the decoder may have named the ring
            stack.enter_context(swapped(config, "_attn_implementation_internal", step.attention))
        stack.enter_context(making_masks(partial(make_mask, shard, run.spread())))
        stack.enter_context(intercepting(ring.decoder.get_input_embeddings(), partial(_embed, run, step)))
        stack.enter_context(ring.averaging.watching_inside(step.survey.in_decoder))
        if shard.offloader:
            stack.enter_context(offloading(shard.offloader, len(shard.slots)))
        with torch.compiler.set_stance("force_eager"):
            outputs = forward(**_arguments(run, step, inputs))
    return run, outputs


def _require_the_same_code(ring: ModelOnRing, step: Step) -> None:
    """An island sends other messages than undeclared code does, so ranks that differ would wait for each other."""
    if step.device.type == "meta":
        return
    names = [step.survey.names[each] for each in step.survey.in_decoder if each in step.undeclared]
    hashes = torch.tensor([zlib.crc32(repr(names).encode())], device="cpu")
    for ranks in ring.transport, ring.replicas_in_step():
        if ranks is not None and ranks.size > 1:
            hashes = gather_on_host(hashes, ranks, step.device)
    if len(hashes.unique()) > 1:
        raise UnsupportedError(
            "The ranks differ in which modules run custom code (on this rank: "
            f"{shorten(', '.join(names), 200, placeholder=' ...') or 'none'}). Patch or replace a module on all "
            "ranks. To log on one rank, use a forward hook."
        )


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
    mask: Any = inputs.get("attention_mask")
    for name, x in inputs.items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 and x.shape[:2] == shape and x is not mask:
            arguments[name] = run.sharded(x)
    if inputs.get("inputs_embeds") is not None:
        arguments["inputs_embeds"] = step.end_open_calls(arguments["inputs_embeds"])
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
    return sharded_mask(run.shard, run.spread(), made.function, dtype)
