"""TRL's own tiled head, run on each rank's tokens. It gives the same numbers for each token as without a ring."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor

from ringspan.comm.timeline import named
from ringspan.nn.gathering import without_gathering
from ringspan.nn.intercept import Arguments, Method, plain_method
from ringspan.schedule.ranges import to_device
from ringspan_patches.model.call import LocalHiddenStates, Step
from ringspan_patches.model.decide import decide_for_a_trainers_head
from ringspan_patches.model.head.predictions import predictions_for
from ringspan_patches.model.on_ring import HeadAlone, ring_of
from ringspan_patches.model.targets import shifted

_ID_LISTS = "support_ids", "score_ids"  # [rows, length, k] like the labels, and -1 for "none"
_FOR_THE_HEAD = "labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef", *_ID_LISTS


def add_head_for_local_tokens(model: Any, add_trls_head: Callable[[], None]) -> None:
    """Like TRL's, this forward is the instance's own, so that accelerate's autocast goes around it."""
    before = plain_method(model)
    add_trls_head()
    trls_forward = vars(model)["forward"].__func__

    def forward(model: Any, /, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        whole = partial(trls_forward, model, fused_lm_head=fused_lm_head)
        ring = ring_of(model)
        if not (fused_lm_head and ring and isinstance(step := ring.running, Step)):
            return whole(*args, **kwargs)
        with ring.run(step := replace(step, decision=decide_for_a_trainers_head(ring, step))):
            if step.decision.head == "none":
                return _on_local_tokens(model, step, whole, Arguments(model, args, kwargs).named)
            return whole(*args, **kwargs)

    # Without `fused_lm_head`, it is the code of `before` that runs, and that decides on the shortcuts.
    vars(forward).update(__wrapped__=before, __signature__=inspect.signature(trls_forward))
    model.forward = MethodType(forward, model)


def _on_local_tokens(model: Any, step: Step, trls_forward: Method, inputs: dict[str, Any]) -> Any:
    ring, config = model._ringspan, model.config.get_text_config()
    inputs = inputs | {"use_cache": False}
    if getattr(config, "output_router_logits", False):
        inputs.setdefault("output_router_logits", True)
    targets = step.targets(inputs)
    with ring.run(replace(step, receiver=(received := LocalHiddenStates()))):
        outputs = model.base_model(**{name: x for name, x in inputs.items() if name not in _FOR_THE_HEAD})
    shard, hidden = received.shard, received.hidden

    was_shifted = inputs.get("shift_labels") is not None
    per_token = {
        name: x if was_shifted else shifted(x, -1) for name in _ID_LISTS if (x := inputs.get(name)) is not None
    }
    predictions = predictions_for(shard, targets.ids, *per_token.values())
    local = dict(zip(per_token, predictions.more, strict=True))
    local["shift_labels"] = to_device(predictions.targets[None], shard.device)
    outputs.last_hidden_state = predictions.hidden(hidden)
    with named("loss"), ring.run(HeadAlone(outputs)), without_gathering(ring.path[1:]):
        result = trls_forward(**inputs | local)

    for name, value in result.items():
        if isinstance(value, Tensor) and value.ndim >= 2:
            result[name] = predictions.restore(value)[:, : None if was_shifted else -1].clone()  # FSDP wants no views
    result.loss = -result.log_probs.sum() / targets.divisor(result.log_probs.device)
    if result.aux_loss is not None:
        weight = inputs.get("router_aux_loss_coef")
        weight = getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight
        result.loss = result.loss + weight * result.aux_loss
    return result
