"""Labels as targets: the one place that shifts them, and the one that counts them.

tokens    a  b  c  d
labels    a  b  c  d
targets   b  c  d  -        each token's own, so it can go with the token to any rank
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ringspan.nn.loss import IGNORED
from ringspan.schedule.ranges import to_device
from ringspan_patches.model.batch import check_ids, tokens_of


@dataclass(frozen=True)
class Targets:
    ids: Tensor  # [rows, length] on the host, IGNORED where a token has none
    stated_count: Tensor | int | None = None  # the caller's `num_items_in_batch`

    @property
    def count(self) -> Tensor:
        return (self.ids != IGNORED).sum()

    def divisor(self, device: torch.device) -> Tensor:
        """What the summed loss is divided by. It is 1 where there is no target, so that the gradients are zero."""
        count = self.count if self.stated_count is None else torch.as_tensor(self.stated_count)
        return to_device(count.masked_fill(count == 0, 1), device)


def shifted(x: Tensor, fill: int) -> Tensor:
    """[rows, length, ...]: each token gets the next one's value, and the last gets `fill`."""
    return torch.cat([x[:, 1:], torch.full_like(x[:, :1], fill)], dim=1)


def read_targets(inputs: Mapping[str, Any], vocabulary: int, causal: bool = True) -> Targets:
    """From the keywords of a forward or of a loss function. A masked language model predicts each token itself."""
    ignored = inputs.get("ignore_index", IGNORED)
    ids = inputs.get("shift_labels") if causal else inputs["labels"]
    if ids is None:
        ids = shifted(inputs["labels"], ignored)
    ids = ids.masked_fill(ids == ignored, IGNORED)
    check_ids("labels", ids.masked_fill(ids == IGNORED, 0), vocabulary)
    return Targets(ids, inputs.get("num_items_in_batch"))


def keeps_some(inputs: Mapping[str, Any]) -> bool:
    """Whether `logits_to_keep` cuts the logits. The labels then have the kept positions only."""
    keep = inputs.get("logits_to_keep")
    return isinstance(keep, Tensor) or bool(keep)


def kept_columns(inputs: Mapping[str, Any]) -> Tensor | None:
    """The positions whose logits are kept. None if they differ between sequences, or if one comes twice."""
    keep, columns = inputs.get("logits_to_keep"), torch.arange(tokens_of(inputs).shape[1], device="cpu")
    if not isinstance(keep, Tensor):
        return columns[-(keep or 0) :]
    if keep.ndim != 1 or keep.is_meta:
        return None
    columns = columns[keep.cpu()]
    return columns if len(columns.unique()) == len(columns) else None


def at_their_columns(targets: Targets, inputs: Mapping[str, Any]) -> Targets:
    """From targets for the kept positions to targets for all."""
    if not keeps_some(inputs):
        return targets
    ids = targets.ids.new_full(tokens_of(inputs).shape[:2], IGNORED)
    ids[:, kept_columns(inputs)] = targets.ids
    return replace(targets, ids=ids)


def check_labels(inputs: Mapping[str, Any]) -> None:
    shape, like = list(tokens_of(inputs).shape[:2]), "the tokens"
    if keeps_some(inputs):
        if (columns := kept_columns(inputs)) is None:  # the model's own loss gets them, on every rank
            return
        shape[1], like = len(columns), "the logits that logits_to_keep leaves"
    for name in "labels", "shift_labels":
        if (labels := inputs.get(name)) is not None and (list(labels.shape) != shape or labels.dtype != torch.long):
            raise ValueError(
                f"{name} must be int64 and {shape} like {like}, not {labels.dtype} and {list(labels.shape)}."
            )


def labels_need_padding(inputs: Mapping[str, Any], causal: bool = True) -> bool:
    """Whether any label is predicted from a padded position. `inputs` are on the host."""
    name = "labels" if inputs.get("shift_labels") is None else "shift_labels"
    labels, mask = inputs.get(name), inputs.get("attention_mask")
    if not (isinstance(labels, Tensor) and isinstance(mask, Tensor)) or labels.is_meta or mask.ndim != 2:
        return False
    if keeps_some(inputs):
        if (columns := kept_columns(inputs)) is None:
            return True
        mask = mask[:, columns]
    if labels.shape != mask.shape or labels.is_floating_point():
        return False
    ignored = inputs.get("ignore_index", IGNORED)
    targets = shifted(labels, ignored) if causal and name == "labels" else labels
    return bool(((targets != ignored) & (mask.to(labels.device) == 0)).any())
