"""The model's own forward: a language model's loss comes from each rank's tokens, in tiles.

Any other head, and any call that wants logits, simply runs on the decoder's whole output.
"""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from ringspan.loss import IGNORED, tiled_logprobs
from ringspan.override import Override, swapped
from ringspan_patches.transformers.batch import check_ids, tokens_of
from ringspan_patches.transformers.decoder import ShardedDecoder
from ringspan_patches.transformers.probe import without_trace
from ringspan_patches.transformers.shard import Shard


@dataclass
class _Logprobs(ModelOutput):
    logprobs: Tensor | None = None


class _HiddenOnly(BaseModelOutput):
    """Passes for any decoder's output: whatever else a model asks of it is None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class ShardedHead(Override):
    """`trunk` is the modules between the model and its decoder, the decoder included."""

    def __init__(self, model: nn.Module, trunk: list[nn.Module], decoder: ShardedDecoder) -> None:
        super().__init__(model)
        self.model: Any = model
        self.trunk, self.decoder = trunk, decoder
        self._separable: bool | None = None

    def __call__(self, *args: Any, output_logits: bool | None = None, _logprobs: bool = False, **kwargs: Any) -> Any:
        inputs = self.by_name(args, kwargs)
        with self.decoder.entered(inputs):
            if self.decoder.mode == "plain":
                return self.plain(**inputs)
            if _logprobs:
                return _Logprobs(self._token_logprobs(inputs))
            if inputs.get("labels") is None or not self.trunk:
                return self.plain(**inputs)
            inputs |= self._targets(inputs)
            if output_logits is None:
                keep = inputs.get("logits_to_keep", 0)
                output_logits = not self.model.training or isinstance(keep, Tensor) or bool(keep)
            if output_logits or not self._has_separable_loss(inputs):
                return self.plain(**inputs)
            return self._forward_without_logits(inputs)

    def run_head(self, hidden: Tensor, **inputs: Any) -> Any:
        """The model's forward with `hidden` [1, tokens, width] in place of the decoder's work.

        That applies whatever the model does to its logits, with no knowledge of its family.
        """
        with ExitStack() as stack:
            for module in self.trunk:
                stack.enter_context(swapped(module, "forward", lambda *_, **__: _HiddenOnly(hidden)))
            ids = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
            routing = {"output_router_logits": False} if hasattr(self.decoder.config, "output_router_logits") else {}
            return self.plain(input_ids=ids, return_dict=True, **routing, **inputs)

    def _forward_without_logits(self, inputs: dict[str, Any]) -> Any:
        """Only the loss function is replaced, so the model still adds its own auxiliary losses."""
        shifts = self.model.loss_function is ForCausalLMLoss

        def loss_function(
            logits: Tensor,
            labels: Tensor,
            vocab_size: int,
            num_items_in_batch: Tensor | int | None = None,
            ignore_index: int = IGNORED,
            shift_labels: Tensor | None = None,
            **_: Any,
        ) -> Tensor:
            if shifts:
                labels = pad(labels[:, 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
            targets = labels.masked_fill(labels == ignore_index, IGNORED)
            if not targets.is_meta:
                check_ids("labels", targets[targets != IGNORED], vocab_size)
            shard, hidden = held.pop()
            total = -self._logprobs(shard, hidden, targets).sum()
            count = (targets != IGNORED).sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
            return total / count.masked_fill(count == 0, 1).to(total.device)

        with self.decoder.holding() as held, swapped(self.model, "_loss_function", loss_function):
            outputs = self.plain(**inputs | {"return_dict": True})
        outputs = type(outputs)(**{**outputs, "logits": None})
        as_dict = self.model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        return outputs if as_dict else outputs.to_tuple()

    def _token_logprobs(self, inputs: dict[str, Any]) -> Tensor:
        if not self.trunk or not self.model.can_generate():
            raise ValueError(f"token_logprobs needs a causal language model, not {type(self.model).__name__}.")
        labels = inputs.pop("labels", None)
        if labels is None and (labels := inputs.get("input_ids")) is None:
            raise ValueError("token_logprobs needs input_ids, or labels beside inputs_embeds.")
        _check_targets("labels", labels, inputs)
        with self.decoder.holding() as held:
            self.plain(**inputs)
        if isinstance(padding := inputs.get("attention_mask"), Tensor):
            labels = labels.masked_fill(padding.to(labels.device) == 0, IGNORED)
        shard, hidden = held.pop()
        return self._logprobs(shard, hidden, pad(labels[:, 1:], (0, 1), value=IGNORED))[:, :-1]

    def _logprobs(self, shard: Shard, hidden: Tensor, targets: Tensor) -> Tensor:
        """[rows, length] on every rank, from this rank's hidden states and the whole batch's targets."""
        local = tiled_logprobs(lambda tile: self.run_head(tile[None]).logits[0], hidden[0], shard.take(targets)[0])
        return shard.restore(local[None])

    def _targets(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Labels without those that would be predicted from padding, which is never computed."""
        name = "labels" if inputs.get("shift_labels") is None else "shift_labels"
        labels, padding = inputs[name], inputs.get("attention_mask")
        causal = self.model.can_generate()
        if causal:
            _check_targets(name, labels, inputs)
        tokens = tokens_of(inputs)
        if not isinstance(padding, Tensor) or not labels.shape == padding.shape == tokens.shape[:2]:
            return {}
        lost = padding.to(labels.device) == 0
        if causal and name == "labels":
            lost = pad(lost[:, :-1], (1, 0))
        ignored = inputs.get("ignore_index", IGNORED)
        if (labels[lost] != ignored).any():
            warnings.warn(
                "Some labels would be predicted from a padding position. They are left out of the loss; "
                "set them to -100 to get the same loss without ringspan.",
                stacklevel=1,
            )
        return {name: labels.masked_fill(lost, ignored)}

    def _has_separable_loss(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the logits reach the loss only through one of transformers' per-token cross-entropies."""
        if self.model.get_output_embeddings() is None:
            return False  # a classifier's logits are small
        stock = self.model.loss_function in (ForCausalLMLoss, ForMaskedLMLoss)
        if stock and self._separable is None:
            self._separable = self._probe_loss(inputs["labels"].device)
        if not (stock and self._separable):
            warnings.warn(
                f"{type(self.model).__name__} computes its loss in a way of its own. The result is exact, "
                "but every rank runs the head on the whole batch, which costs time and memory.",
                stacklevel=1,
            )
        return bool(stock and self._separable)

    def _probe_loss(self, device: torch.device) -> bool:
        calls = []
        head = self.model.get_output_embeddings()
        hidden = torch.ones(1, 3, self.decoder.config.hidden_size, dtype=head.weight.dtype, device=device)
        given = torch.arange(3, device=device)[None]

        def loss_function(logits: Tensor, labels: Tensor, *_: Any, **__: Any) -> Tensor:
            calls.append((logits, labels))
            return hidden.new_zeros(())

        with without_trace(), swapped(self.model, "_loss_function", loss_function):
            outputs = self.run_head(hidden, labels=given)
        if len(calls) != 1 or calls[0][0] is not outputs.logits or calls[0][1].shape != given.shape:
            return False
        return hidden.is_meta or bool(calls[0][1].equal(given) and outputs.loss == 0)


def _check_targets(name: str, labels: Tensor, inputs: Mapping[str, Any]) -> None:
    shape = tokens_of(inputs).shape[:2]
    if labels.shape != shape or labels.dtype != torch.long:
        raise ValueError(
            f"{name} must be int64 and {list(shape)} like the tokens, not {labels.dtype} and {list(labels.shape)}."
        )


def token_logprobs(model: nn.Module, **inputs: Any) -> Tensor:
    """[rows, length - 1]: each next token's log-probability, differentiable, without whole logits.

    The tokens are `labels` if given, else `input_ids`. Entries are zero where the label is -100, or
    where the token or the one before it is padding.
    """
    if not any(isinstance(vars(module).get("_ringspan"), ShardedHead) for module in model.modules()):
        raise ValueError("token_logprobs needs a model that has been through `ringspan.parallelize`.")
    return model(**inputs, _logprobs=True).logprobs
