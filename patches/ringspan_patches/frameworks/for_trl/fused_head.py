"""TRL's own tiled head, run on each rank's tokens. It gives the same numbers for each token as without a ring."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringspan.nn.loss import IGNORED
from ringspan.nn.intercept import Override, swapped
from ringspan_patches.model.batch import check_ids

_PER_TARGET = {"labels": IGNORED, "support_ids": -1, "score_ids": -1}  # with the value for "none"
_FOR_THE_HEAD = (*_PER_TARGET, "shift_labels", "num_items_in_batch", "router_aux_loss_coef")


def run_head_on_local_tokens(model: nn.Module) -> None:
    _LocalHead(model)


class _LocalHead(Override):
    def __call__(self, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return self.plain(*args, **kwargs)
        model, inputs = self.module, self.by_name(args, kwargs)
        inputs["use_cache"] = False
        decoder, config = model._ringspan.decoder, model.config.get_text_config()
        if getattr(config, "output_router_logits", False):
            inputs.setdefault("output_router_logits", True)
        with decoder.entered(inputs), decoder.holding() as held:
            outputs = model.base_model(**{name: x for name, x in inputs.items() if name not in _FOR_THE_HEAD})
        shard, outputs.last_hidden_state = held.pop()

        shifted = inputs.get("shift_labels") is not None
        targets = {
            name: x if shifted else pad(x[:, 1:], (*(0, 0) * (x.ndim - 2), 0, 1), value=none)
            for name, none in _PER_TARGET.items()
            if (x := inputs.get("shift_labels" if shifted and name == "labels" else name)) is not None
        }
        check_ids("labels", targets["labels"][targets["labels"] != IGNORED], config.vocab_size)
        local = {"shift_labels" if name == "labels" else name: shard.take(x) for name, x in targets.items()}
        with swapped(model.base_model, "forward", lambda *_, **__: outputs):
            result = self.plain(**inputs | local, fused_lm_head=True)

        for name, value in result.items():
            if isinstance(value, Tensor) and value.ndim >= 2:
                result[name] = shard.restore(value)[:, : None if shifted else -1].clone()  # FSDP wants no views
        count = inputs.get("num_items_in_batch")
        count = torch.as_tensor(result.label_mask.sum() if count is None else count)
        result.loss = -result.log_probs.sum() / count.masked_fill(count == 0, 1)
        if result.aux_loss is not None:
            weight = inputs.get("router_aux_loss_coef")
            weight = getattr(config, "router_aux_loss_coef", 0.0) if weight is None else weight
            result.loss = result.loss + weight * result.aux_loss
        return result
