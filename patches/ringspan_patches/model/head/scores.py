"""A few numbers for each token that a trainer derives from its logits, such as an entropy, without whole logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.utils import ModelOutput

from ringspan.nn.intercept import Method
from ringspan.nn.loss import IGNORED
from ringspan.schedule.ranges import to_device
from ringspan_patches.model.call import Step
from ringspan_patches.model.head.alone import Head
from ringspan_patches.model.head.local import LocalHead
from ringspan_patches.model.targets import read_targets


class Scoring:  # no dataclass, because FSDP would copy that
    """With its `keywords`, a model returns `scores` [rows, length, k], which are zero where the target is IGNORED."""

    def __init__(self, score: Callable[..., Tensor], targets: Tensor, *more: Tensor) -> None:
        """`score` maps logits [tokens, vocabulary] and those tokens' entries of the others to [tokens, k].

        `targets` is [rows, length] on the host, and shifted already. `more` are integers of that shape, below 2**31.
        Any value may stand in them for a token whose result is dropped, and its score must still be finite.
        """
        self.score, self.targets, self.more = score, targets, more

    def keywords(self) -> dict[str, Any]:
        return {"_wanted": "logprobs", "_scoring": self}


@dataclass
class _Scores(ModelOutput):
    scores: Tensor | None = None


def forward_scores(
    scoring: Scoring, step: Step | None, head: Head | None, forward: Method, inputs: dict[str, Any]
) -> _Scores:
    """Without a `step`, the model runs unsharded."""
    asked = inputs | {"shift_labels": scoring.targets}
    if step and head and step.decision.head == "tiled logprobs":
        targets = step.targets(asked)
        with LocalHead(step, head) as local:
            forward(**inputs)
            return _Scores(local.scores(scoring.score, targets, *scoring.more).clone())  # FSDP wants no views
    logits = forward(**inputs).logits
    ids = read_targets(asked, logits.shape[-1]).ids
    ids, *more = (to_device(x.flatten(), logits.device) for x in (ids, *scoring.more))
    scores = scoring.score(logits.flatten(0, 1), ids.clamp(min=0), *more) * (ids != IGNORED)[:, None]
    return _Scores(scores.unflatten(0, scoring.targets.shape).clone())
