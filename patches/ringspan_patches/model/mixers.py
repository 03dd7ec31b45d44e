"""Layers that mix tokens outside attention, such as recurrences, and so need their sequences in order.

One whose kind has stand-ins for its kernels runs on the shard, and only those cross the ranks. Any other that the
probe finds runs on the gathered batch.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.nn.intercept import Arguments, Method, intercept, interceptors
from ringspan.schedule.ranges import to_device
from ringspan.sharded import ShardedTensor
from ringspan_patches.model.attention import RingMask, current_run
from ringspan_patches.model.batch import Batch
from ringspan_patches.model.layers import kind_of
from ringspan_patches.model.provenance import TRANSFORMERS
from ringspan_patches.model.shard import Shard

_Mode = Shard | Literal["whole rows", "trial"]
_inside: ContextVar[_Mode | None] = ContextVar("ringspan_mixer", default=None)


@contextmanager
def _mixing(mode: _Mode) -> Iterator[None]:
    token = _inside.set(mode)
    try:
        yield
    finally:
        _inside.reset(token)


def current_mixing() -> _Mode | None:
    """What the layer that is running sees: a shard's tokens, gathered sequences or a trial's. None outside a ring."""
    return _inside.get()


def mixer_of(module: nn.Module) -> "Mixer | None":
    return next((each for each in interceptors(module) if isinstance(each, Mixer)), None)


def make_mixer(module: nn.Module) -> "Mixer":
    if (mixer := mixer_of(module)) is None:
        intercept(module, mixer := Mixer())
    return mixer


class Mixer:
    """Intercepts the forward of a layer that mixes tokens."""

    def __init__(self) -> None:
        self.gathered = False  # ringspan has no stand-in for its kernel
        self.reads_later_tokens = False  # as a batch norm does, so that even padding on the right would change it
        self._gets_no_mask = False  # on the bare shard

    @torch.compiler.disable
    def __call__(self, layer: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if _inside.get() is not None or any(isinstance(x, ShardedTensor) for x in (*args, *kwargs.values())):
            return forward(*args, **kwargs)
        arguments = Arguments(layer, args, kwargs)
        masks = {name: value.owner for name, value in arguments.named.items() if isinstance(value, RingMask)}
        run = next(iter(masks.values()), current_run.get())
        if run is None and not (self._gets_no_mask and torch.is_grad_enabled()):  # generation, or the general path
            return forward(*args, **kwargs)
        if run is None:
            raise UnsupportedError(
                f"{type(layer).__name__} mixes tokens and gets no mask, so a recompute cannot tell its batch. "
                "Turn activation checkpointing off, or pass the layer the result of create_recurrent_attention_mask."
            )
        self._gets_no_mask |= isinstance(run, Shard) and not masks
        inputs, call = arguments.named | dict.fromkeys(masks), partial(arguments.call, forward)
        if run.decodes:  # every rank has the whole state, and a new token is never padding
            return call(**inputs)
        if not isinstance(run, Shard):
            with _mixing("whole rows" if self.gathered else "trial"):
                return self._without_mixing(layer, call, inputs, len(run.columns)) if self.gathered else call(**inputs)
        if run.batch.packed_by_positions_alone:
            warnings.warn(
                f"As in one process, {type(layer).__name__} carries its state from one packed document into "
                "the next, because only position_ids mark them. Pass cu_seq_lens_q to keep them apart.",
                stacklevel=1,
            )
        # The forward may have been replaced since the probe.
        self.gathered |= kind_of(layer).needs_full_sequences(layer)
        if self.gathered or padding_matters(layer, run.batch):
            self._check_gathering(run.names[layer], run, has_mask=bool(masks))
            return _on_gathered_rows(layer, call, run, inputs, list(masks))
        if run.batch.is_key is not None:  # the layer itself zeroes what the padding would add to its state
            inputs |= dict.fromkeys(masks, run.once(_local_padding_mask))
        with _mixing(run):
            return call(**inputs)

    def _without_mixing(self, layer: nn.Module, call: Method, inputs: dict[str, Any], length: int) -> Any:
        """For a trial run, which looks for the *other* layers that mix: zeros, with each token's own NaN.

        The layer itself runs on two rows of zeros, with a NaN at the end of the first, where padding would be.
        """
        is_causal = type(layer).__module__.startswith(TRANSFORMERS)  # their chunked kernels spread NaN both ways
        tokens = 2 if is_causal else length
        hidden = next(x for x in inputs.values() if isinstance(x, Tensor))

        def two_rows(x: Tensor) -> Tensor:
            if x.shape[:2] != (len(hidden), length):
                return x
            rows = x.new_zeros(2, tokens, *x.shape[2:])
            if x is hidden and not is_causal:
                rows[0, -1] = torch.nan
            return rows

        def own_marks(x: Tensor) -> Tensor:
            if x.shape[:2] != (2, tokens):
                return x
            marks = (0 * hidden).flatten(2).sum(-1).to(x.dtype)
            return marks.view(len(hidden), length, *[1] * (x.ndim - 2)).repeat(1, 1, *x.shape[2:])

        outputs = call(**tree_map_only(Tensor, two_rows, inputs))
        first = next(x for x in tree_leaves(outputs) if isinstance(x, Tensor))
        self.reads_later_tokens |= bool(first[0, :-1].isnan().any() or first[1:].isnan().any())
        return tree_map_only(Tensor, own_marks, outputs)

    def _check_gathering(self, name: str, shard: Shard, has_mask: bool) -> None:
        batch = shard.batch
        if len(batch.spans) > batch.rows:
            raise UnsupportedError(
                f"{name} runs on full sequences and ignores cu_seq_lens_q. Use one document per sequence."
            )
        if batch.padded and self.reads_later_tokens:
            raise UnsupportedError(
                f"{name} would read the padding, which is not computed. Pass sequences without padding."
            )
        if (batch.padded_in_front or batch.padded_inside) and not has_mask:
            raise UnsupportedError(
                f"{name} would read the padding before a token. Pad on the right, or pass sequences of equal length."
            )


def _local_padding_mask(shard: Shard) -> Tensor:
    assert shard.batch.is_key is not None
    return shard.take(shard.batch.is_key)


def padding_matters(layer: nn.Module, batch: Batch) -> bool:
    """The plain layer runs over zeros there. In front that leaves its state empty, unless it has a bias."""
    if not batch.padded:
        return False
    # A selective scan's time step has a bias, but it only scales what the state takes in.
    projections = (module for name, module in layer.named_modules() if not name.startswith("dt_proj"))
    biased = any(isinstance(module, nn.Linear) and module.bias is not None for module in projections)
    return batch.padded_inside or (batch.padded_in_front and biased)


def _on_gathered_rows(layer: nn.Module, call: Method, shard: Shard, inputs: dict[str, Any], masks: list[str]) -> Any:
    cause = (
        "across this batch's padding" if padding_matters(layer, shard.batch) else "in code that ringspan cannot shard"
    )
    warnings.warn(
        f"Each {type(layer).__name__} layer mixes tokens {cause}, so it runs on the gathered sequence. That is exact, "
        "but its time and memory on a rank do not fall with cp.",
        PerformanceWarning,
        stacklevel=1,
    )

    def gather(x: Tensor) -> Tensor:
        return shard.gather(x) if x.shape[:2] == (1, len(shard.slots)) else x

    def take(x: Tensor) -> Tensor:
        return shard.take(x) if x.shape[:2] == shard.batch.real.shape else x

    inputs = tree_map_only(Tensor, gather, inputs)
    if shard.batch.padded:
        inputs |= dict.fromkeys(masks, shard.real)
    elif shard.batch.is_key is not None:
        inputs |= dict.fromkeys(masks, to_device(shard.batch.is_key, shard.device))
    with _mixing("whole rows"):
        return tree_map_only(Tensor, take, call(**inputs))
