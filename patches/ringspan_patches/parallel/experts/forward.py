"""A stack's forward, when each rank has only some of the experts.

this rank's tokens  ->  send  ->  the stack's own forward, on this rank's experts  ->  combine  ->  its results
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from ringspan.comm.collectives import serving_all_ranks
from ringspan.comm.dispatch import Dispatch, sum_by_token
from ringspan.comm.host_link import gather_on_host
from ringspan.comm.transport import Transport
from ringspan.nn.gathering import OneCall, without_gathering
from ringspan.nn.intercept import Method, swapped
from ringspan.nn.state import Settings
from ringspan.nn.tiling import in_tiles
from ringspan_patches.features.tiles import warn_of_whole
from ringspan_patches.model.attention import current_run
from ringspan_patches.model.probe.trial import Trial
from ringspan_patches.model.registry import hooked_module
from ringspan_patches.parallel.experts.stacks import Stack


class ExpertsForward:
    def __init__(self, stack: Stack, transport: Transport, tile_tokens: int) -> None:
        self.stack, self.transport, self.tile_tokens = stack, transport, tile_tokens
        self.share = stack.count // transport.size  # experts on each rank
        self.own = slice(transport.rank * self.share, (transport.rank + 1) * self.share)

    @torch.compiler.disable
    def __call__(self, outer: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Tensor:
        call_of_experts = inspect.signature(type(self.stack.experts).forward).bind(outer, *args, **kwargs)
        _, x, *routing = call_of_experts.args
        if isinstance(current_run.get(), Trial):
            # Other replicas may not be in a trial run, so nothing can travel. Experts treat each token by itself.
            return x.clone() if self.stack.goes_by_place else x * routing[1].sum(-1).view(*x.shape[:-1], 1).to(x.dtype)
        _, *parts = outer.modules()
        with OneCall(parts, x) as call:  # an adapter reads the experts' weights before it calls them
            if self.stack.goes_by_place:
                return call.finish(self._run_by_place(forward, call.input))
            result = self._run(forward, call.input.flatten(0, -2), *routing)
            return call.finish(result if x.ndim == 2 else result.view(x.shape).clone())  # FSDP warns of a view

    def _run_by_place(self, forward: Method, x: Tensor) -> Tensor:
        """Only rows that are not zero travel. These experts have no bias, so the others give zero."""
        (rows,) = x.any(1).nonzero(as_tuple=True)
        choices = rows[:, None] // max(1, len(x) // self.stack.count)
        results = self._run(forward, x[rows], choices, x.new_ones(len(rows), 1))
        return results.new_zeros(x.shape).index_copy_(0, rows, results)

    def _run(self, forward: Method, x: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        """`x` is [tokens, width]. `choices` are each token's experts, and `scores` their weights in its sum."""
        if not (tiles := self._count_tiles(x)):
            return self._round_trip(forward, x, choices, scores)
        settings = Settings(self.stack.outer.modules())

        def on_tile(*tile: Tensor) -> Tensor:
            with settings.restored(), without_gathering(list(self.stack.outer.modules())):
                return self._round_trip(forward, *tile)

        return in_tiles(on_tile, (x, choices, scores), [len(tile) for tile in x.tensor_split(tiles)])

    def _count_tiles(self, x: Tensor) -> int:
        """Each tile is a round trip, so all ranks take as many as the one with the most tokens. 0 is no tiling."""
        if not self.tile_tokens:
            return 0
        _, *parts = self.stack.outer.modules()
        if hooked := hooked_module(parts):
            warn_of_whole(self.stack.experts, f"its {type(hooked).__name__} has a hook")
        mine = torch.tensor([len(x), hooked is not None], device="cpu")
        everyone = gather_on_host(mine, self.transport, x.device, "to send tokens to their experts")
        most_tokens, any_hooked = everyone.amax(0).tolist()
        return 0 if any_hooked else -(-most_tokens // self.tile_tokens)

    def _round_trip(self, forward: Method, x: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        dispatch = Dispatch(choices // self.share, self.transport)
        x, choices, scores = dispatch.send(x, choices, scores)
        # From here on, a row is one token with one of this rank's experts.
        is_here = choices // self.share == self.transport.rank
        tokens, slots = is_here.nonzero_static(size=dispatch.choices_here).unbind(1)
        rows, experts, scores = x[tokens], choices[tokens, slots] - self.own.start, scores[tokens, slots]
        with self._as_own_experts():
            terms = self._compute(forward, rows, experts, scores)
        return dispatch.combine(sum_by_token(terms, tokens, len(x)))

    def _compute(self, forward: Method, rows: Tensor, experts: Tensor, scores: Tensor) -> Tensor:
        if not len(rows):  # a row of zeros keeps this rank in the backward, where the others wait for it
            return self._compute(forward, *(x.sum(0, keepdim=True) for x in (rows, experts, scores)))[:0]
        if not self.stack.goes_by_place:
            return forward(rows, experts[:, None], scores[:, None]).flatten(0, -2)
        arrivals = nn.functional.one_hot(experts, self.share).cumsum(0)  # [rows, experts], so far
        capacity = int(arrivals[-1].max())
        places = experts * capacity + arrivals.gather(1, experts[:, None])[:, 0] - 1
        return forward(rows.new_zeros(self.share * capacity, rows.shape[1]).index_copy_(0, places, rows))[places]

    @contextmanager
    def _as_own_experts(self) -> Iterator[None]:
        """Inside, the stack is a plain one that has only this rank's experts."""
        with ExitStack() as stack:
            stack.enter_context(swapped(self.stack.experts, "num_experts", self.share))
            for module in self.stack.experts.modules():
                own = {name: x if x is None else self._own_part(x) for name, x in module._parameters.items()}
                stack.enter_context(swapped(module, "_parameters", own))
                # An adapter takes a weight out, and puts it back as a buffer if it is no Parameter.
                stack.enter_context(swapped(module, "_buffers", dict(module._buffers)))
            for adapter in self.stack.adapters:
                factors = partial(_own_factors, adapter.get_delta_factors, self.own)
                stack.enter_context(swapped(adapter, "get_delta_factors", factors))
                stack.enter_context(swapped(adapter, "get_delta_weight", partial(_multiplied, factors)))
            yield

    def _own_part(self, weight: Tensor) -> Tensor:
        assert isinstance(weight, DTensor)
        is_shared = weight.placements[0].is_replicate()
        return serving_all_ranks(weight.to_local(grad_placements=[Partial()] if is_shared else None), self.transport)


def _own_factors(factors: Method, own: slice, adapter_name: str) -> tuple[Tensor, Tensor, float]:
    """LoRA's are [experts, ...]. They stay with the layer's other weights, so each rank has all of them here."""
    left, right, scale = factors(adapter_name)
    return left[own], right[own], scale


def _multiplied(factors: Method, adapter_name: str) -> Tensor:
    left, right, scale = factors(adapter_name)
    return (left @ right * scale).to(left.dtype)
