"""The memory of a hybrid model's recurrent layers, in bytes for each token, from the sizes of their modules.

The counts are those of the tensors that transformers' own torch kernels keep, which are mostly in fp32.
"""

from typing import Any

from torch import nn

from ringspan.planner.job import BF16, FP32
from ringspan.planner.shape import RecurrentLayer

_DELTA_CHUNK = 64
_WITH_TORCH = "Recurrent layers are counted with transformers' own torch kernels. Fused ones, such as {}, take less."
_ROUGH = "The memory of the {} layers is a rough estimate."


def read_recurrence(layers: list[Any]) -> tuple[RecurrentLayer | None, list[str]]:
    """Return the first recurrent layer's memory, and any caveats about that estimate."""
    for layer in layers:
        for mixer in layer.children():
            if any(isinstance(part, nn.Conv1d) for part in mixer.children()):
                recurrence, caveats = _of_mixer(mixer)
                is_alone = len(list(layer.children())) == 2  # with its norm
                return recurrence._replace(beside_attention=hasattr(layer, "self_attn"), is_alone=is_alone), caveats
    return None, []


def _of_mixer(mixer: Any) -> tuple[RecurrentLayer, list[str]]:
    channels = BF16 * sum(part.out_channels for part in mixer.children() if isinstance(part, nn.Conv1d))
    rough = _ROUGH.format(type(mixer).__name__)
    if hasattr(mixer, "head_k_dim"):
        delta = _delta_rule(mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim, channels)
        return delta, [_WITH_TORCH.format("flash-linear-attention's")]
    if hasattr(mixer, "ssm_state_size") and hasattr(mixer, "chunk_size"):
        mamba = _mamba_2(mixer.num_heads, mixer.head_dim, mixer.ssm_state_size, mixer.chunk_size, channels)
        return mamba, [_WITH_TORCH.format("mamba_ssm's")]
    if hasattr(mixer, "ssm_state_size"):  # Mamba-1 keeps each token's state
        return RecurrentLayer(channels * (12 + 8 * mixer.ssm_state_size)), [_WITH_TORCH.format("mamba_ssm's"), rough]
    if hasattr(mixer, "num_heads") and hasattr(mixer, "head_dim"):  # a delta rule with a decay for each channel
        return _delta_rule(mixer.num_heads, mixer.head_dim, mixer.head_dim, channels), [rough]
    return RecurrentLayer(6 * channels), [] if type(mixer).__name__.endswith("ShortConv") else [rough]


def _delta_rule(heads: int, key_dim: int, value_dim: int, channels: int) -> RecurrentLayer:
    """Estimate a delta rule's memory. On a ring the values get `key_dim` more columns for the transition."""
    keys, values, pairs_in_chunk = (FP32 * heads * size for size in (key_dim, value_dim, _DELTA_CHUNK))
    states = keys * value_dim // _DELTA_CHUNK
    kept = 8 * keys + 6 * values + 5 * pairs_in_chunk + states + 3 * channels
    return RecurrentLayer(kept, relayed=7 * keys // 2 + states * key_dim // value_dim, in_backward=4 * values)


def _mamba_2(heads: int, head_dim: int, state_size: int, chunk: int, channels: int) -> RecurrentLayer:
    values, by_state, pairs_in_chunk = (FP32 * heads * size for size in (head_dim, state_size, chunk))
    states = values * state_size // chunk
    kept = 12 * values + 6 * by_state + 2 * pairs_in_chunk + 2 * states + 3 * channels
    return RecurrentLayer(kept, in_backward=by_state + pairs_in_chunk + values)
