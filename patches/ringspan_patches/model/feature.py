"""The hooks by which a feature plugs into the step. `step.py` calls them in this order."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ringspan.sharded import Form
from ringspan_patches.model.batch import Batch
from ringspan_patches.model.call import Call, Step
from ringspan_patches.model.probe.checks import Findings
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.survey import Survey


class Feature:
    """One model's. Every hook is optional, and `inputs` are always the decoder's arguments for the whole batch."""

    def equip(self, modules: list[nn.Module]) -> None:
        """Give the decoder's modules their interceptors. It is called again whenever those modules have changed."""

    def runs_plain(self, call: Call) -> bool:
        """Whether the model is to run as if it were on no ring."""
        return False

    def check(self, survey: Survey) -> None:
        """At the start of a forward of any module. It may refuse the call."""

    def begin(self, call: Call) -> None:
        """Before anything is decided. It may refuse the call."""

    def choose_shard(
        self, step: Step, batch: Batch, inputs: Mapping[str, Any], findings: Findings
    ) -> Callable[..., Shard] | None:
        """On the fast path: what to make in place of a `Shard`, from the same arguments."""
        return None

    def local_inputs(self, step: Step, shard: Shard, inputs: Mapping[str, Any], local: dict[str, Any]) -> None:
        """On the fast path: edit the arguments that the decoder is about to get for this rank's tokens."""

    def before_layers(self, step: Step, shard: Shard) -> None:
        """On the fast path."""

    def before_general_layers(self, step: Step, shard: Shard) -> None:
        """On the general path."""

    def after_layers(self, step: Step, shard: Shard) -> None:
        """On either path."""

    def after_module(self, largest: Form | None) -> None:
        """In place of all hooks after `check`, for a module that is no decoder. `largest` is of its hidden states."""
