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

from ringspan.comm.host_copies import upload
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Arguments, Method, swapped
from ringspan.nn.loss import IGNORED
from ringspan.nn.sharded import all_plain
from ringspan.schedule.ranges import to_device
from ringspan_patches.model.batch import with_padding_mask
from ringspan_patches.model.head.alone import Head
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
from ringspan_patches.model.provenance import LIGER, forward_author
from ringspan_patches.model.step import Step
from ringspan_patches.model.targets import Targets, check_labels, labels_on_real_tokens, read_targets


class ModelForward:
    def __init__(self, ring: ModelOnRing, head_owner: Any) -> None:
        """`head_owner` is the innermost model that has output embeddings, if there are any."""
        self.ring, self.head_owner = ring, head_owner
        self._rehearsals = Rehearsals()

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
            inputs = self._checked(step, arguments.named, author)
            choice = choose_outputs(step, head)
            step.shards_outputs = choice != "whole"
            if self._wants_only_the_loss(inputs, author, output_logits):
                if head and head_may_be_local(step, head, inputs, self._rehearsals):
                    return self._without_logits(step, head, forward, inputs, fused=author == LIGER)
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
    def _checked(self, step: Step, inputs: dict[str, Any], author: str | None) -> dict[str, Any]:
        on_host = step.on_host(inputs)
        mask = on_host.get("attention_mask")
        if inputs.get("start_positions") is not None and mask is not None and not mask.all():
            raise UnsupportedError("An answer's softmax includes the padding, which is not computed. Do not pad.")
        if inputs.get("labels") is None or len(self.ring.path) == 1:
            return inputs
        causal = self.ring.model.can_generate()
        if causal and author:  # a forward of the user's own may take any labels
            check_labels(inputs)
        changed = {} if step.is_general else labels_on_real_tokens(on_host, causal)
        return inputs | {name: upload(labels, inputs[name].device) for name, labels in changed.items()}

    def _wants_only_the_loss(self, inputs: dict[str, Any], author: str | None, output_logits: bool | None) -> bool:
        if inputs.get("labels") is None or inputs.get("fused_lm_head"):  # TRL's head sees to itself
            return False
        if author == LIGER and inputs.get("skip_logits") is not None and not output_logits:
            return bool(inputs["skip_logits"])
        if output_logits is not None:
            return not output_logits
        keep = inputs.get("logits_to_keep", 0)
        return self.ring.model.training and not isinstance(keep, Tensor) and not keep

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

    def _without_logits(self, step: Step, head: Head, forward: Method, inputs: dict[str, Any], fused: bool) -> Any:
        with LocalHead(step, head) as local:
            run = self._with_fused_loss if fused else self._with_tiled_loss
            outputs = run(step, local, forward, inputs | {"return_dict": True})
        outputs = type(outputs)(**{**outputs, "logits": None})
        as_dict = self.ring.model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        return outputs if as_dict else outputs.to_tuple()

    def _with_tiled_loss(self, step: Step, local: LocalHead, forward: Method, inputs: dict[str, Any]) -> Any:
        """Only the loss function is replaced, so the model still adds its router's loss."""
        causal = self.ring.model.loss_function is ForCausalLMLoss

        @torch.compiler.disable
        def loss_function(logits: Tensor, *args: Any, **keywords: Any) -> Tensor:
            # Not every family hands on all of the step's keywords, so these count and not the step's.
            return local.loss(_targets_of_call(step, causal, *args, **keywords))

        with swapped(self.ring.model, "_loss_function", loss_function):
            return forward(**inputs)

    def _with_fused_loss(self, step: Step, local: LocalHead, forward: Method, inputs: dict[str, Any]) -> Any:
        """Liger's own loss, on this rank's tokens, gives this rank's share."""
        targets = step.targets(inputs)
        for_the_loss = "labels", "shift_labels", "num_items_in_batch", "skip_logits"
        outputs = forward(**{name: value for name, value in inputs.items() if name not in for_the_loss})
        outputs["loss"] = local.loss(targets, fused_keywords(self.ring.model))
        return outputs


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
