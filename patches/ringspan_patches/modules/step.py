"""One forward, from top to bottom. Every rank gets the whole batch, and returns all results.

The *outermost* call is that of the module, or of a part of it that is called by hand, such as an encoder:

    outermost call    compare the ranks' inputs, and give all ranks one random state
      entries         shard their input, if it is still plain
    outermost call    gather the outputs
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path

from ringspan import remedies
from ringspan.comm.host_memory import memory_of
from ringspan.errors import PerformanceWarning
from ringspan.modules.entries import Entry
from ringspan.modules.outputs import map_sharded, sharded_in
from ringspan.nn.averaging import tensors_in_graph
from ringspan.nn.intercept import Arguments, Method
from ringspan.sharded import ShardedTensor
from ringspan_patches.model.agreement import agree_on_inputs
from ringspan_patches.model.general.rank_hooks import serving_hooks
from ringspan_patches.model.head.alone import are_large_logits
from ringspan_patches.model.keywords import CACHE_NAMES
from ringspan_patches.model.mask_stand_ins import making_masks, pair_mask
from ringspan_patches.model.output_gradients import link_gradients
from ringspan_patches.model.registry import hooked_module
from ringspan_patches.model.survey import Survey
from ringspan_patches.modules.on_ring import ModuleOnRing, ModuleStep


class ModuleForward:
    """Intercepts the module, its blocks, the modules on the way to them, and the layers of its front end."""

    def __init__(self, ring: ModuleOnRing, entry: Entry | None, begins_steps: bool) -> None:
        self.ring, self._entry, self._begins_steps = ring, entry, begins_steps

    @torch.compiler.disable
    def __call__(self, module: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        ring, call = self.ring, partial(self._enter, module, forward, args, kwargs)
        if ring.running is not None:
            return call()
        if module is not ring.root and (step := ring.step_being_recomputed()):
            with _running(ring, step):
                return call()
        if not self._begins_steps:
            return forward(*args, **kwargs)
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return _run_unsharded(ring, call)
        return _run_step(ring, module, Arguments(module, args, kwargs).named, call)

    def _enter(self, module: nn.Module, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self.ring.running
        if self._entry is None or not step.shards:
            return forward(*args, **kwargs)
        outputs = self._entry(self.ring.layouts, module, forward, args, kwargs)
        first = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        if isinstance(first, ShardedTensor) and first.form.tokens > (step.largest.tokens if step.largest else 0):
            step.largest = first.form
        return outputs


def _run_step(ring: ModuleOnRing, module: nn.Module, inputs: dict[str, Any], call: Method) -> Any:
    ring.until_the_next_step.close()
    survey, device = Survey(ring.root, ring.root), ring.device_for(inputs)
    for feature in ring.features:
        feature.check(survey)
    (is_watched,) = agree_on_inputs(ring, survey, _flattened(inputs), device, bool(hooked_module([ring.root])))
    ring.follow_the_first_ranks_draws(device)

    # Decoding adds a token or two to a cache, which every rank then holds in full.
    decodes = not torch.is_grad_enabled() and any(inputs.get(name) is not None for name in CACHE_NAMES)
    first_node = torch.autograd._get_sequence_nr()
    with (
        serving_hooks(ring, survey.in_decoder, device) as hooked,
        ring.averaging.watching_inside(survey.in_decoder),
        _running(ring, step := ModuleStep(not decodes, hooked)),
    ):
        outputs = call()
    if nodes := range(first_node, torch.autograd._get_sequence_nr()):
        step.nodes = nodes
        ring.recent_steps.append(step)

    largest, step.largest = step.largest, None  # the record outlasts the batch
    for feature in ring.features if module is ring.root and not decodes else ():
        feature.after_module(largest)
    is_trainers = ring.caller.takes_sharded_outputs and module is ring.root and not is_watched
    if ring.options.outputs != "sharded" and not is_trainers:
        outputs = _gathered(ring, outputs, device)
    ring.averaging.watch(outputs)
    return outputs


def _run_unsharded(ring: ModuleOnRing, call: Method) -> Any:
    warnings.warn(
        "Under torch.func or forward-mode derivatives, every rank runs the full batch, because sharded tensors "
        "support neither.",
        PerformanceWarning,
        stacklevel=1,
    )
    with _running(ring, ModuleStep(shards=False, hooked=set())):
        return call()


@contextmanager
def _running(ring: ModuleOnRing, step: ModuleStep) -> Iterator[None]:
    make_mask = partial(pair_mask, ring.layouts) if step.shards else None
    # A compiled graph would be given sharded tensors, which have no memory of their shape.
    with ring.run(step), making_masks(make_mask), torch.compiler.set_stance("force_eager"):
        yield


def _flattened(inputs: dict[str, Any]) -> dict[str, Any]:
    """With each tensor of a list or a dict under a name of its own."""
    leaves = ((name, *each) for name, value in inputs.items() for each in tree_flatten_with_path(value)[0])
    return {name + keystr(path): leaf for name, path, leaf in leaves}


def _gathered(ring: ModuleOnRing, outputs: Any, device: torch.device) -> Any:
    # The model may have computed one result from another, as it does a loss from logits.
    has_several = len(list(tensors_in_graph(outputs))) > 1
    plain: dict[int, Tensor] = {}
    for x in sharded_in(outputs):
        if _fits(ring, x, device):
            whole = x.full_tensor()
            whole = whole if whole._base is None or not whole.requires_grad else whole.clone()  # FSDP wants no views
            plain[id(x)] = link_gradients(whole, x) if has_several else whole
    return map_sharded(lambda x: plain.get(id(x), x), outputs)


def _fits(ring: ModuleOnRing, x: ShardedTensor, device: torch.device) -> bool:
    """An output that exceeds the device stays sharded, since no working program gathers it."""
    size = x.numel() * x.element_size()
    if ring.options.outputs == "whole" or not are_large_logits(size):
        return True
    if not ring.on_any_rank(size <= memory_of(device), device):
        return False
    warnings.warn(
        f"Every rank gathers an output of shape {list(x.shape)}, which takes over 1 GiB. "
        f"With {remedies.option('outputs', 'sharded')}, each holds only its own tokens'. "
        f"{remedies.option('outputs', 'whole')} silences this warning.",
        PerformanceWarning,
        stacklevel=1,
    )
    return True
