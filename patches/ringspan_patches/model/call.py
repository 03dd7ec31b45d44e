"""One forward of a model on the ring. The outermost forward makes a `Step`, and all that follows is handed it.

batch -> Step -> Shard -> local tokens -> layers -> local hidden states -> head -> loss
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ringspan import remedies
from ringspan.comm.host_copies import HostCopies
from ringspan.comm.host_memory import Offloader
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.nn.averaging import OptionalCall
from ringspan.options import Options
from ringspan.schedule.forest import Forest
from ringspan.sharded import ShardedTensor
from ringspan_patches.features.media.addresses import AddressBook
from ringspan_patches.features.media.deepstack import local_deepstack
from ringspan_patches.features.prefixes.shard import ForestShard
from ringspan_patches.model import embeddings as families
from ringspan_patches.model.attention import RingMask
from ringspan_patches.model.batch import Batch, check_ids, on_host, read_batch, read_by_the_host, tokens_of
from ringspan_patches.model.documents import PlainModel, keeps_cache
from ringspan_patches.model.keywords import CACHE_NAMES, REFUSALS, ROLES, Role, is_on
from ringspan_patches.model.probe.checks import Findings
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.survey import Survey
from ringspan_patches.model.targets import Targets, at_their_columns, check_labels, read_targets


@dataclass(eq=False)
class Step:
    inputs: Mapping[str, Any]  # the outermost forward's arguments, by name
    decoder: Any
    survey: Survey
    transport: Transport
    options: Options
    device: torch.device
    attention: str  # the implementation that the plain model would use
    undeclared: set[nn.Module]  # in the decoder
    is_general: bool = False  # the decoder runs on sharded tensors, and not on the bare shard
    # Code of the user's own runs around the decoder. It may call the decoder with anything, and read any output.
    runs_own_code: bool = False
    # Padding is computed if either holds. The first does, until the call proves that nobody gets outputs there.
    may_read_padding: bool = field(init=False)
    labels_need_padding: bool = False
    shards_outputs: bool = False  # the decoder returns tensors that act whole, and hold only this rank's tokens
    # Whoever works on this rank's last hidden states sets this. The model's own head then gets a single token.
    receive_hidden: Callable[[Shard, Tensor], None] | None = None
    single_token: Tensor | None = None
    encoders: list[OptionalCall] = field(default_factory=list)  # those that have yet to hand over to the decoder
    # Where the encoders were dealt, the decoder is called with token IDs, and these wait to take their place.
    addresses: dict[str, Tensor] = field(default_factory=dict)  # by the decoder's argument, [rows, length, 1]
    book: AddressBook | None = None
    on_any_rank: dict[str, bool] = field(default_factory=dict)  # the answers to the questions that began the step
    cleanup: ExitStack = field(default_factory=ExitStack)
    copies: HostCopies = field(init=False)

    def __post_init__(self) -> None:
        self.may_read_padding = not self.options.skip_padding
        self.copies = HostCopies(read_by_the_host(self.inputs).values())

    def on_host(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The same arguments, with a copy on the host in place of each that the host reads."""
        return on_host(inputs, self.copies)

    def targets(self, inputs: Mapping[str, Any]) -> Targets:
        """A causal model's, for the whole batch. They are checked here, on every rank, before any is sharded."""
        check_labels(inputs := self.on_host(inputs))
        return at_their_columns(read_targets(inputs, self.decoder.config.vocab_size), inputs)

    def check(self, inputs: Mapping[str, Any]) -> None:
        """Refuse the decoder's arguments, or let them through to `read`."""
        given = {**inputs, "output_attentions": inputs.get("output_attentions", self.decoder.config.output_attentions)}
        if not self.runs_own_code and all(self.inputs.get(name) is None for name in CACHE_NAMES):
            given |= dict.fromkeys(CACHE_NAMES)  # Idefics makes an empty one by default, which the layers do without
        for name, refusal in REFUSALS.items():
            if is_on(given.get(name)):
                raise UnsupportedError(refusal)
        vocabulary = getattr(self.decoder.get_input_embeddings(), "num_embeddings", None)
        if inputs.get("input_ids") is not None and vocabulary:
            check_ids("input_ids", tokens_of(self.on_host(inputs)), vocabulary)

    def read(self, inputs: Mapping[str, Any], findings: Findings, skip_padding: bool = True) -> Batch:
        """The decoder's arguments as a batch of documents."""
        if made := ring_masks(inputs.get("attention_mask")):
            inputs = {**inputs, "attention_mask": made[0].padding}
        inputs = self.on_host(inputs)
        positions = inputs.get("position_ids")
        # The probe cannot tell for positions with several axes. Those that have one for the text do read it.
        reads_positions = findings.separates_documents or getattr(positions, "ndim", 2) == 3
        has_cache = any(inputs.get(name) is not None for name in CACHE_NAMES)
        caching = has_cache or keeps_cache(self.decoder, inputs.get("use_cache"))
        plain = PlainModel("flash" in self.attention, caching, reads_positions)
        batch = read_batch(inputs, findings.default_positions, plain, skip_padding)
        layer_names = {layer: self.survey.names[layer] for layer in self.survey.in_decoder}
        families.check_positions(layer_names, batch.positions)
        families.check_embeddings(layer_names)
        if batch.packed_by_positions_alone and not reads_positions:
            raise UnsupportedError(
                f"position_ids mark packed documents, but in one process {type(self.decoder).__name__} would let them "
                "see each other. Pass cu_seq_lens_q to keep them apart."
            )
        return batch

    def lay_out(self, batch: Batch, device: torch.device, forest: Forest | None) -> Shard:
        """Spread the documents over the ring, or else the branches of their forest."""
        spare = families.needs_highest_position(self.decoder.config) and not self.is_general
        arguments = batch, self.transport, self.options, device, self.survey, spare, self._offloader()
        return Shard(*arguments) if forest is None else ForestShard(forest, *arguments)

    def _offloader(self) -> Offloader | None:
        if not (self.options.offload and self.decoder.training and torch.is_grad_enabled()):
            return None
        if not self.survey.checkpoints:
            raise ValueError(
                "offload moves gradient checkpoints to the host, but this model makes none. "
                f"{remedies.checkpointing()}, or turn off offload."
            )
        return Offloader()

    @torch.compiler.disable
    def local_inputs(self, shard: Shard, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The decoder's arguments for this rank's tokens."""
        local = {
            name: self._local_value(shard, name, value)
            for name, value in inputs.items()
            if ROLES.get(name) not in (Role.BOUNDARY, Role.FOR_THE_LOSS) and name not in CACHE_NAMES
        }
        if self.book:
            del local["input_ids"]
            local |= {name: self.book.local(shard, addresses, name) for name, addresses in self.addresses.items()}
        local |= local_deepstack(shard, self.on_host(inputs), self.book)
        while self.encoders:
            embeddings = local.get("inputs_embeds")
            joined = self.encoders.pop().finish_before(torch.zeros(()) if embeddings is None else embeddings)
            local |= {} if embeddings is None else {"inputs_embeds": joined}

        positions = shard.positions
        mask: Any = inputs.get("attention_mask")
        if not ring_masks(mask):  # any mask stops transformers from taking zigzag positions for packing
            is_key = shard.batch.is_key
            mask = positions.new_ones(1, len(shard.slots)).long() if is_key is None else shard.take(is_key).long()
        elif isinstance(mask, dict):
            mask = {kind: replace(made, owner=shard) for kind, made in mask.items()}
        else:
            mask = replace(mask, owner=shard)
        return local | {"position_ids": positions, "attention_mask": mask, "use_cache": False, "return_dict": True}

    def _local_value(self, shard: Shard, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.shape[:2] != shard.batch.real.shape:
            raise UnsupportedError(
                f"{name} is {list(value.shape)}, not {list(shard.batch.real.shape)} like the tokens, "
                "so ringspan cannot tell how to shard it."
            )
        if isinstance(value, ShardedTensor):
            return shard.take_sharded(value)
        # Users' code may have made it from whole values, even from the decoder's output, which need whole gradients.
        if self.runs_own_code or self.inputs.get(name) is not None:
            value = shard.with_whole_gradient(value)
        return shard.take(value)


def ring_masks(mask: Any) -> list[RingMask]:
    """The masks that a model around the decoder has already made from the whole batch."""
    masks = list(mask.values()) if isinstance(mask, dict) else [mask]
    return masks if all(isinstance(made, RingMask) for made in masks) else []
