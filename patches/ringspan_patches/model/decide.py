"""Making the `Decision` for a call. Each shortcut is taken only where all code that could tell is a library's own.

path      fast, unless the decoder has a hook or undeclared code
head      on local tokens, unless the loss or the head is not stock
outputs   sharded, unless code that may expect plain tensors gets them. All ranks must read a sharded tensor together,
          and it has no memory to hand to a kernel.
padding   skipped, unless a label is predicted from it or the caller's code gets outputs there
"""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss import loss_utils
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from ringspan import remedies
from ringspan.comm.host_memory import memory_of
from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.nn.intercept import plain_method
from ringspan_patches.model.agreement import agree
from ringspan_patches.model.batch import READY_MADE_MASK, is_ready_made, tokens_of
from ringspan_patches.model.call import Call, Decision, HeadChoice, OutputChoice, Step
from ringspan_patches.model.head.alone import Head, are_large_logits
from ringspan_patches.model.head.rehearsal import Rehearsals
from ringspan_patches.model.keywords import ROLES
from ringspan_patches.model.mixers import mixer_of
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.provenance import LIGER, TRANSFORMERS, written_by
from ringspan_patches.model.registry import (
    forward_author,
    hooked_module,
    is_plain_torch,
    undeclared_hooks,
    unknown_module,
)
from ringspan_patches.model.targets import check_labels, keeps_some, kept_columns, labels_need_padding

_CUSTOM_LOSS = "computes its loss in a way of its own"


@dataclass
class History:
    """What one model's earlier calls have shown."""

    rehearsals: Rehearsals = field(default_factory=Rehearsals)
    caller_reads_padding: bool = False  # it has read the lazy outputs of a batch whose padding was skipped


@torch.compiler.disable
def decide(ring: ModelOnRing, call: Call, head: Head | None, history: History) -> Decision:
    """For a call of the whole model. `head` is None for a bare decoder, and for a classifier."""
    hooked = hooked_module([*ring.path[1:], *(head.modules if head else ())])
    decision, (is_hooked, has_unknown_reader) = _choose_path(
        ring, call, hooked is not None, _has_unknown_reader(ring, call, head)
    )
    author, wanted = forward_author(ring.model), call.inputs["_wanted"]
    decision = replace(
        decision,
        runs_user_code=author is None or not all(map(forward_author, ring.path[1:-1])),
        may_be_hooked=is_hooked,
        has_unknown_reader=has_unknown_reader,
    )
    if wanted != "logprobs":
        decision = replace(decision, outputs=_choose_outputs(call, decision, head))
    if wanted == "layers":
        return replace(decision, head="none")

    hook = _describe_hook(call, hooked) if is_hooked else None
    if wanted == "logprobs":
        if head is None or not ring.model.can_generate():
            raise ValueError(f"token_logprobs needs a causal language model, not {type(ring.root).__name__}.")
        if obstacle := _obstacle_in_the_head(ring, call, head, None) or hook:
            return replace(_on_the_full_batch(ring, decision, obstacle), head="logprobs")
        return replace(decision, head="tiled logprobs", computes_padding=_computes_padding(ring, call, False, False))

    for_labels = _labels_need_padding(ring, call, author)
    wants_the_loss = _wants_the_loss_first(ring, call.inputs, author)
    if wants_the_loss and head and _has_one_target_for_each_token(call):
        if (obstacle := _obstacle_in_the_head(ring, call, head, history.rehearsals) or hook) is None:
            choice: HeadChoice = "fused loss" if author == LIGER else "tiled loss"
            # With sharded weights, a rank that reads its logits alone could not compute the padding afterwards.
            may_read_alone = ring.keeps_own_batch and has_unknown_reader and choice == "tiled loss"
            may_read_alone = may_read_alone and call.inputs["output_logits"] is None and ring.gathers_weights()
            padding = _computes_padding(ring, call, history.caller_reads_padding or may_read_alone, for_labels)
            return replace(decision, head=choice, computes_padding=padding)
        decision = _on_the_full_batch(ring, decision, obstacle)
    if head and not decision.shards_outputs and _full_logits_cannot_fit(ring, call, head):
        decision = replace(decision, outputs="sharded")
    is_pooled = head is None and not has_unknown_reader and _pools_real_tokens(ring.model, call.on_host(call.inputs))
    padding = _computes_padding(ring, call, not is_pooled, for_labels)
    return replace(decision, head="loss" if wants_the_loss else "outputs", computes_padding=padding)


@torch.compiler.disable
def decide_for_a_part(ring: ModelOnRing, call: Call) -> Decision:
    """For a call of the decoder by itself, or of a model around it that is not the outermost."""
    return _choose_path(ring, call)[0]


@torch.compiler.disable
def decide_for_a_trainers_head(ring: ModelOnRing, step: Step) -> Decision:
    """For a trainer that brings a head for local tokens. It may use that if the result's `head` is "none"."""
    decision = step.decision
    obstacle = None if all(map(forward_author, ring.path[1:-1])) else "runs code of its own around its decoder"
    if decision.may_be_hooked and not obstacle:
        hooked = hooked_module(ring.path[1:])
        obstacle = _describe_hook(step, hooked) if ring.on_any_rank(hooked is not None, step.device) else None
    if obstacle:
        return _on_the_full_batch(ring, decision, obstacle)
    padding = _computes_padding(ring, step, False, _labels_need_padding(ring, step, author=None))
    is_whole = step.options.outputs == "whole" or step.transport.size == 1  # only the trainer reads router logits
    return replace(decision, head="none", computes_padding=padding, outputs="whole" if is_whole else "sharded")


# The path


def _choose_path(ring: ModelOnRing, call: Call, *flags: bool) -> tuple[Decision, list[bool]]:
    """Also whether each of the `flags` is set on any rank, since that takes no further collective."""
    unknown = next(iter(call.undeclared), None) or next(filter(undeclared_hooks, call.survey.in_decoder), None)
    has_own_mask = is_ready_made(call.inputs.get("attention_mask"))
    is_general, *answers = agree(ring, call, unknown is not None or has_own_mask, *flags)
    is_general = ring.on_any_replica(is_general, call.device)  # only the fast path probes, which gathers weights
    has_general_path = not (ring.tensor_parallel or ring.is_pipeline_stage)
    if has_own_mask and not has_general_path:
        raise UnsupportedError(READY_MADE_MASK)
    if is_general and not has_general_path:
        name = "A module on another rank" if unknown is None else call.survey.names[unknown]
        raise UnsupportedError(
            f"{name} {'runs code that ringspan does not know' if unknown in call.undeclared else 'has a hook'}. Under "
            "tensor or pipeline parallelism it would see only a part of the features or of the layers. Use cp alone, "
            "remove the hook, or, if the class treats each token and each head by itself, pass it to ringspan.declare."
        )
    return Decision(
        path="general" if is_general else "fast" if has_general_path else "fast or refuse",
        outputs="sharded" if call.options.outputs == "sharded" and call.transport.size > 1 else "whole",
        computes_padding=_computes_padding(ring, call, True, False),
    ), answers


# The head


def _wants_the_loss_first(ring: ModelOnRing, inputs: Mapping[str, Any], author: str | None) -> bool:
    """Whether the call is for the loss, so that logits are computed only if they are read."""
    output_logits = inputs["output_logits"]
    if inputs.get("labels") is None or inputs.get("fused_lm_head"):  # a trainer's head takes the model's place
        return False
    if author == LIGER and inputs.get("skip_logits") is not None and not output_logits:
        return bool(inputs["skip_logits"])
    return ring.model.training if output_logits is None else not output_logits


def _has_one_target_for_each_token(call: Call) -> bool:
    return not keeps_some(call.inputs) or kept_columns(call.on_host(call.inputs)) is not None


def _obstacle_in_the_head(ring: ModelOnRing, call: Call, head: Head, rehearsals: Rehearsals | None) -> str | None:
    """Why the head cannot run on local tokens. Without `rehearsals` only its logits are wanted, and not its loss."""
    inputs, is_fused = call.inputs, forward_author(ring.model) == LIGER
    if not all(map(forward_author, ring.path[:-1])):
        return f"{_CUSTOM_LOSS}, or is in no registered family"
    if rehearsals and not _is_stock_cross_entropy(LIGER):
        return _CUSTOM_LOSS
    if unknown := unknown_module(head.modules):
        return f"has a {type(unknown).__name__} in its head, whose code ringspan does not know"
    # Ranks that share sharded weights must all rehearse, so this goes before what may differ between them.
    routed = inputs.get("output_router_logits") or getattr(ring.decoder.config, "output_router_logits", False)
    if rehearsals and (rehearsals.rules_out(head, is_fused, call.device) or (is_fused and routed)):
        return _CUSTOM_LOSS
    # The arguments of the models on the way to the decoder, such as pixels, have no part in the head.
    keywords = {name for name, value in inputs.items() if name not in ROLES and value is not None} - {"_wanted"}
    for module in ring.path[1:] if keywords else ():
        keywords -= inspect.signature(plain_method(module)).parameters.keys()
    return f"is given {min(keywords)!r}, a keyword that ringspan does not know" if keywords else None


def _is_stock_cross_entropy(*other_authors: str) -> bool:
    """The stock loss looks these functions up at each call, so a patch of them changes it."""
    functions = loss_utils.fixed_cross_entropy, nn.functional.cross_entropy
    return all(written_by(function, TRANSFORMERS, "torch.", *other_authors) for function in functions)


def _describe_hook(call: Call, hooked: nn.Module | None) -> str:
    return "has a hook on " + ("another rank" if hooked is None else call.survey.names[hooked])


def _on_the_full_batch(ring: ModelOnRing, decision: Decision, obstacle: str) -> Decision:
    if not decision.shards_outputs:
        warnings.warn(
            f"{type(ring.model).__name__.removeprefix('FSDP')} {obstacle}. The result is exact, but every rank runs "
            f"the head on the full batch, which costs time and memory. With {remedies.option('outputs', 'sharded')}, "
            "each runs it on its own tokens.",
            PerformanceWarning,
            stacklevel=1,
        )
    return replace(decision, runs_user_code=True)


# The outputs


def _choose_outputs(call: Call, decision: Decision, head: Head | None) -> OutputChoice:
    if call.options.outputs != "auto" or call.transport.size == 1 or decision.has_unknown_reader:
        return decision.outputs
    return "sharded inside" if head is None else "sharded"


def _has_unknown_reader(ring: ModelOnRing, call: Call, head: Head | None) -> bool:
    """Whether code that may expect plain tensors will see the decoder's outputs on this rank."""
    # A classifier's caller gets only its small results.
    is_seen = not ring.caller.takes_sharded_outputs if head else len(ring.path) == 1 or _wants_all_layers(call)
    return is_seen or not _only_libraries_see_the_outputs(ring, call, head)


def _only_libraries_see_the_outputs(ring: ModelOnRing, call: Call, head: Head | None) -> bool:
    """Until the outermost forward returns."""
    inside = set(ring.model.modules())
    wrappers = [module for module in (ring.root, *call.survey.names) if module not in inside]
    beside_the_decoder = (each for child in ring.model.children() if child not in ring.path for each in child.modules())
    heads = head.modules if head else list(beside_the_decoder)
    # With labels, Liger's forward hands its kernel the hidden states.
    authors = (TRANSFORMERS,) if call.inputs.get("labels") is not None else (TRANSFORMERS, LIGER)
    return (
        all(forward_author(module) in authors for module in ring.path[:-1])
        and is_plain_torch([*wrappers, *heads])
        and written_by(ring.model.loss_function, TRANSFORMERS, "torch.")
        and _is_stock_cross_entropy()
        and not hooked_module([*wrappers, *ring.path, *heads])
    )


def _full_logits_cannot_fit(ring: ModelOnRing, call: Call, head: Head) -> bool:
    """Logits that exceed the device stay sharded, since no working program gathers them. It warns of large ones."""
    inputs, keep = call.inputs, call.inputs.get("logits_to_keep", 0)
    tokens = inputs.get("input_ids") if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
    has_none = inputs.get("fused_lm_head") or (inputs.get("skip_logits") and not inputs["output_logits"])
    if call.options.outputs != "auto" or call.transport.size == 1 or has_none or not isinstance(tokens, Tensor):
        return False
    rows, length = tokens_of(inputs).shape[:2]
    kept = len(keep) if isinstance(keep, Tensor) else min(keep or length, length)
    # At least the logits in 16 bits, and for a loss their fp32 copy or log-softmax.
    size = rows * kept * ring.decoder.config.vocab_size * (2 if inputs.get("labels") is None else 6)
    if not are_large_logits(size):
        return False
    may_be_gathered = size <= memory_of(call.device) or not _only_libraries_see_the_outputs(ring, call, head)
    if not ring.on_any_rank(may_be_gathered, call.device):
        return True
    warnings.warn(
        "Every rank builds the full batch's logits, which take over 1 GiB. "
        f"With {remedies.option('outputs', 'sharded')}, each holds only its own tokens'. "
        f"{remedies.option('outputs', 'whole')} silences this warning.",
        PerformanceWarning,
        stacklevel=1,
    )
    return False


# The padding


def _computes_padding(ring: ModelOnRing, call: Call, caller_gets_outputs: bool, for_labels: bool) -> bool:
    if ring.caller.computes_padding is not None:
        return ring.caller.computes_padding
    if for_labels or _a_custom_recurrence_meets_padding(call):
        return True
    return not call.options.skip_padding and (caller_gets_outputs or _wants_all_layers(call))


def _a_custom_recurrence_meets_padding(call: Call) -> bool:
    """Padding before a token can be skipped only if it leaves the state empty. Any bias may fill that."""
    layers = filter(mixer_of, call.survey.in_decoder)
    if all(type(layer).__module__.startswith(TRANSFORMERS) for layer in layers):
        return False
    mask = call.on_host(call.inputs).get("attention_mask")
    return (
        isinstance(mask, Tensor) and mask.ndim == 2 and not mask.is_meta and bool((mask.bool().int().diff() > 0).any())
    )


def _wants_all_layers(call: Call) -> bool:
    given = call.inputs.get("output_hidden_states")
    return bool(call.decoder.config.output_hidden_states if given is None else given)


def _labels_need_padding(ring: ModelOnRing, call: Call, author: str | None) -> bool:
    """It also checks the labels, unless the forward has no known `author` and so may take any."""
    inputs, is_causal = call.on_host(call.inputs), ring.model.can_generate()
    if inputs.get("labels") is None or len(ring.path) == 1:
        return False
    if is_causal and author:
        check_labels(inputs)
    # A model that cannot generate may shift its labels all the same.
    return labels_need_padding(inputs) or (not is_causal and labels_need_padding(inputs, causal=False))


def _pools_real_tokens(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether this is a sequence classifier, and no token that a stock one could pool is padding.

    A decoder's takes the last token that is not `pad_token_id`. An encoder's takes the first, or a masked mean.
    """
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if type(model).__name__ not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.values():
        return False
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.is_meta or inputs.get("output_router_logits"):
        return False
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    if ids is None or pad_id is None or ids.shape != mask.shape:
        last = mask[:, -1]
    else:
        last = mask.gather(1, ((ids != pad_id) * torch.arange(ids.shape[1], device="cpu")).argmax(1, keepdim=True))
    return bool(last.all() and (isinstance(model, GenericForSequenceClassification) or mask[:, 0].all()))
