"""Labels as targets: the one place that shifts them, and the one that counts them.

tokens    a  b  c  d
labels    a  b  c  d
targets   b  c  d  -        each token's own, so it can go with the token to any rank
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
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


def check_labels(inputs: Mapping[str, Any]) -> None:
    shape = tokens_of(inputs).shape[:2]
    for name in "labels", "shift_labels":
        if (labels := inputs.get(name)) is not None and (labels.shape != shape or labels.dtype != torch.long):
            raise ValueError(
                f"{name} must be int64 and {list(shape)} like the tokens, not {labels.dtype} and {list(labels.shape)}."
            )


def labels_on_real_tokens(inputs: Mapping[str, Any], causal: bool = True, warn: bool = True) -> dict[str, Tensor]:
    """The labels without those that would be predicted from padding, which the ring does not compute, if any would."""
    name = "labels" if inputs.get("shift_labels") is None else "shift_labels"
    labels, padding = inputs.get(name), inputs.get("attention_mask")
    if not (isinstance(labels, Tensor) and isinstance(padding, Tensor)):
        return {}
    if labels.shape != padding.shape or labels.is_floating_point():
        return {}
    lost = padding.to(labels.device) == 0
    if causal and name == "labels":  # a label is predicted from the token before it
        lost = torch.cat([torch.zeros_like(lost[:, :1]), lost[:, :-1]], dim=1)
    ignored = inputs.get("ignore_index", IGNORED)
    if labels.is_meta or not (lost & (labels != ignored)).any():
        return {}
    if warn:
        warnings.warn(
            "Some labels would be predicted from a padding position. They are left out of the loss; "
            "set them to -100 to get the same loss without ringspan.",
            stacklevel=1,
        )
    return {name: labels.masked_fill(lost, ignored)}
