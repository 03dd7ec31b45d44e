"""The interface between the executor and whatever computes attention on one device."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringspan.schedule.ranges import Selection
from ringspan.schedule.tiles import Tile, Tiles
from ringspan.schedule.traced import TracedMod

HALF_PRECISION = torch.float16, torch.bfloat16
# In a tensor of one call. Some kernels index in int32, and pad their workspace, so this is half of what that allows.
MOST_VALUES = 2**30


@dataclass(frozen=True, eq=False)
class PositionBias:
    """A score gains its query's *features* times the table's row for the distance to its key.

    The features follow each query's own numbers in q, and so go wherever it goes. A sink of its own may follow them.
    """

    table: Tensor  # [extent + 1, features]: the last row is zero, and serves all greater distances
    gradient: Tensor  # the backward adds the table's to this
    places: Tensor  # [tokens] on the host: rising along the sequence, and apart by the distances
    has_sinks: bool = False

    @classmethod
    def of(cls, by_distance: Tensor, places: Tensor) -> "PositionBias":
        table = pad(by_distance, (0, 0, 0, 1))
        return cls(table, table.new_zeros(table.shape, dtype=at_least_fp32(table.dtype)), places)

    @property
    def extent(self) -> int:
        return len(self.table) - 1

    def split(self, q: Tensor) -> tuple[Tensor, ...]:
        """Split q into the queries themselves, their bias features and their sinks."""
        extras = self.table.shape[1], int(self.has_sinks)
        return q.split([q.shape[3] - sum(extras), *extras], dim=3)


@dataclass(frozen=True, eq=False)
class Mods:
    """A `mask_mod` and a `score_mod`, for irregular tiles. A call's batch is then one: the sequences lie end to end."""

    mask: TracedMod | None
    score: TracedMod | None
    lengths: tuple[int, int]  # the queries and the keys in one sequence
    # The numbers, among those of all ranks, of the heads, queries and keys that a kernel has in hand.
    heads: Tensor | None = None
    queries: Tensor | None = None
    keys: Tensor | None = None
    shifts: Tensor | None = None  # [queries, heads], taken off the score_mod's results
    gradients: tuple[Tensor | None, ...] = ()  # the backward adds those of the score_mod's tensors to these

    @property
    def tensors(self) -> list[Tensor]:
        """The score_mod's, and then the mask_mod's."""
        return [x for mod in (self.score, self.mask) if mod for x in mod.tensors]

    def of_call(self, call: "Call", keys_before: int = 0) -> "Mods":
        assert self.queries is not None and self.keys is not None
        shifts = None if self.shifts is None else self.shifts[call.queries]
        return replace(self, queries=self.queries[call.queries], keys=self.keys[keys_before:][call.keys], shifts=shifts)

    def indices(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mods' arguments b, h, q_idx and kv_idx, which broadcast to [heads, queries, keys]."""
        assert self.heads is not None and self.queries is not None and self.keys is not None
        queries, (q_length, k_length) = self.queries[None, :, None], self.lengths
        return queries // q_length, self.heads[:, None, None], queries % q_length, self.keys[None, None] % k_length

    def differentiable(self) -> TracedMod | None:
        """The score_mod, with a new leaf for each tensor that wants a gradient."""
        if self.score is None:
            return None
        pairs = zip(self.score.tensors, self.gradients, strict=True)
        return replace(self.score, tensors=tuple(x.detach().requires_grad_(total is not None) for x, total in pairs))

    def backpropagate(
        self, score: TracedMod | None, results: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The gradients of `inputs`. Those of the tensors of `score`, from `differentiable`, go to their totals."""
        leaves = [x for x in score.tensors if x.requires_grad] if score else []
        found = torch.autograd.grad(results, [*inputs, *leaves], grads, materialize_grads=True)
        for total, grad in zip((x for x in self.gradients if x is not None), found[len(inputs) :], strict=True):
            total.add_(grad)
        return found[: len(inputs)]


def lowest_score(dtype: torch.dtype) -> float:
    """Kernels raise a score_mod's lower results to this, but for -inf. It leaves room for `no_keys_lse` below it."""
    return torch.finfo(dtype).min / 4


def no_keys_lse(dtype: torch.dtype) -> float:
    """The log-sum-exp of a query that a mod leaves without keys. With -inf, merges and backwards would give NaN."""
    return torch.finfo(dtype).min / 2


@dataclass(frozen=True)
class Scoring:
    """How query-key products become weights."""

    scale: float
    softcap: float | None = None  # a scaled product s becomes softcap x tanh(s / softcap)
    dropout: float = 0.0
    seed: int = 0  # for dropout: a call's forward and backward get the same one
    bias: PositionBias | None = None  # only `biased` knows of it, and hands on the calls that it does not reach
    selected: Tensor | None = None  # [queries, budget] in int32: each query sees only these keys. See `sparse`.
    keys_begin_with_values: bool = False  # for selected keys: a whole key is v, followed by k, which may have no width
    mods: Mods | None = None  # only a kernel that `reads_mods` gets them


@dataclass(frozen=True, eq=False)
class Call:
    """One launch of a kernel, and the queries and keys that the executor selects for it. No query repeats."""

    queries: Selection
    keys: Selection


@dataclass(frozen=True, eq=False)
class TileCall(Call):
    """A launch for one tile."""

    tile: Tile

    @classmethod
    def of(cls, tile: Tile) -> "TileCall":
        return cls(slice(tile.q_start, tile.q_stop), slice(tile.k_start, tile.k_stop), tile)


class Share(NamedTuple):
    """What one call adds to the output or to a gradient."""

    tokens: Selection
    values: Tensor  # [batch, those tokens, heads, dim]
    lse: Tensor | None = None  # [batch, those tokens, heads], for an output

    def covers(self, whole: Tensor) -> bool:
        return isinstance(self.tokens, slice) and self.values.shape[1] == whole.shape[1]


CallType = TypeVar("CallType", bound=Call)


class Kernel(ABC, Generic[CallType]):
    """Attention of local queries to one block of keys, on one device.

    q, out and grad are [batch, queries, heads, dim]; k and v are [batch, keys, K/V heads, dim];
    lse is [batch, queries, heads], in fp32 or wider. Any of them may be a strided view. V's dim may differ from K's,
    and consecutive query heads share a K/V head.

    The tensors hold only the call's queries and keys. A call is never empty, and each of its queries sees a key.
    Autograd and autocast are off. Results have q's dtype or a wider one, and must be new tensors, because the merge
    may write to them.

    A kernel that sets `reads_mods` must apply `scoring.mods`, as `tiled.py` does, and give a query that they leave
    without keys an output of zero and the log-sum-exp `no_keys_lse`.
    """

    name: str  # for the `kernel` option
    generations: Container[int] | None = None  # a GPU kernel's major compute capabilities
    reads_mods = False  # whether it applies `scoring.mods`, and so can compute irregular tiles

    @abstractmethod
    def supports(self, q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        """Whether the kernel takes this device, dtype, head dim and scoring.

        It must be false if `scoring.softcap` or `scoring.dropout` is set and the kernel would ignore it.
        """

    def covers(self, all_tiles: Sequence[Tiles]) -> bool:
        """Whether the kernel takes all the tiles of a plan."""
        return True

    def for_plan(self, length: int) -> "Kernel[CallType]":
        """What runs a new plan over `length` tokens in all, unless the user has named this kernel. It is asked once."""
        return self

    def for_block(self, keys_before: int) -> "Kernel[CallType]":
        """What makes the calls for one block, which a rank gets after this many keys. Most kernels need not know."""
        return self

    @abstractmethod
    def calls(self, tiles: Tiles, batch: int, device: torch.device) -> Iterable[CallType]:
        """Launches that cover `tiles` exactly once, for `batch` sequences. They are made once for each plan."""

    @abstractmethod
    def forward(self, call: CallType, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Output and natural log-sum-exp over the call's keys alone. A score is `scoring.scale` times a product."""

    @abstractmethod
    def backward(
        self, call: CallType, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The call's share of dQ, dK and dV, given the output and log-sum-exp over *all* keys."""


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums and log-sum-exps."""
    return dtype if dtype == torch.float64 else torch.float32


def select(x: Tensor, tokens: Selection) -> Tensor:
    """`x[:, tokens]`. Even a view costs the host an operator call, so all tokens are `x` itself."""
    return x if isinstance(tokens, slice) and tokens.stop - tokens.start == x.shape[1] else x[:, tokens]


def no_autocast(like: Tensor) -> torch.autocast:
    """Turn autocast off: it would narrow the products that a kernel computes in fp32."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def widen(*tensors: Tensor, multiple: int = 1) -> list[Tensor]:
    """Pad head dims with zeros to one width, for kernels that need that. It changes no product."""
    width = round_up(max(x.shape[-1] for x in tensors), multiple)
    return [x if x.shape[-1] == width else pad(x, (0, width - x.shape[-1])) for x in tensors]


def narrow(result: Tensor, operand: Tensor) -> Tensor:
    """Remove from a result the head-dim padding that `widen` gave the operand."""
    return result if result.shape[-1] == operand.shape[-1] else result[..., : operand.shape[-1]]
