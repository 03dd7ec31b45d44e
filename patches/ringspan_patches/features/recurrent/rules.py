"""Recurrences that are affine in their initial state, and how to run them before that state is known.

    final state = transition @ initial state + final state from zero
    outputs     = reach @ initial state      + outputs from zero

A segment's *summary* is its final state from zero and its transition, side by side: [heads, rows, columns + width].
The transition is a matrix, or a single column that scales the state's rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ringspan.kernels.base import at_least_fp32
from ringspan_patches.features.recurrent.packing_check import delta_rule_trial, keeps_documents_apart, state_space_trial
from ringspan_patches.features.recurrent.spans import Pack, Spans, joined, split_into


class SummaryShape(NamedTuple):
    heads: int
    rows: int
    columns: int  # of the state
    width: int  # of the transition


@dataclass(frozen=True)
class Rule(ABC):
    """One call of a model's kernel. *Streams* are [1, tokens, heads, ...], and weights [heads, ...] or None.

    The outputs have the first stream's shape.
    """

    kernel: Callable[..., Any]
    keywords: Mapping[str, Any]  # as the layer gave them

    @abstractmethod
    def takes_boundaries(self, streams: Sequence[Tensor]) -> bool:
        """Whether the kernel keeps the spans of a pack apart, for inputs with these dtypes and head sizes."""

    @abstractmethod
    def run(self, pack: Pack, *operands: Any) -> tuple[Tensor, Tensor | None]:
        """The outputs of whole spans, from the streams and weights, and their final states if asked for."""

    @abstractmethod
    def summary_shape(self, *streams: Tensor) -> SummaryShape: ...

    @abstractmethod
    def summarise(self, segments: Spans, *operands: Any) -> tuple[Tensor, Sequence[Tensor]]:
        """The summaries [segments, ...], and streams for `finish`, of which the first is the outputs from zero."""

    @abstractmethod
    def finish(self, state: Tensor, *drafts: Tensor) -> Tensor:
        """One segment's outputs, from its initial state [heads, rows, columns] and its part of those streams."""


class DeltaRule(Rule):
    """The streams are v, q, k, g and beta. The decay g has one value for each head, or one for each channel of k.

    The kernel treats each column of the state [key dim, value dim] by itself. So it is given more columns, which start
    as the identity and get values of zero. They end as the transition, and their outputs are the reach.
    """

    def takes_boundaries(self, streams: Sequence[Tensor]) -> bool:
        return keeps_documents_apart(self, delta_rule_trial, streams)

    def run(self, pack: Pack, *operands: Any, **changes: Any) -> tuple[Tensor, Tensor | None]:
        v, q, k, g, beta = operands
        keywords = {**self.keywords, **changes}
        if pack.has_boundaries:
            # flash-linear-attention cuts the spans into chunks on the host, and would fetch them from the device
            # if it had no copy. It keeps the result for as long as it is given these very tensors.
            keywords |= {"cu_seqlens": pack.cu_seqlens, "cu_seqlens_cpu": pack.cu_seqlens_cpu}
            keywords.pop("cu_seq_lens_q", None)  # the hub's layer would prefer it, even if it is None
        return self.kernel(q, k, v, g=g, beta=beta, **keywords)

    def summary_shape(self, *streams: Tensor) -> SummaryShape:
        v, _, k, *_ = streams
        return SummaryShape(v.shape[2], k.shape[3], v.shape[3], k.shape[3])

    def summarise(self, segments: Spans, *operands: Any) -> tuple[Tensor, Sequence[Tensor]]:
        heads, key_dim, value_dim, _ = self.summary_shape(*operands)
        v, *others = operands
        streams = pad(v, (0, key_dim)), *others
        state = heads, key_dim, value_dim, at_least_fp32(v.dtype)
        packs = segments.packs(streams, self.takes_boundaries(streams))
        results: list[Any] = [
            self.run(pack, *part, initial_state=pack.once(_identities, *state), output_final_state=True)
            for pack, part in split_into(packs, streams)
        ]
        outputs, summaries = zip(*results, strict=True)
        return joined(summaries, dim=0), joined(outputs).split([value_dim, key_dim], dim=3)

    def finish(self, state: Tensor, *drafts: Tensor) -> Tensor:
        outputs, reach = (x.squeeze(0).transpose(0, 1) for x in drafts)  # [heads, tokens, dim]
        # The backward keeps the reach, and would keep the outputs with it if both were still one tensor.
        return torch.baddbmm(outputs, reach.contiguous(), state.to(reach.dtype)).transpose(0, 1)[None]


def _identities(pack: Pack, heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> Tensor:
    """[spans, heads, key dim, value dim + key dim]: empty states, each with the identity beside it."""
    start = pad(torch.eye(key_dim, dtype=dtype, device=pack.device), (value_dim, 0))
    return start.repeat(len(pack.lengths), heads, 1, 1)


class Mamba2(Rule):
    """The streams are x, dt, B and C, and the weights A, D and dt_bias. The state is [head dim, state size].

    A head's state only decays, by exp(A dt) at each token. That gives the transition, and with C the reach.
    """

    def takes_boundaries(self, streams: Sequence[Tensor]) -> bool:
        return keeps_documents_apart(self, state_space_trial, streams)

    def run(self, pack: Pack, *operands: Any, **changes: Any) -> tuple[Tensor, Tensor | None]:
        x, dt, B, C, A, D, dt_bias = operands
        keywords = {**self.keywords, **changes, **({"seq_idx": pack.seq_idx} if pack.has_boundaries else {})}
        result = self.kernel(x, dt, A, B, C, D=D, dt_bias=dt_bias, **keywords)
        return result if keywords.get("return_final_states") else (result, None)

    def summary_shape(self, *streams: Tensor) -> SummaryShape:
        x, _, B, *_ = streams
        return SummaryShape(x.shape[2], x.shape[3], B.shape[3], 1)

    def summarise(self, segments: Spans, *operands: Any) -> tuple[Tensor, Sequence[Tensor]]:
        *streams, A, D, dt_bias = operands
        outputs, decays, summaries = [], [], []
        # Of several spans in one call, mamba_ssm gives only the last one's final state a gradient.
        for pack, (x, dt, B, C) in split_into(segments.one_by_one(), streams):
            out, state = self.run(pack, x, dt, B, C, A, D, dt_bias, return_final_states=True)
            assert state is not None
            decay = (A * self._time_steps(dt, dt_bias)).mT.cumsum(2).mT.exp()  # a GPU sums fastest along the last axis
            transition = decay[:, -1, :, None, None].expand(*state.shape[:3], 1)
            outputs.append(out)
            decays.append(decay)
            summaries.append(torch.cat([state.to(decay.dtype), transition], dim=3))
        return joined(summaries, dim=0), [joined(outputs), joined(decays), streams[3]]

    def finish(self, state: Tensor, *drafts: Tensor) -> Tensor:
        outputs, decay, C = drafts
        by_group = state.to(C.dtype).unflatten(0, (C.shape[2], -1))
        read = torch.einsum("btgn,ghpn->btghp", C, by_group).flatten(2, 3)
        return outputs + read * decay[..., None].to(outputs.dtype)

    def _time_steps(self, dt: Tensor, dt_bias: Tensor | None) -> Tensor:
        """What the kernel makes of dt."""
        dt = dt.to(at_least_fp32(dt.dtype))
        dt = dt if dt_bias is None else dt + dt_bias
        dt = softplus(dt) if self.keywords.get("dt_softplus") else dt
        return dt.clamp(*self.keywords.get("dt_limit", (0.0, torch.inf)))
