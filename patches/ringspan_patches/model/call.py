"""The frozen records of one forward: what was asked (`Call`), how it will run (`Decision`), and both (`Step`)."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ringspan.comm.host_copies import HostCopies
from ringspan.comm.transport import Transport
from ringspan.nn.averaging import OptionalCall
from ringspan.options import Options
from ringspan_patches.model.batch import on_host
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.survey import Survey
from ringspan_patches.model.targets import Targets, at_their_columns, check_labels, read_targets

# What runs after the decoder. The tiled and fused ones work on this rank's tokens, and the others on the full batch.
HeadChoice = Literal["outputs", "loss", "tiled loss", "fused loss", "logprobs", "tiled logprobs", "none"]
OutputChoice = Literal["whole", "sharded", "sharded inside"]  # the last is gathered when the model's forward returns


@dataclass(frozen=True, eq=False)
class Call:
    inputs: Mapping[str, Any]  # the outermost forward's arguments, by name
    decoder: Any
    survey: Survey
    transport: Transport
    options: Options
    device: torch.device
    attention: str  # the implementation that the plain model would use
    undeclared: set[nn.Module]  # in the decoder
    copies: HostCopies
    cleanup: ExitStack  # it is closed when the outermost forward returns
    open_calls: list[OptionalCall]  # of modules before the decoder, such as encoders; they end where the layers begin

    def on_host(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The same arguments, with a copy on the host in place of each that the host reads."""
        return on_host(inputs, self.copies)

    def targets(self, inputs: Mapping[str, Any]) -> Targets:
        """A causal model's, for the whole batch. They are checked here, on every rank, before any is sharded."""
        check_labels(inputs := self.on_host(inputs))
        return at_their_columns(read_targets(inputs, self.decoder.config.vocab_size), inputs)

    def end_open_calls(self, embeddings: Tensor) -> Tensor:
        """The backward gathers those modules' weights when it comes to the result."""
        while self.open_calls:
            embeddings = self.open_calls.pop().finish_before(embeddings)
        return embeddings


@dataclass(frozen=True)
class Decision:
    """How one call runs. It is the same on all ranks that work on the batch."""

    path: Literal["fast", "general", "fast or refuse"]  # the first gives way to the second if the probe objects
    outputs: OutputChoice
    computes_padding: bool
    head: HeadChoice = "outputs"
    runs_user_code: bool = False  # around the decoder: it may call the decoder with anything, and read any output
    may_be_hooked: bool = True  # between the model's forward and its decoder, or in its head
    has_unknown_reader: bool = True  # code that may expect plain tensors gets the outputs

    @property
    def shards_outputs(self) -> bool:
        return self.outputs != "whole"


class LocalHiddenStates:
    """Takes this rank's last hidden states from the decoder, for a head that runs on local tokens.

    The model's own code after the decoder gets a single token in their place.
    """

    shard: Shard
    hidden: Tensor  # [1, local tokens, width]
    single_token: Tensor | None = None

    def receive(self, shard: Shard, hidden: Tensor) -> Tensor:
        self.shard, self.hidden, self.single_token = shard, hidden, hidden[:, :1].detach()
        return self.single_token


@dataclass(frozen=True, eq=False)
class Step(Call):
    decision: Decision
    receiver: LocalHiddenStates | None = None

    def deciding(self, **changes: Any) -> Self:
        """A step for a part of this one that runs in another way. All ranks must make the same changes."""
        return replace(self, decision=replace(self.decision, **changes))
