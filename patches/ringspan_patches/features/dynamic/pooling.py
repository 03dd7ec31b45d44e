"""Whether a call runs as the plain model, on this rank alone, or pooled. The ranks settle it in two small collectives.

no gradients or not training, and no FSDP or ZeRO-3      no collective, so one rank may evaluate alone
hooks, undeclared code, or what the ring would refuse    the plain model, on all ranks
a balanced batch, or one that cannot be pooled           each rank runs its own
"""

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ringspan.comm.host_link import gather_on_host
from ringspan.comm.transport import Transport
from ringspan.costs.counting import count_pooling
from ringspan.costs.flops import flops_per_sequence
from ringspan.errors import PerformanceWarning
from ringspan.nn.loss import IGNORED
from ringspan.schedule.pooling import imbalance, is_balanced
from ringspan_patches.features.dynamic.batch import Members
from ringspan_patches.features.dynamic.offers import Offer, make_offer, share_prefixes
from ringspan_patches.model.batch import Batch, check_ids, is_ready_made
from ringspan_patches.model.call import Call, Step
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.keywords import REFUSALS, is_on
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.registry import forward_author, undeclared_hooks

_MARKS_OF_PACKING = "position_ids", "cu_seq_lens_q", "seq_idx"


class Pooling(Feature):
    def __init__(self, ring: ModelOnRing, pool: Transport, machine: int) -> None:
        """`machine` is the number of ranks in one."""
        self._ring, self.pool, self.machine = ring, pool, machine
        self._flops: Callable[[Tensor], Tensor] | None = None
        self._has_printed = self._has_warned = pool.names[0] != 0 or pool.rank != 0

    def needs_all_ranks(self) -> bool:
        ring = self._ring
        is_training = torch.is_grad_enabled() and ring.decoder.training
        return self.pool.size > 1 and ring.caller.is_checked and (is_training or ring.gathers_weights())

    def runs_plain(self, call: Call) -> bool:
        inputs, config = call.inputs, call.decoder.config
        is_refused = any(is_on(inputs.get(name)) for name in REFUSALS) or config.output_attentions
        is_general = bool(call.undeclared) or any(map(undeclared_hooks, call.survey.in_decoder))
        is_general |= is_ready_made(inputs.get("attention_mask"))
        # The ring keeps packed documents apart where the plain model might not, and only it obeys a budget.
        needs_a_step = any(inputs.get(name) is not None for name in _MARKS_OF_PACKING) or bool(call.options.memory)
        flags = [is_refused, is_general, needs_a_step]
        if self.needs_all_ranks():
            flags = _agree_on(flags, self._ring, call, self._ring.replicas_in_step() or self.pool)
        is_refused, is_general, needs_a_step = flags
        if is_general:
            self._warn("the decoder has a hook or undeclared code (see ringspan.declare), or the batch has a 4-D mask")
        elif is_refused:
            self._warn("the call asks for attention weights, or for something else that the ring does not support")
        is_evaluation = not (torch.is_grad_enabled() or self.needs_all_ranks() or inputs.get("_wanted"))
        return is_refused or ((is_general or is_evaluation) and not needs_a_step)

    def flops(self, lengths: list[int]) -> list[float]:
        self._flops = self._flops or flops_per_sequence(self._ring.model, self._ring.decoder)
        return self._flops(torch.tensor(lengths, dtype=torch.float64, device="cpu")).tolist()

    def agree(self, step: Step, batch: Batch | None, inputs: Mapping[str, Any]) -> Members | None:
        """None if the ranks do not pool this call. `batch` is None on the general path."""
        if not self.needs_all_ranks():
            return None
        offer = Offer() if batch is None else make_offer(step, batch, inputs, sum(self.flops(batch.doc_lengths)) / 1e3)
        table = gather_on_host(offer.as_tensor(), self.pool, step.device, "to pool a step")
        offers = list(map(Offer.read, table.tolist()))
        axes = {each.position_axes for each in offers} - {0}
        if batch is None or not offer.kind or any(each.kind != offer.kind for each in offers) or len(axes) > 1:
            self._warn(
                "it has NEFTune, a hook on a weight, a layer that reads full sequences or an input that is not per "
                "token, or the ranks call the model with different arguments"
            )
            return None
        tokens, work = [each.tokens for each in offers], [each.work for each in offers]
        count_pooling(sum(work) / len(work), max(work))
        pools = not is_balanced(tokens, work) or share_prefixes(offers)
        self._print_first_line(imbalance(work), pools)
        return Members(self.pool, step.device, offers, batch) if pools else None

    def _warn(self, cause: str) -> None:
        if not self._has_warned and self.pool.size > 1 and torch.is_grad_enabled() and self._ring.decoder.training:
            self._has_warned = True
            message = f'cp="dynamic" cannot balance this step: {cause}. It runs as plain data parallelism.'
            warnings.warn(message, PerformanceWarning, stacklevel=1)

    def _print_first_line(self, before: float, pools: bool) -> None:
        if not self._has_printed:
            self._has_printed, verdict = True, "so the ranks share the work" if pools else "so nothing moves"
            load = f"the first step's busiest rank brings {before:.2f}x the mean work"
            print(f"ringspan: cp=dynamic over {self.pool.size} ranks, {load}, {verdict}", file=sys.stderr, flush=True)


def _agree_on(flags: list[bool], ring: ModelOnRing, call: Call, ranks: Transport) -> list[bool]:
    """Whether each flag is set on any rank. A batch with an ID outside the vocabulary raises on all of them."""
    try:
        _check_ids(ring, call)
        fault = None
    except ValueError as error:
        fault = error
    mine = torch.tensor([fault is not None, *flags], dtype=torch.uint8, device="cpu")
    is_bad, *columns = gather_on_host(mine, ranks, call.device, "to pool a step").T.tolist()
    if fault:
        raise fault
    if any(is_bad):
        raise ValueError(f"The batch of rank {ranks.names[is_bad.index(1)]} has IDs outside the vocabulary.")
    return list(map(any, columns))


def _check_ids(ring: ModelOnRing, call: Call) -> None:
    """Only a stock language model is sure to read its inputs and labels as tokens."""
    model, inputs = ring.model, call.on_host(call.inputs)
    if model.config is call.decoder.config and model.can_generate() and forward_author(model):
        for name in "input_ids", "labels":
            if isinstance(ids := inputs.get(name), Tensor):
                ignored = ids == inputs.get("ignore_index", IGNORED)
                check_ids(name, ids.masked_fill(ignored & (name == "labels"), 0), model.config.vocab_size)
