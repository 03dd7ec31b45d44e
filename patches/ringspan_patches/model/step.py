"""The model's own forward, which begins each step.

By default it runs unchanged, on a decoder's output that is whole or acts so. Where a call proves that the result
is the same, a language model's loss comes from each rank's own tokens instead, in tiles.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from ringspan.nn.intercept import Arguments, Method, swapped
from ringspan.nn.loss import IGNORED
from ringspan.schedule.ranges import to_device
from ringspan.sharded import all_plain
from ringspan_patches.model.batch import with_padding_mask
from ringspan_patches.model.call import Step
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.head.deferred import DeferredOutputs
from ringspan_patches.model.head.local import LocalHead
from ringspan_patches.model.head.logprobs import forward_logprobs
from ringspan_patches.model.head.outputs import (
    UNKNOWN_READER,
    choose_outputs,
    has_unknown_reader,
    whole_logits_cannot_fit,
)
from ringspan_patches.model.head.rehearsal import Rehearsals, fused_keywords
from ringspan_patches.model.head.shortcut import HOOKED, head_may_be_local, is_hooked
from ringspan_patches.model.on_ring import ModelOnRing, Unsharded
from ringspan_patches.model.padding import only_the_loss_reads, pools_real_tokens
from ringspan_patches.model.provenance import LIGER, forward_author
from ringspan_patches.model.targets import (
    Targets,
    at_their_columns,
    check_labels,
    keeps_some,
    kept_columns,
    labels_need_padding,
    read_targets,
)


class ModelForward:
    def __init__(self, ring: ModelOnRing, head_owner: Any) -> None:
        """`head_owner` is the innermost model that has output embeddings, if there are any."""
        self.ring, self.head_owner = ring, head_owner
        self._rehearsals = Rehearsals()
        self._has_run_again = False  # a caller has read the lazy outputs of a batch whose padding was skipped

    def __call__(
        self,
        model: Any,
        forward: Method,
        /,
        *args: Any,
        output_logits: bool | None = None,
        _wanted: Literal["logprobs", "layers"] | None = None,  # for `token_logprobs`, and for a pipeline's early stages
        **kwargs: Any,
    ) -> Any:
        kwargs = with_padding_mask(kwargs)
        if isinstance(self.ring.running, Unsharded):  # generation, where each token's overhead counts
            return forward(*args, **kwargs)
        arguments, head = Arguments(model, args, kwargs), self._head(forward)
        questions = {
            HOOKED: partial(is_hooked, self.ring, head),
            UNKNOWN_READER: partial(has_unknown_reader, self.ring, head),
        }
        with self.ring.step(arguments.named | {"output_logits": output_logits, "_wanted": _wanted}, questions) as step:
            if step is None:
                return forward(*args, **kwargs)
            author = forward_author(model)
            step.runs_own_code = author is None or not all(map(forward_author, self.ring.path[1:-1]))
            if _wanted == "layers":
                return self._without_head(step, head, forward, arguments)
            if _wanted == "logprobs":
                return forward_logprobs(step, head, forward, arguments.named)
            inputs = dict(arguments.named)
            self._read_labels(step, author, head)
            choice = choose_outputs(step, head)
            step.shards_outputs = choice != "whole"
            if self._wants_the_loss_first(inputs, author, output_logits):
                if head and _may_be_tiled(step) and head_may_be_local(step, head, inputs, self._rehearsals):
                    return self._on_local_tokens(step, head, forward, inputs, author == LIGER, output_logits)
                step.cleanup.enter_context(self._zero_without_targets(step, inputs))
            elif output_logits and author == LIGER:
                inputs |= dict.fromkeys(fused_keywords(model), False)
            if head and not inputs.get("fused_lm_head"):
                step.shards_outputs = step.shards_outputs or whole_logits_cannot_fit(step, head, inputs)
            outputs = arguments.call(forward, **inputs)
            return all_plain(outputs) if choice == "sharded inside" else outputs

    def _head(self, forward: Method) -> Head | None:
        """None for a bare decoder, and for a classifier, whose logits are small."""
        return None if self.head_owner is None else Head(self.ring, forward, self.head_owner)

    @torch.compiler.disable
    def _read_labels(self, step: Step, author: str | None, head: Head | None) -> None:
        """Check them, and see whether they or a classifier need the padding."""
        inputs, model = step.on_host(step.inputs), self.ring.model
        if head is None and not step.on_any_rank[UNKNOWN_READER] and pools_real_tokens(model, inputs):
            only_the_loss_reads(step)
        if inputs.get("labels") is not None and len(self.ring.path) > 1:
            if model.can_generate() and author:  # a forward of the user's own may take any labels
                check_labels(inputs)
            step.labels_need_padding = labels_need_padding(inputs, model.can_generate())

    def _wants_the_loss_first(self, inputs: dict[str, Any], author: str | None, output_logits: bool | None) -> bool:
        """Then logits are computed only if they are read."""
        if inputs.get("labels") is None or inputs.get("fused_lm_head"):  # TRL's head sees to itself
            return False
        if author == LIGER and inputs.get("skip_logits") is not None and not output_logits:
            return bool(inputs["skip_logits"])
        return self.ring.model.training if output_logits is None else not output_logits

    def _zero_without_targets(self, step: Step, inputs: dict[str, Any]) -> AbstractContextManager[None]:
        """As in the tiles, the library's loss is then 0, and not 0 / 0."""
        labels, model = step.on_host(inputs)["labels"], self.ring.model
        if not (isinstance(labels, Tensor) and labels.ndim == 2 and model.loss_function is ForCausalLMLoss):
            return nullcontext()
        if labels.is_meta or inputs.get("shift_labels") is not None or (labels[:, 1:] != IGNORED).any():
            return nullcontext()
        return swapped(model, "_loss_function", partial(_loss_over_at_least_one, step))

    def _without_head(self, step: Step, head: Head | None, forward: Method, arguments: Arguments) -> Any:
        """With labels, the loss is only what the model adds to the cross-entropy, which is its router's."""
        step.receive_hidden = lambda *_: None
        if arguments.named.get("labels") is None:
            return arguments.call(forward)
        step.shards_outputs = choose_outputs(step, head) != "whole"
        unfused = dict.fromkeys(fused_keywords(self.ring.model), False)
        zero = torch.zeros((), dtype=torch.float32, device=step.device)
        with swapped(self.ring.model, "_loss_function", lambda *_, **__: zero):
            return arguments.call(forward, **unfused)

    def _on_local_tokens(
        self, step: Step, head: Head, forward: Method, inputs: dict[str, Any], fused: bool, output_logits: bool | None
    ) -> Any:
        if not self._has_run_again:
            only_the_loss_reads(step)
        inputs, return_dict = inputs | {"return_dict": True}, inputs.get("return_dict")
        all_positions = {name: x for name, x in inputs.items() if name != "logits_to_keep"}
        with LocalHead(step, head) as local:
            outputs = (self._with_fused_loss if fused else self._with_tiled_loss)(step, local, forward, all_positions)
        replaced: dict[str, Any] = {"logits": None}  # as Liger's own forward leaves them
        if step.on_any_rank[UNKNOWN_READER] and not self.ring.is_pipeline_stage:
            again = partial(self._run_again, forward, inputs | {"output_logits": output_logits})
            replaced |= DeferredOutputs.of(step, local, outputs, again, has_logits=not fused and output_logits is None)
        outputs = type(outputs)(**{**outputs, **replaced})
        as_dict = self.ring.model.config.return_dict if return_dict is None else return_dict
        return outputs if as_dict else outputs.to_tuple()

    def _run_again(self, forward: Method, inputs: dict[str, Any]) -> Any:
        self._has_run_again = True
        return self(self.ring.model, forward, **inputs)

    def _with_tiled_loss(self, step: Step, local: LocalHead, forward: Method, inputs: dict[str, Any]) -> Any:
        """Only the loss function is replaced, so the model still adds its router's loss."""
        causal = self.ring.model.loss_function is ForCausalLMLoss

        @torch.compiler.disable
        def loss_function(logits: Tensor, *args: Any, **keywords: Any) -> Tensor:
            # Not every family hands on all of the step's keywords, so these count and not the step's.
            targets = _targets_of_call(step, causal, *args, **keywords)
            return local.loss(at_their_columns(targets, step.on_host(step.inputs)))

        with swapped(self.ring.model, "_loss_function", loss_function):
            return forward(**inputs)

    def _with_fused_loss(self, step: Step, local: LocalHead, forward: Method, inputs: dict[str, Any]) -> Any:
        """Liger's own loss, on this rank's tokens, gives this rank's share."""
        targets = step.targets(step.inputs)
        for_the_loss = "labels", "shift_labels", "num_items_in_batch", "skip_logits"
        outputs = forward(**{name: value for name, value in inputs.items() if name not in for_the_loss})
        outputs["loss"] = local.loss(targets, fused_keywords(self.ring.model))
        return outputs


@torch.compiler.disable
def _may_be_tiled(step: Step) -> bool:
    """The tiles give each position at most one target."""
    return not keeps_some(step.inputs) or kept_columns(step.on_host(step.inputs)) is not None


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
