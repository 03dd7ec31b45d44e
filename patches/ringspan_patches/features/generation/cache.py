"""The cache that the model's layers are given during generation on the ring."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from ringspan.attention.ring import autocast_operands
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan_patches.features.generation.prompts import Dealer, Prompts
from ringspan_patches.features.generation.slots import Slots
from ringspan_patches.model.mixers import current_mixing


class RingCache(DynamicCache):
    """It keeps whatever a layer hands it, so a latent stays a latent, but only for this rank's tokens.

    In a decode step, a layer gets back those tokens of all rows as a single row, [1, heads, slots, dim]. Whatever it
    then does to each token, such as expanding a latent, is still right. Only attention needs to know the slots.

    A recurrent layer's state does not grow with the row. Every rank has all of it, in transformers' own cache layers.
    """

    is_compileable = False

    def __init__(self, config: Any, transport: Transport) -> None:
        super().__init__(config=config)
        self._transport = transport
        self.length = 0  # columns before the current forward
        self.buffers: dict[int, list[Tensor]] = {}  # by layer: keys and values, each [capacity, heads, dim]
        self._slots: dict[int | None, Slots] = {}  # by window
        self._dealers: dict[int, Dealer] = {}
        self._prompts: Prompts | None = None  # during the prefill
        self.first_columns: list[int] = []  # of each distinct prompt, after its padding
        self._updated: set[int] = set()  # the layers, in the current forward
        self._last_returned: Slots | None = None

    def begin_prefill(self, prompts: Prompts) -> None:
        self._prompts, self.first_columns = prompts, prompts.first_columns

    def end_prefill(self, prompts: Prompts) -> None:
        for layer in self.layers:
            if isinstance(layer, LinearAttentionLayer):  # on gathered rows, a repeated prompt has been left blank
                LinearAttentionLayer.reorder_cache(layer, prompts.firsts)
        self.length, self._prompts, self._dealers = prompts.length, None, {}

    def begin_step(self) -> None:
        self._updated.clear()
        for slots in self._slots.values():
            slots.advance(self.length, is_mine=self.length % self._transport.size == self._transport.rank)

    def end_step(self) -> None:
        self.length += 1

    def take_last_returned(self) -> Slots | None:
        """The slots of the keys that a layer has just got back. None if no layer has asked since the last call."""
        slots, self._last_returned = self._last_returned, None
        return slots

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.length + query_length, 0

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, ...]:
        """Both are [1, heads, local tokens, dim] in the prefill, and [rows, heads, 1, dim] in a decode step."""
        if layer_idx in self._updated or key_states.ndim != 4:
            raise UnsupportedError(
                f"Layer {layer_idx} does not cache one key and value for each token, so the ring cannot shard its "
                "cache. Use model.generate, which runs unsharded on each rank."
            )
        self._updated.add(layer_idx)
        window = getattr(self.layers[layer_idx], "sliding_window", None) if layer_idx < len(self.layers) else None
        # Attention would cast them anyway, and with them the whole cache at each step.
        new = [x.transpose(1, 2).flatten(0, 1) for x in autocast_operands(key_states, value_states)]
        if self._prompts:
            self.buffers[layer_idx] = [self._of_prompts(self._prompts, x, window) for x in new]
            return key_states, value_states
        slots = self._last_returned = self._slots[window]
        buffers = self.buffers[layer_idx]
        for index, tokens in enumerate(new):
            if slots.moved is not None:
                buffers[index] = _buffer(buffers[index][slots.moved.on(tokens.device)], slots.capacity)
            if slots.written is not None:
                buffers[index][slots.written] = tokens
        # A rank may have no key yet, but a layer cannot reshape an empty tensor.
        return tuple(buffer[None, : max(slots.used, 1)].transpose(1, 2) for buffer in buffers)

    def _of_prompts(self, prompts: Prompts, local: Tensor, window: int | None) -> Tensor:
        """A new buffer, from [local tokens, heads, dim]."""
        shard = prompts.shard
        if window is None:
            kept, held = local[: shard.count], shard.slots[: shard.count]
        else:
            if window not in self._dealers:
                self._dealers[window] = prompts.dealer(window - 1)
            kept, held = self._dealers[window](local), self._dealers[window].slots
        if window not in self._slots:
            self._slots[window] = Slots(prompts.columns(held), prompts.rows, window)
        return _buffer(kept, self._slots[window].capacity)

    @torch.compiler.disable
    def update_conv_state(self, conv_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        """A convolution's input is [1, channels, local tokens] on the shard, but its state is each row's end."""
        if self._prompts is None or current_mixing() is not self._prompts.shard:
            return super().update_conv_state(conv_states, layer_idx, *args, **kwargs)
        ends = self._prompts.last_tokens(conv_states[0].T, kwargs["conv_kernel_size"])
        super().update_conv_state(ends.mT, layer_idx, *args, **kwargs)
        return conv_states

    @torch.compiler.disable
    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        """On the shard, a recurrence ends with one state for each distinct prompt."""
        if self._prompts is not None and current_mixing() is self._prompts.shard:
            recurrent_states = recurrent_states[self._prompts.of_row]
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)


def _buffer(tokens: Tensor, capacity: int) -> Tensor:
    buffer = tokens.new_zeros(capacity, *tokens.shape[1:])
    buffer[: len(tokens)] = tokens
    return buffer
