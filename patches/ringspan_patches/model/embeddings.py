"""All that is special to some model families. Everything else is found out by probing."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan_patches.model.batch import PositionRule

_FIXED_ROPES = {"default", "linear", "llama3", "yarn", "proportional"}
# These would fail before the probe could say why.
_REFUSED = {
    "blt": "runs three stacks of layers, two on bytes and one on patches of them",
    "idefics": "runs its vision encoder inside its decoder, whose layers attend to the images",
    "reformer": "sorts the row into buckets, and never calls transformers' attention interface",
    **dict.fromkeys(("molmo2", "molmo3"), "hands its decoder a finished mask, which must be a tensor"),
}


def check_type(model_type: str) -> None:
    if reason := _REFUSED.get(model_type):
        raise UnsupportedError(f"{model_type} {reason}, so it cannot run on the ring.")


def check_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise UnsupportedError(f"{config.model_type} is an encoder-decoder model; the ring does self-attention only.")
    for name in "layerdrop", "decoder_layerdrop":
        if getattr(config, name, 0):
            raise UnsupportedError(f"With {name}, ranks would skip different layers. Set config.{name} to 0.")


def position_rules(config: Any) -> Iterator[PositionRule]:
    """The ways in which models number tokens that come without positions."""

    def columns(tokens: Tensor, real: Tensor) -> Tensor:
        return torch.arange(real.shape[1], device="cpu").expand_as(real)

    def real_tokens(tokens: Tensor, real: Tensor) -> Tensor:  # OPT
        return real.cumsum(1) * real - 1

    def after_pad_id(tokens: Tensor, real: Tensor) -> Tensor:  # RoBERTa
        counted = tokens.cpu() != config.pad_token_id if tokens.ndim == 2 else torch.ones_like(real)
        return counted.cumsum(1) * counted + config.pad_token_id

    yield from (columns, real_tokens)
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
                    f"only {limit}. Use shorter rows, or a model with RoPE."
                )


def check_embeddings(names: Mapping[nn.Module, str]) -> None:
    for table, name in names.items():
        for option in ("max_norm", "scale_grad_by_freq") if isinstance(table, nn.Embedding) else ():
            if getattr(table, option):
                raise UnsupportedError(
                    f"With {option}, {name} goes by the batch's tokens, of which it sees only this rank's. Turn it off."
                )


def whole_row_noise(embeddings: Any, share: float) -> AbstractContextManager[None]:
    """NEFTune divides its noise by the root of the row's length, of which it now sees only `share`."""
    if "neftune_noise_alpha" not in vars(embeddings):
        return nullcontext()
    return swapped(embeddings, "neftune_noise_alpha", embeddings.neftune_noise_alpha * share**0.5)


def needs_highest_position(config: Any) -> bool:
    """Dynamic RoPE and longrope choose their frequencies by the highest position that they are shown."""
    parameters = getattr(config, "rope_parameters", None) or {}
    per_layer = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    scaled_by_length = "long_mscale" in parameters  # phimoe, whatever its type of RoPE
    return scaled_by_length or any(rope.get("rope_type", "default") not in _FIXED_ROPES for rope in per_layer)


def goes_by_column(module: nn.Module) -> bool:
    """Llama 4's attention, whose temperature and chunks follow a token's index in the row and not its position."""
    return hasattr(module, "attn_temperature_tuning")


def correct_queries(module: Any, q: Tensor, columns: Tensor) -> Tensor:
    """Llama 4 sharpens a query by its index in the row, and has just done so by its index in the shard."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return q
    indices = torch.stack([columns, torch.arange(len(columns), device=columns.device)]).float()
    right, applied = torch.log1p(torch.floor((indices + 1) / module.floor_scale)) * module.attn_scale + 1
    return (q * (right / applied)[:, None, None]).to(q.dtype)


def pool(decoder: nn.Module, hidden: Tensor) -> Tensor:
    """BERT's summary of each row, which the decoder took from whichever token came first in the shard."""
    pooler: Any = decoder.pooler
    if isinstance(pooler, nn.Linear):  # ALBERT
        return torch.tanh(pooler(hidden[:, 0]))
    return pooler(hidden)
