"""What a rank tells the others about its batch: a few numbers, from which all decide alike whether to pool."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan.nn.gradient_hooks import is_bookkeeping
from ringspan_patches.features.media.deepstack import DEEPSTACK, IS_IMAGE
from ringspan_patches.model.batch import Batch
from ringspan_patches.model.call import Step
from ringspan_patches.model.embeddings import needs_highest_position
from ringspan_patches.model.keywords import CACHE_NAMES, ROLES, Role
from ringspan_patches.model.layers import kind_of
from ringspan_patches.model.mixers import mixer_of, padding_matters

_OWN_SWITCHES = {"use_cache", "return_dict", *CACHE_NAMES, DEEPSTACK, IS_IMAGE}
# For shared prefixes, the longest few sequences are hashed up to each power of two.
_HASHED, _DEPTHS, _SAMPLE = 4, 2 ** torch.arange(2, 21, device="cpu"), 4
_LEAST_SAVING = 0.07  # of the tokens. A prefix is up to twice as long as the last power of two in it.


class Offer(NamedTuple):
    kind: int = 0  # a hash of all that must be equal on the ranks, or 0 for a batch that cannot be pooled
    tokens: int = 0
    work: int = 0
    documents: int = 0
    spans: int = 0
    position_axes: int = 0
    computes_padding: int = 0
    vectors_need_gradient: int = 0
    deepstack_layers: int = 0
    openings: Sequence[int] = (0,) * (_HASHED * len(_DEPTHS))

    def as_tensor(self) -> Tensor:
        return torch.tensor([*self[:-1], *self.openings], device="cpu")

    @classmethod
    def read(cls, numbers: list[int]) -> "Offer":
        return cls._make([*numbers[: len(cls._fields) - 1], numbers[len(cls._fields) - 1 :]])


def per_token_inputs(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The decoder's tensors that reach its layers, in the same order on all ranks."""
    roles = Role.BOUNDARY, Role.FOR_THE_LOSS
    tensors = {name: x for name, x in sorted(inputs.items()) if isinstance(x, Tensor) and name != IS_IMAGE}
    return {name: x for name, x in tensors.items() if ROLES.get(name) not in roles}


def make_offer(step: Step, batch: Batch, inputs: Mapping[str, Any], work: float) -> Offer:
    tensors = per_token_inputs(inputs)
    switches = {
        name: value
        for name, value in sorted(inputs.items())
        if value is not None and name not in tensors and name not in _OWN_SWITCHES
        if ROLES.get(name) not in (Role.BOUNDARY, Role.FOR_THE_LOSS)
    }
    has_odd_inputs = any(type(x) is not Tensor or x.shape[:2] != batch.real.shape for x in tensors.values())
    has_odd_inputs |= not all(isinstance(value, bool | int | float | str) for value in switches.values())
    if has_odd_inputs or batch.positions.is_floating_point() or not _layers_can_be_pooled(step, batch):
        return Offer()
    decision, deepstack = step.decision, inputs.get(DEEPSTACK) or ()
    outline = [(name, x.shape[2:], x.dtype) for name, x in tensors.items()]
    head = step.receiver is not None and (decision.head, decision.has_unknown_reader)
    kind = repr((outline, switches, head, step.decoder.training, torch.is_grad_enabled()))
    offer = Offer(
        1 + zlib.crc32(kind.encode()),
        len(batch.stretches),
        round(work),
        len(batch.doc_lengths),
        len(batch.spans),
        len(batch.positions) if batch.positions.ndim == 3 else 0,
        batch.is_key is not None,
        any(x.requires_grad for x in [*tensors.values(), *deepstack]),
        len(deepstack),
    )
    shares = step.options.share_prefixes and "input_ids" in tensors and batch.is_key is None
    return offer._replace(openings=_openings(batch, step.on_host(inputs)["input_ids"])) if shares else offer


def _layers_can_be_pooled(step: Step, batch: Batch) -> bool:
    """Whether a token's result is the same beside other ranks' sequences, and nobody reads a rank's own gradient."""
    weights: Any = (module._parameters[name] for module, name in step.survey.trainable)
    if not all(is_bookkeeping(hook) for weight in weights for hook in (weight._backward_hooks or {}).values()):
        return False
    rope_goes_by_length, outside_the_layers = needs_highest_position(step.decoder.config), set(step.decoder.children())
    for module in step.survey.in_decoder:
        kind, mixer = kind_of(module), mixer_of(module)
        # A layer that can share prefixes finds its tokens through the shard, and not by their places in the batch.
        if "shared prefixes" not in kind.supports or "neftune_noise_alpha" in vars(module):
            return False
        if mixer and (mixer.gathered or kind.needs_full_sequences(module) or padding_matters(module, batch)):
            return False
        if rope_goes_by_length and "rope_type" in vars(module) and module not in outside_the_layers:
            return False
    return True


def _openings(batch: Batch, ids: Tensor) -> list[int]:
    """[sequences x depths], flat: a hash of a few tokens before each depth and all earlier ones, or 0 past the end."""
    lengths = torch.tensor(batch.doc_lengths + [0] * _HASHED, device="cpu")
    longest = lengths.topk(_HASHED).indices
    places = (
        (lengths.cumsum(0) - lengths)[longest, None, None] + _DEPTHS[:, None] - 1 - torch.arange(_SAMPLE, device="cpu")
    )
    tokens = ids.flatten()[batch.slots[places.clamp(max=len(batch.stretches) - 1)]].long()
    weights = torch.arange(1, 1 + len(_DEPTHS) * _SAMPLE, device="cpu").view(-1, _SAMPLE) ** 5
    hashes = (((tokens + 1) * weights) ** 3).sum(2).cumsum(1)  # it wraps round
    return (hashes * (lengths[longest, None] >= _DEPTHS)).flatten().tolist()


def share_prefixes(offers: Sequence[Offer]) -> bool:
    """Whether sequences of different ranks seem to begin alike, for long enough to be worth a look at all tokens."""
    holders: defaultdict[tuple[int, int], int] = defaultdict(int)
    for offer in offers:
        for opening in {(place % len(_DEPTHS), each) for place, each in enumerate(offer.openings) if each}:
            holders[opening] += 1
    saved = sum((count - 1) * 2 ** (depth + 1) for (depth, _), count in holders.items())  # the tokens since the last
    return saved >= _LEAST_SAVING * sum(offer.tokens for offer in offers)
