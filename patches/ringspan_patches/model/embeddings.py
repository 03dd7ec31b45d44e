"""Token and position embeddings that depend on the whole batch, of which a rank sees only its shard."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan_patches.model.batch import PositionRule
from ringspan_patches.model.family import family_of

_FIXED_ROPES = {"default", "linear", "llama3", "yarn", "proportional"}


def token_indices(tokens: Tensor, real: Tensor) -> Tensor:
    return torch.arange(real.shape[1], device="cpu").expand_as(real)


def position_rules(config: Any) -> Iterator[PositionRule]:
    """The ways in which models number tokens that come without positions."""

    def real_tokens(tokens: Tensor, real: Tensor) -> Tensor:
        return real.cumsum(1) * real - 1

    def after_pad_id(tokens: Tensor, real: Tensor) -> Tensor:
        counted = tokens.cpu() != config.pad_token_id if tokens.ndim == 2 else torch.ones_like(real)
        return counted.cumsum(1) * counted + config.pad_token_id

    yield from filter(None, (family_of(config.model_type).positions, token_indices, real_tokens))
    if isinstance(getattr(config, "pad_token_id", None), int):
        yield after_pad_id


def check_positions(names: Mapping[nn.Module, str], positions: Tensor) -> None:
    """Past the end of a learned table, only the rank with the last tokens would fail."""
    for table, name in names.items():
        if isinstance(table, nn.Embedding) and name.endswith(("wpe", "position_embeddings", "embed_positions")):
            limit = table.num_embeddings - getattr(table, "offset", 0)
            if positions.max() >= limit:
                raise ValueError(
                    f"The batch reaches position {int(positions.max())}, but {name.rpartition('.')[2]} has learned "
                    f"only {limit}. Use shorter sequences, or a model with RoPE."
                )


def check_embeddings(names: Mapping[nn.Module, str]) -> None:
    for table, name in names.items():
        for option in ("max_norm", "scale_grad_by_freq") if isinstance(table, nn.Embedding) else ():
            if getattr(table, option):
                raise UnsupportedError(
                    f"With {option}, {name} depends on all tokens of the batch, but sees only this rank's. Turn it off."
                )


def full_sequence_noise(embeddings: Any, share: float) -> AbstractContextManager[None]:
    """NEFTune divides its noise by the root of the row's length, of which it now sees only `share`."""
    if "neftune_noise_alpha" not in vars(embeddings):
        return nullcontext()
    return swapped(embeddings, "neftune_noise_alpha", embeddings.neftune_noise_alpha * share**0.5)


def needs_highest_position(config: Any) -> bool:
    """Dynamic RoPE and longrope choose their frequencies by the highest position that they are shown."""
    parameters = getattr(config, "rope_parameters", None) or {}
    per_layer = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    scaled_by_length = "long_mscale" in parameters  # whatever the type of RoPE
    return scaled_by_length or any(rope.get("rope_type", "default") not in _FIXED_ROPES for rope in per_layer)
