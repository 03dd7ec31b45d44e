"""The option outputs="auto": outputs are sharded only where a program that expects plain tensors could not tell.

A sharded tensor differs from a plain one in two ways. All ranks must read it together, and it has no memory to hand
to a kernel. So all code that will see it must be a library's own, in plain torch.
"""

import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.loss import loss_utils

from ringspan import remedies
from ringspan.errors import PerformanceWarning
from ringspan_patches.model.batch import tokens_of
from ringspan_patches.model.call import Step
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.provenance import (
    LIGER,
    TRANSFORMERS,
    forward_author,
    hooked_module,
    is_plain_torch,
    written_by,
)

LARGE_LOGITS = 2**30  # bytes
UNKNOWN_READER = "an unknown reader of the outputs"  # the name of the question `has_unknown_reader`

Choice = Literal["whole", "sharded", "sharded inside"]  # the last is gathered when the model's forward returns


@torch.compiler.disable
def choose_outputs(step: Step, head: Head | None) -> Choice:
    """`head` is None for a bare decoder, and for a classifier."""
    if step.options.outputs != "auto" or step.transport.size == 1:
        return "sharded" if step.shards_outputs else "whole"
    if step.on_any_rank[UNKNOWN_READER]:
        return "whole"
    return "sharded inside" if head is None else "sharded"


def has_unknown_reader(ring: ModelOnRing, head: Head | None, step: Step) -> bool:
    """Whether code that may expect plain tensors will see the decoder's outputs on this rank."""
    if head is None:
        wants_all_layers = step.inputs.get("output_hidden_states", ring.decoder.config.output_hidden_states)
        caller_sees_them = len(ring.path) == 1 or wants_all_layers  # else it gets only a classifier's small results
    else:
        caller_sees_them = not ring.only_a_trainer_reads
    return bool(caller_sees_them) or not _only_libraries_see_them(step, ring, head, step.inputs)


@torch.compiler.disable
def whole_logits_cannot_fit(step: Step, head: Head, inputs: Mapping[str, Any]) -> bool:
    """Then no program can be counting on them. If they are only large, this warns."""
    ring, keep = head.ring, inputs.get("logits_to_keep", 0)
    tokens = inputs.get("input_ids") if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
    if step.options.outputs != "auto" or step.transport.size == 1 or not isinstance(tokens, Tensor):
        return False
    rows, length = tokens_of(inputs).shape[:2]
    kept = len(keep) if isinstance(keep, Tensor) else min(keep or length, length)
    # At least the logits in 16 bits, and for a loss their fp32 copy or log-softmax.
    size = rows * kept * ring.decoder.config.vocab_size * (2 if inputs.get("labels") is None else 6)
    if size < LARGE_LOGITS or inputs.get("skip_logits"):
        return False
    may_be_counted_on = size <= _memory_of(step.device) or not _only_libraries_see_them(step, ring, head, inputs)
    if not ring.on_any_rank(may_be_counted_on, step.device):
        return True
    warnings.warn(
        "Every rank builds the whole batch's logits, which take over 1 GiB. "
        f"With {remedies.option('outputs', 'sharded')}, each holds only its own tokens'. "
        f"{remedies.option('outputs', 'whole')} silences this warning.",
        PerformanceWarning,
        stacklevel=1,
    )
    return False


def is_large(logits: Tensor) -> bool:
    return logits.numel() * logits.element_size() >= LARGE_LOGITS


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _only_libraries_see_them(step: Step, ring: ModelOnRing, head: Head | None, inputs: Mapping[str, Any]) -> bool:
    inside = set(ring.model.modules())
    wrappers = [module for module in (ring.root, *step.survey.names) if module not in inside]
    heads = (
        head.modules
        if head
        else [each for child in ring.model.children() if child not in ring.path for each in child.modules()]
    )
    # With labels, Liger's forward hands its kernel the hidden states.
    authors = (TRANSFORMERS,) if inputs.get("labels") is not None else (TRANSFORMERS, LIGER)
    losses = ring.model.loss_function, loss_utils.fixed_cross_entropy, nn.functional.cross_entropy
    return (
        all(forward_author(module) in authors for module in ring.path[:-1])
        and is_plain_torch([*wrappers, *heads])
        and all(written_by(function, TRANSFORMERS, "torch.") for function in losses)
        and not hooked_module([*wrappers, *ring.path, *heads])
    )
