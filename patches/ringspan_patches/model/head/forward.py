"""The model's own forward: a language model's loss comes from each rank's tokens, in tiles.

Any other head, and any call that wants logits, simply runs on the decoder's whole output.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from ringspan.errors import UnsupportedError
from ringspan.nn.loss import IGNORED
from ringspan.nn.override import Override, swapped
from ringspan_patches.model.batch import BOUNDARY_KEYS, check_ids, tokens_of
from ringspan_patches.model.decoder import ShardedDecoder
from ringspan_patches.model.head.local import LocalHead
from ringspan_patches.model.head.loss_kind import LossKind, loss_kind

_PLAIN_INPUTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", *BOUNDARY_KEYS),
    *("labels", "shift_labels", "num_items_in_batch", "use_cache", "return_dict", "output_hidden_states"),
}


@dataclass
class _Logprobs(ModelOutput):
    logprobs: Tensor | None = None


class ShardedHead(Override):
    """`trunk` is the modules between the model and its decoder, the decoder included."""

    def __init__(self, model: nn.Module, trunk: list[nn.Module], decoder: ShardedDecoder) -> None:
        super().__init__(model)
        self.model: Any = model
        self.trunk, self.decoder = trunk, decoder
        self._loss_kinds: dict[object, LossKind] = {}
        self._local = LocalHead(model, self.plain, trunk, decoder)

    def __call__(self, *args: Any, output_logits: bool | None = None, _logprobs: bool = False, **kwargs: Any) -> Any:
        inputs = self.by_name(args, kwargs)
        with self.decoder.entered(inputs | {"output_logits": output_logits, "token_logprobs": _logprobs}):
            if self.decoder.mode == "plain":
                return self.plain(**inputs)
            if _logprobs:
                return _Logprobs(self._token_logprobs(inputs))
            if inputs.get("start_positions") is not None and not _is_unpadded(inputs.get("attention_mask")):
                raise UnsupportedError("An answer's softmax includes the padding, which is not computed. Do not pad.")
            if inputs.get("labels") is None or not self.trunk:
                return self.plain(**inputs)
            inputs |= self._targets(inputs)
            if output_logits is None:
                keep = inputs.get("logits_to_keep", 0)
                output_logits = not self.model.training or isinstance(keep, Tensor) or bool(keep)
            if output_logits or (kind := self._loss_kind(inputs)) == "other":
                return self.plain(**inputs)
            run = self._forward_in_tiles if kind == "stock" else self._forward_fused
            outputs = run(inputs | {"return_dict": True})
        outputs = type(outputs)(**{**outputs, "logits": None})
        as_dict = self.model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        return outputs if as_dict else outputs.to_tuple()

    def _forward_in_tiles(self, inputs: dict[str, Any]) -> Any:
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
            return self._local.loss(finish, targets, _count_targets(targets, vocab_size, num_items_in_batch))

        with self._local.deferred() as finish, swapped(self.model, "_loss_function", loss_function):
            return self.plain(**inputs)

    def _forward_fused(self, inputs: dict[str, Any]) -> Any:
        """The model's own fused loss, on this rank's tokens, gives this rank's share."""
        labels, targets = inputs.pop("labels"), inputs.pop("shift_labels", None)
        targets = pad(labels[:, 1:], (0, 1), value=IGNORED) if targets is None else targets
        count = _count_targets(targets, self.decoder.config.vocab_size, inputs.pop("num_items_in_batch", None))
        with self._local.deferred() as finish:
            outputs = self.plain(**inputs)
            outputs["loss"] = self._local.loss(finish, targets, count, fused=True)
        return outputs

    def _token_logprobs(self, inputs: dict[str, Any]) -> Tensor:
        if not self.trunk or not self.model.can_generate():
            raise ValueError(f"token_logprobs needs a causal language model, not {type(self.model).__name__}.")
        labels = inputs.pop("labels", None)
        if labels is None and (labels := inputs.get("input_ids")) is None:
            raise ValueError("token_logprobs needs input_ids, or labels beside inputs_embeds.")
        _check_targets("labels", labels, inputs)
        if isinstance(padding := inputs.get("attention_mask"), Tensor):
            labels = labels.masked_fill(padding.to(labels.device) == 0, IGNORED)
        with self._local.deferred() as finish:
            self.plain(**inputs)
            logprobs = self._local.logprobs(finish, pad(labels[:, 1:], (0, 1), value=IGNORED))
        return logprobs[:, :-1].clone()  # FSDP's backward hook on a view would not survive an edit in place

    def _targets(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Labels without those that would be predicted from padding, which is never computed."""
        name = "labels" if inputs.get("shift_labels") is None else "shift_labels"
        labels, padding = inputs[name], inputs.get("attention_mask")
        causal = self.model.can_generate()
        if causal:
            _check_targets(name, labels, inputs)
        if not isinstance(padding, Tensor) or labels.shape != padding.shape:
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

    def _loss_kind(self, inputs: Mapping[str, Any]) -> LossKind:
        if self.model.get_output_embeddings() is None:
            return "other"  # a classifier's logits are small
        key = self.model.training, self.model.loss_function
        if key not in self._loss_kinds:
            width, device = self.decoder.config.hidden_size, tokens_of(inputs).device
            self._loss_kinds[key] = loss_kind(self.model, self._local, width, device)
        kind = self._loss_kinds[key]
        # A fused forward may add a router's loss, or take keywords that ask for more than the loss.
        routed = getattr(self.decoder.config, "output_router_logits", False)
        if kind == "fused" and (routed or any(inputs[name] is not None for name in inputs.keys() - _PLAIN_INPUTS)):
            kind = "other"
        if kind == "other":
            warnings.warn(
                f"{type(self.model).__name__} computes its loss in a way of its own. The result is exact, "
                "but every rank runs the head on the whole batch, which costs time and memory.",
                stacklevel=1,
            )
        return kind


def _is_unpadded(mask: Tensor | None) -> bool:
    return mask is None or bool(mask.all())


def _count_targets(targets: Tensor, vocabulary: int, given: Tensor | int | None) -> Tensor:
    """What the summed loss is divided by: 1 where there is no target, so that the gradients are zero."""
    if not targets.is_meta:
        check_ids("labels", targets[targets != IGNORED], vocabulary)
    count = (targets != IGNORED).sum() if given is None else torch.as_tensor(given)
    return count.masked_fill(count == 0, 1)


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
    return model(**inputs | {"use_cache": False}, _logprobs=True).logprobs
