"""The model's own forward under each choice of head, but for log-probabilities."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from ringspan.nn.intercept import Arguments, Method, swapped
from ringspan.nn.loss import IGNORED
from ringspan.schedule.ranges import to_device
from ringspan.sharded import all_plain
from ringspan_patches.model.call import LocalHiddenStates, Step
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.head.deferred import DeferredOutputs
from ringspan_patches.model.head.local import LocalHead
from ringspan_patches.model.head.rehearsal import fused_keywords
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.targets import Targets, at_their_columns, read_targets


def forward_on_the_full_batch(ring: ModelOnRing, step: Step, forward: Method, arguments: Arguments) -> Any:
    """The model's code runs unchanged, on a decoder's output that is gathered or is a sharded tensor."""
    unfused = dict.fromkeys(fused_keywords(ring.model), False) if step.inputs["output_logits"] else {}
    with _zero_without_targets(ring.model, step) if step.decision.head == "loss" else nullcontext():
        outputs = arguments.call(forward, **unfused)
    return all_plain(outputs) if step.decision.outputs == "sharded inside" else outputs


def forward_without_head(ring: ModelOnRing, step: Step, forward: Method, arguments: Arguments) -> Any:
    """With labels, the loss is only what the model adds to the cross-entropy, which is its router's."""
    with ring.run(replace(step, receiver=LocalHiddenStates())):
        if arguments.named.get("labels") is None:
            return arguments.call(forward)
        zero = torch.zeros((), dtype=torch.float32, device=step.device)
        with swapped(ring.model, "_loss_function", lambda *_, **__: zero):
            return arguments.call(forward, **dict.fromkeys(fused_keywords(ring.model), False))


def forward_on_local_tokens(
    step: Step, head: Head, forward: Method, inputs: dict[str, Any], run_again: Callable[[Method, dict[str, Any]], Any]
) -> Any:
    """The loss comes from each rank's own tokens. Logits are computed only if they are read."""
    ring, is_fused, output_logits = head.ring, step.decision.head == "fused loss", step.inputs["output_logits"]
    inputs, return_dict = inputs | {"return_dict": True}, inputs.get("return_dict")
    all_positions = {name: x for name, x in inputs.items() if name != "logits_to_keep"}
    with LocalHead(step, head) as local:
        outputs = (_with_fused_loss if is_fused else _with_tiled_loss)(step, local, forward, all_positions)
    replaced: dict[str, Any] = {"logits": None}  # as Liger's own forward leaves them
    if step.decision.has_unknown_reader and not ring.is_pipeline_stage:
        again = partial(run_again, forward, inputs | {"output_logits": output_logits})
        replaced |= DeferredOutputs.of(step, local, outputs, again, has_logits=not is_fused and output_logits is None)
    outputs = type(outputs)(**{**outputs, **replaced})
    as_dict = ring.model.config.return_dict if return_dict is None else return_dict
    return outputs if as_dict else outputs.to_tuple()


def _with_tiled_loss(step: Step, local: LocalHead, forward: Method, inputs: dict[str, Any]) -> Any:
    """Only the loss function is replaced, so the model still adds its router's loss."""
    model = local.head.ring.model
    causal = model.loss_function is ForCausalLMLoss

    @torch.compiler.disable
    def loss_function(logits: Tensor, *args: Any, **keywords: Any) -> Tensor:
        # Not every family hands on all of the step's keywords, so these count and not the step's.
        targets = _targets_of_call(step, causal, *args, **keywords)
        return local.loss(at_their_columns(targets, step.on_host(step.inputs)))

    with swapped(model, "_loss_function", loss_function):
        return forward(**inputs)


def _with_fused_loss(step: Step, local: LocalHead, forward: Method, inputs: dict[str, Any]) -> Any:
    """Liger's own loss, on this rank's tokens, gives this rank's share."""
    targets = step.targets(step.inputs)
    for_the_loss = "labels", "shift_labels", "num_items_in_batch", "skip_logits"
    outputs = forward(**{name: value for name, value in inputs.items() if name not in for_the_loss})
    outputs["loss"] = local.loss(targets, fused_keywords(local.head.ring.model))
    return outputs


def _zero_without_targets(model: Any, step: Step) -> AbstractContextManager[None]:
    """Inside, the stock loss of a batch without any target is 0, as the tiled one is, and not 0 / 0."""
    labels = step.on_host(step.inputs)["labels"]
    if not (isinstance(labels, Tensor) and labels.ndim == 2 and model.loss_function is ForCausalLMLoss):
        return nullcontext()
    if labels.is_meta or step.inputs.get("shift_labels") is not None or (labels[:, 1:] != IGNORED).any():
        return nullcontext()
    return swapped(model, "_loss_function", partial(_loss_over_at_least_one, step))


def _targets_of_call(
    step: Step, causal: bool, labels: Tensor, vocab_size: int, *count: Any, **keywords: Any
) -> Targets:
    """From the arguments that follow the logits in a call of transformers' loss function."""
    keywords |= dict(zip(("num_items_in_batch", "ignore_index", "shift_labels"), count, strict=False))
    return read_targets(step.on_host(keywords | {"labels": labels}), vocab_size, causal)


def _loss_over_at_least_one(step: Step, logits: Tensor, *args: Any, **keywords: Any) -> Tensor:
    targets = _targets_of_call(step, True, *args, **keywords)
    ids = to_device(targets.ids, logits.device)
    return ForCausalLMLoss(logits, ids, logits.shape[-1], targets.divisor(logits.device), shift_labels=ids)
