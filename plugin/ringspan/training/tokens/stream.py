"""An endless stream of packed rows, whose place is a few numbers on any mesh."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from numbers import Integral
from typing import Any, Literal

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ringspan.comm.mesh import device_of
from ringspan.training.packing.balance import attention_work, deal
from ringspan.training.packing.batch import count_targets, make_batch
from ringspan.training.packing.report import report
from ringspan.training.packing.sources import Row, ShuffledSource, Upsample, make_sources, token_shares
from ringspan.training.tokens import migration
from ringspan.training.tokens.documents import Documents

_MOST_ROWS, _MOST_LENGTH = 2**20, 2**26  # far above any real step. A slip such as 10**12 would exhaust the memory.
_MOST_TOKENS = 2**31 - 1  # in a replica's batch, as `cu_seq_lens_q` is int32


class PackedStream:
    """Documents, shuffled anew in each epoch and packed into sequences of `length` tokens.

    Each step takes the next `rows` sequences, which are the same on any mesh, and `next` gives this replica's share.
    Each batch marks its documents, which keeps them apart in attention and in recurrences. The stream never ends.

    Args:
        documents: The tokenized data, or a list with one `Documents` for each source.
        mesh: The mesh from `ringspan.init_mesh`. Ranks with the same dp rank get the same batches.
        rows: The global batch size: the sequences in a step, over all replicas. At most 2 ** 20.
        length: The sequence length. At most 2 ** 26, and a replica's batch must have fewer than 2 ** 31.
        seed: It decides the order of the documents, and must be the same on all ranks.
        packing: "cut" lays the documents end to end and cuts wherever a sequence is full. "whole" cuts only a document
            that is longer than a sequence, and pads the gaps.
        weights: Each source's share of the tokens, in any unit. None weighs them by their tokens, after upsampling.
        upsample: How often an epoch holds a document of at least some length: with {8192: 2, 32768: 4.5}, one of
            10,000 tokens comes twice. It holds for all sources, or is a list with a mapping or None for each.
        balance: Whether to assign a step's sequences so that the replicas have equal work. None does so, except for one
            source with packing="cut" and no upsampling, whose sequences are assigned in order.

    Raises:
        ValueError: `rows` is not a positive multiple of dp, `length` is below 2 or, with packing="cut", above the
            data's tokens, either is above its limit, or `packing`, `weights` or `upsample` is not valid.
    """

    def __init__(
        self,
        documents: Documents | Sequence[Documents],
        mesh: DeviceMesh,
        rows: int,
        length: int,
        seed: int = 0,
        packing: Literal["cut", "whole"] = "cut",
        *,
        weights: Sequence[float] | None = None,
        upsample: Upsample | Sequence[Upsample | None] | None = None,
        balance: bool | None = None,
    ) -> None:
        self._replica, self._replicas = mesh.get_local_rank("dp"), mesh["dp"].size()
        _require_within_limits(rows, length, self._replicas)
        if rows < 1 or rows % self._replicas:
            raise ValueError(f"The {rows} sequences of a step must be a positive multiple of dp={self._replicas}.")
        if packing not in ("cut", "whole"):
            raise ValueError(f'packing must be "cut" or "whole", not {packing!r}.')
        self._sources = make_sources(documents, upsample)
        self._shares = token_shares(self._sources, weights)
        tokens = sum(source.documents.tokens for source in self._sources)
        if packing == "cut" and not 2 <= length <= tokens:
            raise ValueError(f"A sequence of {length} tokens must have from 2 to the data set's {tokens}.")
        if length < 2:
            raise ValueError(f"A sequence must have at least 2 tokens, not {length}.")
        self._rows, self._length, self._seed, self._balance = rows, length, seed, balance
        self._device = device_of(mesh)
        self._asked_packing = packing
        self._start(migration.FORMAT)

    def __iter__(self) -> "PackedStream":
        return self

    def __next__(self) -> dict[str, Any]:
        """This replica's next batch, as keywords for the model.

        Returns:
            `input_ids`, `position_ids`, `labels` and `seq_idx`, each [rows / dp, length] on the mesh's device;
            the documents' boundaries as transformers takes them: `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and
            `max_length_k`; and `num_items_in_batch`: the step's targets per replica, or 1 if it has none.
            With packing="whole", also `is_padding`, a bool tensor of the sequences' shape.

        Raises:
            ValueError: A file of the data is damaged. Only the ranks that read that part of it raise.
        """
        return self._batch([next(self._packer) for _ in range(self._rows)], padded=self._packing == "whole")

    def once(self) -> Iterator[dict[str, Any]]:
        """Go through every token of every source once, for validation. The stream keeps its place.

        Weights and upsampling do not apply. All replicas get the same number of batches.

        Yields:
            Batches with the keys that packing="whole" has. The last is filled up with sequences of padding, so a
            replica may have no target in it. Weigh each batch's loss by its targets: the labels other than -100.
        """
        sources = [ShuffledSource(source.documents) for source in self._sources]
        rows = type(self._packer)(sources, token_shares(sources, None), self._length, self._seed).one_epoch()
        while step := list(islice(rows, self._rows)):
            yield self._batch(step + [[]] * (self._rows - len(step)), padded=True)

    def describe(self) -> str:
        """Say what the sequences hold, from a sample of them. The stream keeps its place, and no other rank takes part.

        Returns:
            Lines to print: a histogram of the tokens' positions, the share of padding, and the mix of sources.
        """
        text = report(self._packer.preview(), self._length, self._packing, self._sources, self._shares)
        return text if self._packing == self._asked_packing else f"{text}\n{migration.STILL_CUT}"

    def state_dict(self) -> dict[str, Any]:
        """The stream's place, and what identifies its data and order. It is the same on all ranks."""
        sources = [copy.deepcopy(source.identity) for source in self._sources]
        place = {"place": self._packer.place(), "began_in": self._began_in}
        return {"format": migration.FORMAT, "sources": sources, **self._order(), **place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved place, with no token repeated or skipped. The mesh, `rows` and `length` may have changed.

        A state of an earlier version goes on with the sequences that that version would have given. One of 0.1.0
        thus keeps packing="cut", and warns if this stream was made with "whole".

        Args:
            state: The result of `state_dict`.

        Raises:
            ValueError: The documents, seed, packing, weights or upsampling are not those of the saved stream.
        """
        state = migration.upgraded(state, self.state_dict())
        _require_same({"the number of sources": len(self._sources)}, {"the number of sources": len(state["sources"])})
        for number, (source, saved) in enumerate(zip(self._sources, state["sources"], strict=True)):
            _require_same(source.identity, saved, where=f" of source {number}" if len(self._sources) > 1 else "")
        _require_same(self._order(), state)
        self._start(state["began_in"])
        self._packer.seek(state["place"])
        if self._packing != self._asked_packing:
            warnings.warn(migration.STILL_CUT, stacklevel=2)

    def _start(self, began_in: int) -> None:
        self._began_in, (self._packing, packer) = began_in, migration.packing_of(began_in, self._asked_packing)
        self._packer = packer(self._sources, self._shares, self._length, self._seed)

    def _order(self) -> dict[str, Any]:
        return {"seed": self._seed, "packing": self._asked_packing, "weights": list(self._shares)}

    def _batch(self, rows: list[Row], padded: bool) -> dict[str, Any]:
        batch = make_batch(self._sources, self._my_share(rows), self._length, padded)
        batch = {name: value.to(self._device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        # Each replica divides by the mean count, so that every target of the step weighs the same on any mesh.
        return batch | {"num_items_in_batch": count_targets(self._sources, rows) / self._replicas or 1.0}

    def _my_share(self, rows: list[Row]) -> list[Row]:
        by_default = self._packing == "whole" or len(self._sources) > 1 or self._sources[0].upsample
        if self._replicas > 1 and (by_default if self._balance is None else self._balance):
            return [rows[row] for row in deal(list(map(attention_work, rows)), self._replicas)[self._replica]]
        share = self._rows // self._replicas
        return rows[self._replica * share :][:share]


def _require_within_limits(rows: int, length: int, replicas: int) -> None:
    for name, value, most in ("rows", rows, _MOST_ROWS), ("length", length, _MOST_LENGTH):
        if not isinstance(value, Integral) or value > most:
            raise ValueError(f"{name} must be a whole number of at most {most:,}, but is {value!r}.")
    if rows // replicas * length > _MOST_TOKENS:
        raise ValueError(
            f"{rows:,} sequences of {length:,} tokens are too many for dp={replicas}: a replica's batch can have "
            f"at most {_MOST_TOKENS:,} tokens. Lower `rows`, and accumulate gradients over several batches."
        )


def _require_same(own: dict[str, Any], saved: dict[str, Any], where: str = "") -> None:
    for name, value in own.items():
        if saved[name] != value:
            raise ValueError(
                f"The data has changed: {name}{where} was {saved[name]!r} and is {value!r}, so samples would be "
                "repeated or skipped. Use the same data and settings, or start a new run from exported weights."
            )
