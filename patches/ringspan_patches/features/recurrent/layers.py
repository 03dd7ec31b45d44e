"""Putting stand-ins in the place of the kernels that a recurrent layer calls, for which transformers has no hook."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from ringspan_patches.features.recurrent.recurrences import STAND_INS, StandIn
from ringspan_patches.features.recurrent.scan import Scan
from ringspan_patches.model.attention import NAME, make_mask
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.hub_layers import hub_runs_all_of
from ringspan_patches.model.layers import EVERYTHING, Capability, Layer, give_kind
from ringspan_patches.model.mixers import current_mixing, make_mixer
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.stand_ins import modelling_files, stand_in

_MAKE_MASK = "create_recurrent_attention_mask"


class Recurrent(Layer):
    """A layer that mixes tokens only in its kernels: functions that it looks up by name in its class's file.

    It runs on the shard, and a stand-in takes each kernel across the ranks. Outside a ring, nothing changes. For
    activation checkpointing, pass the layer the result of `masking_utils.create_recurrent_attention_mask`, which tells
    a recompute its batch. In that argument the layer gets None or a 2-D padding mask, as in one process.

    Args:
        kernels: The stand-in for each function, by its name. `by_heads` makes one for any recurrence.
        supports: As for `Layer`.
    """

    def __init__(self, kernels: Mapping[str, StandIn], supports: Collection[Capability] = ()) -> None:
        super().__init__(supports, "is a recurrent layer whose family does not declare this")
        self.kernels = dict(kernels)

    def equip(self, module: Any) -> None:
        make_mixer(module)
        missing = set(self.kernels)
        for file in modelling_files(module):
            for name in self.kernels.keys() & file.keys():
                stand_in(file, name, partial(_across_the_ranks, self.kernels[name]))
                missing.discard(name)
        if missing != self.kernels.keys():
            missing -= STAND_INS.keys()  # each of transformers' files has only some of those
        if missing:
            raise ValueError(f"The file that defines {type(module).__name__} has no function {min(missing)!r}.")

    def needs_full_sequences(self, module: Any) -> bool:
        return hub_runs_all_of(module)


STOCK_RECURRENT = Recurrent(STAND_INS, EVERYTHING)


class RecurrentLayers(Feature):
    """Finds transformers' own recurrent layers. They all begin with a convolution, and their kernels share names."""

    def equip(self, modules: list[nn.Module]) -> None:
        for module in modules:
            for file in modelling_files(module):
                if _MAKE_MASK in file:
                    stand_in(file, _MAKE_MASK, _mask_with_the_run)
                if STAND_INS.keys() & file.keys() and any(isinstance(x, nn.Conv1d) for x in module.children()):
                    give_kind(module, STOCK_RECURRENT)


def current_scan() -> Scan | None:
    """That of the shard on which a recurrent layer is running. In a trial there is none."""
    return shard.once(Scan) if isinstance(shard := current_mixing(), Shard) else None


def _across_the_ranks(replacement: StandIn, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if current_mixing() in (None, "whole rows"):
        return plain(*args, **kwargs)
    return replacement(plain, current_scan(), *args, **kwargs)


def _mask_with_the_run(plain: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    if config._attn_implementation != NAME:
        return plain(config, *args, **kwargs)
    return make_mask(plain, kwargs.get("attention_mask"))
