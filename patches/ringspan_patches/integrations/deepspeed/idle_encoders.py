"""Keeping the optimizer off an encoder that no replica has used, as in one process.

There, such weights have no gradient, and the optimizer skips them. DeepSpeed gives it flat buffers with zeros in
their place, so weight decay and momentum would move them. Their slices are therefore put back after each step:

    flat buffer    | embedding | encoder | encoder | layer | ...
                                \\_ saved, and restored _/
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ringspan.nn.averaging import Averaging
from ringspan_patches.integrations.ring import Ring


class _Slice(NamedTuple):
    """This rank's part of one weight, in a flat buffer that the optimizer holds."""

    flat: Tensor
    start: int
    length: int

    def views(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """The weight itself, and each state that has one number for each of its numbers."""
        tensors = {"weight": self.flat.detach(), **optimizer.state.get(self.flat, {})}
        alike = {name: x for name, x in tensors.items() if isinstance(x, Tensor) and x.shape == self.flat.shape}
        return {name: x.view(-1).narrow(0, self.start, self.length) for name, x in alike.items()}


class IdleEncoders:
    def __init__(self, engine: Any, ring: Ring, weights: dict[Tensor, Averaging]) -> None:
        """`weights` are the encoders' trainable ones, each with the object that brings zeros for it."""
        self._engine, self._ring, self._weights = engine, ring, list(weights)
        self._last_used: dict[Tensor, int] = {}  # the optimizer step in which a real gradient last came
        self._idle: tuple[int, list[Tensor]] = -1, []
        self._saved: dict[_Slice, dict[str, Tensor]] = {}
        for weight, averaging in weights.items():
            weight.register_hook(partial(self._note_gradient, weight, averaging))
        engine.basic_optimizer.register_step_pre_hook(self._save)
        engine.basic_optimizer.register_step_post_hook(self._restore)

    def _note_gradient(self, weight: Tensor, averaging: Averaging, grad: Tensor) -> None:
        if not averaging.is_stand_in(grad):
            self._last_used[weight] = self._engine.global_steps

    def _idle_weights(self) -> list[Tensor]:
        """The weights that no replica used in this step. ZeRO steps once for each buffer, so it is cached."""
        step = self._engine.global_steps
        if self._idle[0] != step:
            here = [self._last_used.get(weight) == step for weight in self._weights]
            used = self._ring.peers.all_gather(torch.tensor(here, dtype=torch.uint8, device=self._ring.device)).any(0)
            self._idle = step, [weight for weight, yes in zip(self._weights, used.tolist(), strict=True) if not yes]
        return self._idle[1]

    def _save(self, optimizer: Optimizer, *_: object) -> None:
        stepping = {flat for group in optimizer.param_groups for flat in group["params"]}
        for weight in self._idle_weights():
            if weight in stepping:  # without ZeRO, in fp32
                weight.grad = None
            elif (part := self._slice_of(weight, stepping)) is not None:
                self._saved[part] = {name: view.clone() for name, view in part.views(optimizer).items()}

    def _restore(self, optimizer: Optimizer, *_: object) -> None:
        while self._saved:
            part, before = self._saved.popitem()
            for name, view in part.views(optimizer).items():
                view.copy_(before[name]) if name in before else view.zero_()  # the first step makes the states

    def _slice_of(self, weight: Any, stepping: set[Tensor]) -> _Slice | None:
        """This rank's slice of a weight, or None if no part of it is in the buffers that are being stepped."""
        zero = self._engine.optimizer
        if self._engine.zero_optimization_stage() == 3:
            if (place := zero.grad_position.get(zero.get_param_id(weight))) is None:
                return None
            flat = zero.fp32_partitioned_groups_flat[place[0]]
            return _Slice(flat, *place[1:]) if flat in stepping else None
        if (mapping := getattr(weight, "_hp_mapping", None)) is not None:
            memory, address = mapping.hp_fragment.untyped_storage().data_ptr(), mapping.hp_fragment_address
            flat = next((x for x in stepping if x.untyped_storage().data_ptr() == memory), None)
            return None if flat is None else _Slice(flat, address.start, address.numel)
        # In half precision without ZeRO, each group has one fp32 buffer, or else each weight has.
        for number, group in enumerate(getattr(zero, "fp16_groups", ())):
            for place in (place for place, each in enumerate(group) if each is weight):
                if hasattr(zero, "fp32_groups"):
                    return _Slice(zero.fp32_groups[number][place], 0, weight.numel())
                start = sum(each.numel() for each in group[:place])
                return _Slice(zero.fp32_groups_flat[number], start, weight.numel())
        return None
