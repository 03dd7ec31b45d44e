"""One forward of a model on the ring, from top to bottom. Every rank gets the whole batch, and returns all results.

    ModelForward        begin a `Call`, and decide how it runs
      DecoderForward    read the batch, lay it out, run the layers on this rank's shard, restore the batch's order
    ModelForward        the head and the loss

In between runs the model's own code, which is what calls the decoder.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from ringspan.comm.host_copies import HostCopies
from ringspan.comm.timeline import named
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Arguments, Method
from ringspan.nn.randomness import own_random_stream
from ringspan.sharded.offload import offloading
from ringspan_patches.model.absent_cache import note_absent_cache
from ringspan_patches.model.agreement import compare_inputs
from ringspan_patches.model.attention import NeedsGeneralPath, naming_the_ring
from ringspan_patches.model.batch import Batch, read_by_the_host, with_padding_mask
from ringspan_patches.model.call import Call, Decision, Step
from ringspan_patches.model.decide import History, decide, decide_for_a_part
from ringspan_patches.model.embeddings import full_sequence_noise
from ringspan_patches.model.general.decoder import run_on_sharded_tensors
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.head.logprobs import forward_logprobs, plain_logprobs
from ringspan_patches.model.head.loss import forward_on_local_tokens, forward_on_the_full_batch, forward_without_head
from ringspan_patches.model.head.scores import Scoring, forward_scores
from ringspan_patches.model.inputs import (
    check_inputs,
    check_masks,
    check_padding,
    make_shard,
    read_inputs,
    take_local_inputs,
)
from ringspan_patches.model.keywords import CACHE_NAMES, REFUSALS
from ringspan_patches.model.on_ring import HeadAlone, ModelOnRing, Unsharded
from ringspan_patches.model.outputs import restore_from_the_general_path, restore_outputs
from ringspan_patches.model.probe.checks import UNPROBED, Findings
from ringspan_patches.model.registry import undeclared_modules
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.survey import Survey


class ModelForward:
    """Intercepts the forward of the outermost transformers model."""

    def __init__(self, ring: ModelOnRing, head_owner: Any) -> None:
        """`head_owner` is the innermost model that has output embeddings, if there are any."""
        self.ring, self.head_owner, self._history = ring, head_owner, History()

    def __call__(
        self,
        model: Any,
        forward: Method,
        /,
        *args: Any,
        output_logits: bool | None = None,
        _wanted: Literal["logprobs", "layers"] | None = None,  # for `token_logprobs`, and for a pipeline's early stages
        _scoring: Scoring | None = None,  # what a trainer wants of the logits, in place of "logprobs"
        **kwargs: Any,
    ) -> Any:
        ring, kwargs = self.ring, with_padding_mask(kwargs)
        if isinstance(ring.running, Unsharded):  # generation, where each token's overhead counts
            return forward(*args, **kwargs)
        arguments = Arguments(model, args, kwargs)
        head = None if self.head_owner is None else Head(ring, forward, self.head_owner)
        inputs = arguments.named | {"output_logits": output_logits, "_wanted": _wanted}
        with new_step(ring, inputs, partial(decide, head=head, history=self._history)) as step:
            if _scoring is not None:
                return forward_scores(_scoring, step, head, forward, arguments.named)
            if step is None:
                return plain_logprobs(forward, arguments.named) if _wanted == "logprobs" else forward(*args, **kwargs)
            match step.decision.head:
                case "tiled loss" | "fused loss" if head:
                    return forward_on_local_tokens(step, head, forward, arguments.named, self._run_again)
                case "logprobs" | "tiled logprobs" if head:
                    return forward_logprobs(step, head, forward, arguments.named)
                case "none":
                    return forward_without_head(ring, step, forward, arguments)
            return forward_on_the_full_batch(ring, step, forward, arguments)

    def _run_again(self, forward: Method, inputs: dict[str, Any]) -> Any:
        """For lazy outputs that are read although their padding was skipped."""
        self._history.caller_reads_padding = True
        return self(self.ring.model, forward, **inputs)


@contextmanager
def new_step(
    ring: ModelOnRing, inputs: Mapping[str, Any], decide: Callable[[ModelOnRing, Call], Decision] = decide_for_a_part
) -> Iterator[Step | None]:
    """Around a forward. It yields None for one that runs unsharded on each rank, as when it decodes with a cache."""
    if isinstance(ring.running, Unsharded):
        yield None
    elif (call := None if _is_decoding(ring, inputs) else _begin(ring, inputs)) is None:
        with ring.unsharded():
            yield None
    else:
        with ring.run(call), call.cleanup:
            step = Step(**vars(call), decision=decide(ring, call))
            with ring.run(step):
                yield step


@contextmanager
def current_step(ring: ModelOnRing, inputs: Mapping[str, Any]) -> Iterator[Step | None]:
    """Around a forward of a part of the model: the step that it belongs to, or a new one."""
    if isinstance(ring.running, Step):
        yield ring.running
    else:
        with new_step(ring, inputs) as step:
            yield step


def _is_decoding(ring: ModelOnRing, inputs: Mapping[str, Any]) -> bool:
    has_cache = any(inputs.get(name) is not None for name in CACHE_NAMES)
    if has_cache and torch.is_grad_enabled() and not ring.keeps_own_batch:
        raise UnsupportedError(REFUSALS["cache"])
    may_start = not (ring.is_pipeline_stage or inputs.get("_wanted") == "layers")  # a pipeline returns no cache
    return (has_cache and not torch.is_grad_enabled()) or (
        may_start and inputs.get("use_cache") is True and not torch.is_grad_enabled()
    )


@torch.compiler.disable
def _begin(ring: ModelOnRing, inputs: Mapping[str, Any]) -> Call | None:
    """Walk the modules once, since any may have been replaced, and copy the batch's integers to the host."""
    ring.until_the_next_step.close()
    survey = Survey(ring.root, ring.decoder)
    if not ring.findings.is_current(survey):
        ring.equip()
        ring.findings.restart(survey)
    outer = ring.running  # if the model calls itself, its config may name the ring by now
    attention = outer.attention if isinstance(outer, Call) else ring.decoder.config._attn_implementation or "eager"
    call = Call(
        inputs,
        ring.decoder,
        survey,
        ring.transport,
        ring.options,
        ring.device_for(inputs),
        attention,
        undeclared_modules(survey.decoder_modules, attention),
        HostCopies(read_by_the_host(inputs).values()),
        cleanup=ExitStack(),
        open_calls=[],
    )
    if any(feature.runs_plain(call) for feature in ring.features):
        return None
    for feature in ring.features if ring.caller.is_checked else ():
        feature.check(survey)
        feature.begin(call)
    if call.device.type != "meta":
        # A head in tiles calls the forward from inside it. accelerate's one autocast object then forgets its outside.
        kind = call.device.type
        call.cleanup.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
        call.cleanup.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
    return call


class Reading(NamedTuple):
    """What the fast path needs to know of a call."""

    batch: Batch
    findings: Findings


class DecoderForward:
    """Intercepts the decoder's forward. Whole batches go in and whole outputs come out, but the layers see a shard."""

    def __init__(self, ring: ModelOnRing) -> None:
        self.ring = ring

    def __call__(self, decoder: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        ring = self.ring
        if isinstance(ring.running, HeadAlone):
            return ring.running.outputs
        inputs = Arguments(decoder, args, kwargs).named
        with current_step(ring, inputs) as step:
            if step is None:
                return forward(*args, **kwargs)
            reading = _read_unless_general(ring, step, inputs)
            outputs = self.run(step, forward, inputs, reading)
        if reading is None:
            return outputs
        note_absent_cache(decoder, inputs, outputs)
        as_dict = decoder.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        return outputs if as_dict else outputs.to_tuple()

    def run(self, step: Step, forward: Method, inputs: Mapping[str, Any], reading: Reading | None) -> Any:
        ring = self.ring
        if reading is None:
            return _on_the_general_path(ring, step, forward, inputs)
        shard = _shard_for(ring, step, inputs, reading)
        outputs = run_layers(ring, step, shard, forward, local_inputs(ring, step, shard, inputs))
        return restore_outputs(step, shard, outputs)


@torch.compiler.disable
def _read_unless_general(ring: ModelOnRing, step: Step, inputs: Mapping[str, Any]) -> Reading | None:
    try:
        return None if step.decision.path == "general" else _read(ring, step, inputs)
    except NeedsGeneralPath:  # the stock code would be wrong on the bare shard
        if step.decision.path == "fast or refuse":
            raise
        return None


def lay_out(ring: ModelOnRing, step: Step, inputs: Mapping[str, Any], may_share: bool = True) -> Shard:
    """Spread the decoder's arguments over the ring, for the fast path."""
    return _shard_for(ring, step, inputs, _read(ring, step, inputs), may_share)


def _read(ring: ModelOnRing, step: Step, inputs: Mapping[str, Any]) -> Reading:
    check_masks(inputs)
    check_padding(ring, step, inputs)
    if step.decision.runs_user_code:
        compare_inputs(step, inputs)
        ring.follow_the_first_ranks_draws(step.device)  # for a head with dropout
    check_inputs(step, inputs)
    findings = ring.findings.look_up(ring.decoder, step.survey, inputs)
    return Reading(read_inputs(step, inputs, findings), findings)


@torch.compiler.disable
def _shard_for(
    ring: ModelOnRing, step: Step, inputs: Mapping[str, Any], reading: Reading, may_share: bool = True
) -> Shard:
    batch, findings = reading
    choices = (feature.choose_shard(step, batch, inputs, findings) for feature in ring.features if may_share)
    kind = next(filter(None, choices), Shard)
    with named("layout"):
        return make_shard(step, batch, inputs, kind)


@torch.compiler.disable
def local_inputs(ring: ModelOnRing, step: Step, shard: Shard, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's arguments for this rank's tokens."""
    local = take_local_inputs(step, shard, inputs)
    for feature in ring.features:
        feature.local_inputs(step, shard, inputs, local)
    if local.get("inputs_embeds") is not None:
        local["inputs_embeds"] = step.end_open_calls(local["inputs_embeds"])
    elif step.open_calls:
        step.end_open_calls(torch.zeros(()))
    return local


def run_layers(ring: ModelOnRing, step: Step, shard: Shard, forward: Method, local: dict[str, Any]) -> Any:
    """The decoder's own forward, on this rank's tokens. Its attention layers call the ring."""
    _before_layers(ring, step, shard)
    with ExitStack() as stack:
        stack.enter_context(naming_the_ring(step.survey.decoder_modules))
        stack.enter_context(shard.running())
        stack.enter_context(own_random_stream(shard.transport.rank, shard.device))
        share = len(shard.slots) / shard.batch.length
        stack.enter_context(full_sequence_noise(ring.decoder.get_input_embeddings(), share))
        if shard.offloader:
            stack.enter_context(offloading(shard.offloader, len(shard.slots)))
        outputs = forward(**local)
    _after_layers(ring, step, shard, outputs)
    return outputs


@torch.compiler.disable
def _on_the_general_path(ring: ModelOnRing, step: Step, forward: Method, inputs: Mapping[str, Any]) -> Any:
    """Undeclared code may read any position, so padding is computed and no prefix is shared."""
    if step.decision.runs_user_code:
        compare_inputs(step, inputs)
    check_inputs(step, inputs)
    step = step.deciding(path="general", computes_padding=True)
    with named("layout"):
        shard = make_shard(step, read_inputs(step, inputs, UNPROBED), inputs)
    run, outputs = run_on_sharded_tensors(ring, step, shard, forward, inputs)
    _after_layers(ring, step, shard, outputs)
    return restore_from_the_general_path(step, run, inputs, outputs)


@torch.compiler.disable
def _before_layers(ring: ModelOnRing, step: Step, shard: Shard) -> None:
    for feature in ring.features:
        feature.before_layers(step, shard)


@torch.compiler.disable
def _after_layers(ring: ModelOnRing, step: Step, shard: Shard, outputs: Any) -> None:
    shard.finish()
    ring.averaging.watch(outputs)
    for feature in ring.features:
        feature.after_layers(step, shard)
