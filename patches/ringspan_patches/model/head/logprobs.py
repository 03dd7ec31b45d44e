"""`ringspan.token_logprobs`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.utils import ModelOutput

from ringspan.nn.intercept import Method
from ringspan.nn.loss import IGNORED, token_losses
from ringspan.schedule.ranges import to_device
from ringspan_patches.model.batch import tokens_of
from ringspan_patches.model.call import Step
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.head.local import LocalHead
from ringspan_patches.model.on_ring import ring_of
from ringspan_patches.model.targets import Targets, check_labels, read_targets

_IS_REFERENCE = "_ringspan_reference"


def token_logprobs(model: nn.Module, **inputs: Any) -> Tensor:
    """Each next token's log-probability, without the full logits. Every rank of a ring must call it alike.

    Args:
        model: A causal language model that is on a ring, or a wrapper around one.
        **inputs: The arguments of the model's forward, such as `input_ids` and `attention_mask`. The tokens that are
            scored are `labels` if given, else `input_ids`.

    Returns:
        A differentiable tensor [batch, length - 1], the same on every rank of the ring. An entry is zero where the
        label is -100, and where the token or the one before it is padding.

    Raises:
        ValueError: The model is not on a ring or has no language-model head, or a label is outside the vocabulary.
    """
    if any(_IS_REFERENCE in vars(module) for module in model.modules()):
        return plain_logprobs(model, inputs).logprobs
    if not any(map(ring_of, model.modules())):
        raise ValueError(
            "token_logprobs needs a model that has been through `parallelize` or `balance`, or prepared after `enable`."
        )
    # It goes through the model's own forward, because DDP, FSDP and ZeRO act only around that.
    return model(**inputs | {"use_cache": False}, _wanted="logprobs").logprobs


def allow_without_a_ring(model: nn.Module) -> None:
    """For the plain model that `verify` compares with."""
    vars(model)[_IS_REFERENCE] = True


@dataclass
class _Logprobs(ModelOutput):
    logprobs: Tensor | None = None


def plain_logprobs(forward: Method, inputs: dict[str, Any]) -> Any:
    """From the whole logits of a model that runs unsharded."""
    logits = forward(**_without_labels(inputs)).logits
    return _Logprobs(_from_whole_logits(logits, read_targets(_scored(inputs), logits.shape[-1]))[:, :-1].clone())


def forward_logprobs(step: Step, head: Head, forward: Method, inputs: dict[str, Any]) -> _Logprobs:
    targets = step.targets(_scored(step.on_host(inputs)))
    inputs = _without_labels(inputs)
    if step.decision.head == "tiled logprobs":
        with LocalHead(step, head) as local:
            forward(**inputs)
            logprobs = local.logprobs(targets)
    else:
        logprobs = _from_whole_logits(forward(**inputs).logits, targets)
    return _Logprobs(logprobs[:, :-1].clone())  # FSDP's backward hook on a view would not survive an edit in place


def _without_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != "labels"}


def _scored(inputs: dict[str, Any]) -> dict[str, Any]:
    """The forward's arguments, with the labels that are scored."""
    labels = inputs.get("labels")
    if labels is None:
        if inputs.get("input_ids") is None:
            raise ValueError("token_logprobs needs input_ids, or labels beside inputs_embeds.")
        labels = tokens_of(inputs).long()
    check_labels(inputs | {"labels": labels})
    if isinstance(mask := inputs.get("attention_mask"), Tensor) and mask.shape == labels.shape:
        is_padding = mask.to(labels.device) == 0
        labels = labels.masked_fill(is_padding | pad(is_padding[:, :-1], (1, 0)), IGNORED)
    return inputs | {"labels": labels, "shift_labels": None}


def _from_whole_logits(logits: Tensor, targets: Targets) -> Tensor:
    return -token_losses(logits.flatten(0, 1), to_device(targets.ids.flatten(), logits.device)).view(targets.ids.shape)
