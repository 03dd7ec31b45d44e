"""GRPO and RLOO: the completions of one prompt go into one micro-batch, where the ring computes the prompt once.

TRL orders the rows of an optimizer step by length. If the loss is a sum over rows, any order has the same gradient:

    TRL's micro-batches   a1 b2 | b1 a2       its metrics come from these,
    the ones that run     a1 a2 | b1 b2       and the gradient from these

The metrics are means of each micro-batch's ratios and extremes, so they do depend on the order. TRL's loss therefore
runs again on TRL's own micro-batches, without the model, on the log-probabilities that the model has just given.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ringspan.nn.intercept import swapped
from ringspan.nn.randomness import has_dropout_in_training
from ringspan_patches.integrations.accelerate.replicas import current_ring
from ringspan_patches.integrations.patching import Function, wrap_method

Batch = dict[str, Any]

_SCORING = "_get_per_token_logps_and_entropies"
LOSS_METHODS = "training_step", "_prepare_inputs", "compute_loss", "_compute_loss", _SCORING
_AUTHORS = "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer", "trl.extras.profiling", "contextlib"
# "bnpo" is missing, because it divides by the tokens of its micro-batch.
_SUMS_OVER_ROWS = "grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"

_OF_THE_BATCH = {"num_items_in_batch"}
_OF_EACH_ROW = {"prompt_ids", "prompt_mask", "advantages", "old_logps"}
# TRL cuts these to each micro-batch's longest completion. The value is their padding.
_OF_EACH_TOKEN = {
    **dict.fromkeys(("completion_ids", "completion_mask", "tool_mask"), 0),
    **dict.fromkeys(("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"), 0),
    "sampling_mask": -1,
}


def keep_groups_together(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    plain(trainer, *args, **kwargs)
    if (ring := current_ring()) and ring.options.share_prefixes:
        regrouper = Regrouper(trainer)
        wrap_method(trainer, "get_batch_samples", regrouper.begin_optimizer_step)
        wrap_method(trainer, "_prepare_inputs", regrouper.next_micro_batch)
        wrap_method(trainer, "_compute_loss", regrouper.compute_loss)


class Regrouper:
    """Wrappers for three of a trainer's methods. They decide by its settings alone, so all replicas decide alike."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.remaining = 0  # micro-batches of this optimizer step that may be regrouped, and are in no window yet
        self.window: AccumulationWindow | None = None

    def begin_optimizer_step(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        batches, count = plain(*args, **kwargs)
        self.remaining, self.window = len(batches) if order_is_free(self.trainer) else 0, None
        return batches, count

    def next_micro_batch(self, plain: Function, *args: Any, **kwargs: Any) -> Batch:
        trainer, batch = self.trainer, plain(*args, **kwargs)
        if not trainer.model.training:
            return batch
        if self.window is None and self.remaining:
            # An optimizer step may take a part of one generation, or several generations.
            batches = trainer._buffered_inputs[trainer._step % trainer.args.steps_per_generation :][: self.remaining]
            self.remaining -= len(batches)
            self.window = AccumulationWindow(batches) if len(batches) > 1 else None
        return self.window.next_batch if self.window else batch

    def compute_loss(self, plain: Function, model: nn.Module, inputs: Batch) -> Tensor:
        trainer, window = self.trainer, self.window
        if window is None or inputs is not window.next_batch:
            return plain(model, inputs)
        score = getattr(trainer, _SCORING)
        with (
            swapped(trainer, "_metrics", {"train": defaultdict(list)}),
            swapped(trainer, _SCORING, lambda *args, **kwargs: window.record(*score(*args, **kwargs))),
        ):
            loss = plain(model, inputs)
        if window.is_done:
            self.window = None
            for batch, scores in zip(window.originals, window.original_scores(), strict=True):
                with torch.no_grad(), swapped(trainer, _SCORING, lambda *_, scores=scores, **__: scores):
                    plain(model, batch)
        return loss


class AccumulationWindow:
    """Consecutive micro-batches of one generation and optimizer step, and their sequences sorted by prompt."""

    def __init__(self, originals: list[Batch]) -> None:
        self.originals, self._rows = originals, len(originals[0]["prompt_ids"])
        self._log_probs: list[Tensor] = []
        self._entropies: list[Tensor] = []
        prompts = torch.cat([batch["prompt_ids"] for batch in originals])
        if originals[0].keys() <= {*_OF_THE_BATCH, *_OF_EACH_ROW, *_OF_EACH_TOKEN}:
            self._order = prompts.unique(dim=0, return_inverse=True)[1].argsort(stable=True)
            self._regrouped = self._in_order()
        else:  # such as images. Another replica may have none, so this one must still go through the same calls.
            self._order, self._regrouped = torch.arange(len(prompts), device=prompts.device), originals

    def _in_order(self) -> list[Batch]:
        first = self.originals[0]
        columns = {
            name: _joined((batch[name] for batch in self.originals), _OF_EACH_TOKEN.get(name))
            for name in first.keys() - _OF_THE_BATCH
        }
        return [first | {name: x[rows] for name, x in columns.items()} for rows in self._order.split(self._rows)]

    @property
    def next_batch(self) -> Batch:
        return self._regrouped[len(self._log_probs)]

    @property
    def is_done(self) -> bool:
        return len(self._log_probs) == len(self.originals)

    def record(self, log_probs: Tensor, entropies: Tensor, aux_loss: None) -> tuple[Tensor, Tensor, None]:
        self._log_probs.append(log_probs.detach())
        self._entropies.append(entropies.detach())
        return log_probs, entropies, aux_loss

    def original_scores(self) -> list[tuple[Tensor, Tensor, None]]:
        """What the model would have given for each of TRL's micro-batches."""
        log_probs, entropies = _joined(self._log_probs, 0), _joined(self._entropies, 0)
        widths = (batch["completion_ids"].shape[1] for batch in self.originals)
        places = zip(self._order.argsort().split(self._rows), widths, strict=True)
        return [(log_probs[rows, :width], entropies[rows, :width], None) for rows, width in places]


def _joined(batches: Iterable[Tensor], padding: int | None) -> Tensor:
    """Concatenate batches. With `padding`, they may differ in sequence length."""
    parts = list(batches)
    if padding is not None:
        width = max(x.shape[1] for x in parts)
        parts = [pad(x, (0, 0) * (x.ndim - 2) + (0, width - x.shape[1]), value=padding) for x in parts]
    return torch.cat(parts)


def order_is_free(trainer: Any) -> bool:
    """Whether a sequence's share of the gradient is independent of the others in its micro-batch."""
    from ringspan_patches.model.embeddings import needs_highest_position
    from ringspan_patches.model.provenance import written_by

    return (
        all(written_by(getattr(trainer, name), *_AUTHORS) for name in LOSS_METHODS)
        and getattr(trainer, "loss_type", "grpo") in _SUMS_OVER_ROWS  # RLOO has only a mean over sequences
        # Each of these takes a quantile or a mean over the tokens of a micro-batch.
        and getattr(trainer, "top_entropy_quantile", 1.0) >= 1.0
        and not (getattr(trainer, "entropy_coef", 0.0) or getattr(trainer, "use_adaptive_entropy", False))
        and not trainer.aux_loss_enabled
        # Dynamic RoPE goes by the width of a micro-batch, and random draws by a sequence's place in it.
        and not needs_highest_position(trainer.model.config.get_text_config())
        and not any(map(has_dropout_in_training, trainer.model.modules()))
    )
