"""Whether this very call may run the head on local tokens. If not, the model's own code runs on whole values."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.loss import loss_utils

from ringspan import remedies
from ringspan.errors import PerformanceWarning
from ringspan.nn.intercept import plain_method
from ringspan_patches.model.call import Step
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.head.rehearsal import Rehearsals
from ringspan_patches.model.keywords import ROLES
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.provenance import (
    LIGER,
    TRANSFORMERS,
    forward_author,
    hooked_module,
    unknown_module,
    written_by,
)

HOOKED = "a hook around the decoder or in the head"  # the name of the question `is_hooked`
_OWN_WAY = "computes its loss in a way of its own"


@torch.compiler.disable
def head_may_be_local(step: Step, head: Head, inputs: Mapping[str, Any], rehearsals: Rehearsals | None) -> bool:
    """Without `rehearsals`, only the logits are wanted of the model, and not its loss."""
    ring = head.ring
    fused = forward_author(ring.model) == LIGER
    routed = inputs.get("output_router_logits") or getattr(ring.decoder.config, "output_router_logits", False)
    obstacle: str | None
    if not all(map(forward_author, ring.path[:-1])) or (rehearsals and _cross_entropy_is_patched()):
        obstacle = _OWN_WAY
    elif unknown := unknown_module(head.modules):
        obstacle = f"has a {type(unknown).__name__} in its head, whose code ringspan does not know"
    # Ranks that share sharded weights must all rehearse, so this goes before what may differ between them.
    elif rehearsals and (rehearsals.rules_out(head, fused, step.device) or (fused and routed)):
        obstacle = _OWN_WAY
    else:
        obstacle = _unknown_keyword(ring, inputs) or _hook(step, ring, head.modules)
    return _is_clear(step, ring, obstacle)


@torch.compiler.disable
def trunk_may_be_local(step: Step, ring: ModelOnRing) -> bool:
    """For a caller that has a head of its own for local tokens, and needs only the way to the decoder to be clear."""
    own_code = None if all(map(forward_author, ring.path[1:-1])) else "runs code of its own around its decoder"
    return _is_clear(step, ring, own_code or _hook(step, ring, []))


def _cross_entropy_is_patched() -> bool:
    """The stock loss looks these up at each call, and the tiles would go round them."""
    functions = loss_utils.fixed_cross_entropy, nn.functional.cross_entropy
    return not all(written_by(function, TRANSFORMERS, LIGER, "torch.") for function in functions)


def _unknown_keyword(ring: ModelOnRing, inputs: Mapping[str, Any]) -> str | None:
    """The arguments of the models on the way to the decoder, such as pixels, have no part in the head."""
    unknown = {name for name, value in inputs.items() if name not in ROLES and value is not None}
    for module in ring.path[1:] if unknown else ():
        unknown -= inspect.signature(plain_method(module)).parameters.keys()
    return f"is given {min(unknown)!r}, a keyword that ringspan does not know" if unknown else None


def is_hooked(ring: ModelOnRing, head: Head | None, step: Step) -> bool:
    return hooked_module([*ring.path[1:], *(head.modules if head else ())]) is not None


def _hook(step: Step, ring: ModelOnRing, head: list[Any]) -> str | None:
    """A hook that only one rank has, for its log, sends all ranks the same way."""
    if step.on_any_rank.get(HOOKED) is False:
        return None
    hooked = hooked_module([*ring.path[1:], *head])
    if not ring.on_any_rank(hooked is not None, step.device):
        return None
    return "has a hook on " + ("another rank" if hooked is None else step.survey.names[hooked])


def _is_clear(step: Step, ring: ModelOnRing, obstacle: str | None) -> bool:
    if obstacle:
        step.runs_own_code = True
    if obstacle and not step.shards_outputs:
        name = type(ring.model).__name__.removeprefix("FSDP")
        warnings.warn(
            f"{name} {obstacle}. The result is exact, but every rank runs the head on the whole "
            f"batch, which costs time and memory. With {remedies.option('outputs', 'sharded')}, "
            "each runs it on its own tokens.",
            PerformanceWarning,
            stacklevel=1,
        )
    return obstacle is None
