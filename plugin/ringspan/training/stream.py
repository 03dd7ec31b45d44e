"""An endless stream of packed rows, whose place is a few numbers on any mesh."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ringspan.comm.mesh import device_of
from ringspan.training.documents import Documents
from ringspan.training.packing.balance import attention_work, deal
from ringspan.training.packing.batch import count_targets, make_batch
from ringspan.training.packing.cut import CutRows
from ringspan.training.packing.report import report
from ringspan.training.packing.sources import Row, Source, Upsample, make_sources, token_shares
from ringspan.training.packing.whole import WholeRows

_PACKINGS: dict[str, type[CutRows | WholeRows]] = {"cut": CutRows, "whole": WholeRows}
_FORMAT = 2  # of the state. A plain stream's has no such key.
_STILL_CUT = 'This run began before there was a choice of packing, so it goes on with packing="cut" and the same rows.'


class PackedStream:
    """Documents, shuffled anew in each epoch and packed into rows of `length` tokens.

    Each step takes the next `rows` rows, which are the same on any mesh, and `next` gives this replica's share.
    Positions restart at every document, which keeps the documents apart. The stream never ends.

    Args:
        documents: The tokenized data, or a list with one `Documents` for each source.
        mesh: The mesh from `ringspan.init_mesh`. Ranks with the same dp rank get the same batches.
        rows: The rows in a step, over all replicas.
        length: The tokens in a row.
        seed: It decides the order of the documents, and must be the same on all ranks.
        packing: "cut" lays the documents end to end and cuts wherever a row is full. "whole" cuts only a document
            that is longer than a row, pads the gaps, and also restarts a hybrid model's recurrences at each document.
        weights: Each source's share of the tokens, in any unit. None weighs them by their tokens, after upsampling.
        upsample: How often an epoch holds a document of at least some length: with {8192: 2, 32768: 4.5}, one of
            10,000 tokens comes twice. It holds for all sources, or is a list with a mapping or None for each.
        balance: Whether to deal a step's rows so that the replicas have equal work. None does so, except for one
            source with packing="cut" and no upsampling, whose rows are dealt in order.

    Raises:
        ValueError: `rows` is not a positive multiple of dp, `length` is below 2 or, with packing="cut", above the
            data's tokens, or `packing`, `weights` or `upsample` is not valid.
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
        if rows < 1 or rows % self._replicas:
            raise ValueError(f"The {rows} rows of a step must be a positive multiple of dp={self._replicas}.")
        if packing not in tuple(_PACKINGS):
            raise ValueError(f'packing must be "cut" or "whole", not {packing!r}.')
        self._sources = make_sources(documents, upsample)
        self._shares = token_shares(self._sources, weights)
        tokens = sum(source.documents.tokens for source in self._sources)
        if packing == "cut" and not 2 <= length <= tokens:
            raise ValueError(f"A row of {length} tokens must have from 2 to the data set's {tokens}.")
        if length < 2:
            raise ValueError(f"A row must have at least 2 tokens, not {length}.")
        self._rows, self._length, self._seed, self._balance = rows, length, seed, balance
        self._device = device_of(mesh)
        self._asked_packing = packing
        self._start(packing)

    def __iter__(self) -> "PackedStream":
        return self

    def __next__(self) -> dict[str, Any]:
        """This replica's next batch, as keywords for the model.

        Returns:
            `input_ids`, `position_ids` and `labels`, each [rows / dp, length] on the mesh's device, and
            `num_items_in_batch`: the step's targets per replica, or 1 if it has none. With packing="whole", also
            `is_padding`, a bool tensor of the same shape, and the documents' edges as transformers takes them:
            `seq_idx`, `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
        """
        return self._batch([next(self._packer) for _ in range(self._rows)], marked=self._packing == "whole")

    def once(self) -> Iterator[dict[str, Any]]:
        """Go through every token of every source once, for validation. The stream keeps its place.

        Weights and upsampling do not apply. All replicas get the same number of batches.

        Yields:
            Batches with the keys that packing="whole" has. The last is filled up with rows of padding, so a replica
            may have no target in it. Weigh each batch's loss by its targets, which are the labels other than -100.
        """
        sources = [Source(source.documents) for source in self._sources]
        rows = _PACKINGS[self._packing](sources, token_shares(sources, None), self._length, self._seed).one_epoch()
        while step := list(islice(rows, self._rows)):
            yield self._batch(step + [[]] * (self._rows - len(step)), marked=True)

    def describe(self) -> str:
        """Say what the rows hold, from a sample of them. The stream keeps its place, and no other rank takes part.

        Returns:
            Lines to print: a histogram of the tokens' positions, the share of padding, and the mix of sources.
        """
        text = report(self._packer.preview(), self._length, self._packing, self._sources, self._shares)
        return text if self._packing == self._asked_packing else f"{text}\n{_STILL_CUT}"

    def state_dict(self) -> dict[str, Any]:
        """The stream's place, and what identifies its data and order. It is the same on all ranks."""
        if not self._is_plain:
            sources = [copy.deepcopy(source.identity) for source in self._sources]
            return {"format": _FORMAT, "sources": sources, **self._order(), "place": self._packer.place()}
        # A state of 0.1.0 stays one, which is how later resumes know to keep its rows too.
        identity = self._plain_identity(with_packing=not self._began_in_first_release)
        return identity | {"position": self._packer.place()["tapes"][0][-1]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved place, with no token repeated or skipped. The mesh, `rows` and `length` may have changed.

        A state of ringspan 0.1.0 goes on with packing="cut". It warns if this stream was made with "whole".

        Args:
            state: The result of `state_dict`.

        Raises:
            ValueError: The documents, seed, packing, weights or upsampling are not those of the saved stream.
        """
        if "format" not in state:
            self._load_plain(state)
            return
        if state["format"] != _FORMAT:
            raise ValueError(f"The data's place is in format {state['format']}, which needs a newer ringspan.")
        self._require_sources([source.identity for source in self._sources], state["sources"])
        _require_same(self._order(), state)
        self._start(self._asked_packing)
        self._packer.seek(state["place"])

    @property
    def _is_plain(self) -> bool:
        """Such a stream is as in 0.1.0: its rows are dealt in order, and its place is one number."""
        return self._packing == "cut" and len(self._sources) == 1 and not self._sources[0].upsample

    def _start(self, packing: str, began_in_first_release: bool = False) -> None:
        self._packing, self._began_in_first_release = packing, began_in_first_release
        self._packer = _PACKINGS[packing](self._sources, self._shares, self._length, self._seed)

    def _order(self) -> dict[str, Any]:
        return {"seed": self._seed, "packing": self._asked_packing, "weights": list(self._shares)}

    def _plain_identity(self, with_packing: bool) -> dict[str, Any]:
        known = self._order() | self._sources[0].identity
        return {name: known[name] for name in ("seed", "tokens", "checksum", *("packing", "sample") * with_packing)}

    def _load_plain(self, state: dict[str, Any]) -> None:
        self._require_sources([{"upsample": source.upsample} for source in self._sources], [{"upsample": {}}])
        _require_same(self._plain_identity(with_packing="packing" in state), state)
        if self._asked_packing != "cut":
            warnings.warn(_STILL_CUT, stacklevel=3)
        self._start("cut", began_in_first_release="packing" not in state)
        self._packer.seek({"tapes": [[*divmod(state["position"], state["tokens"]), state["position"]]]})

    @staticmethod
    def _require_sources(own: list[dict[str, Any]], saved: list[dict[str, Any]]) -> None:
        _require_same({"the number of sources": len(own)}, {"the number of sources": len(saved)})
        for number, identities in enumerate(zip(own, saved, strict=True)):
            _require_same(*identities, where=f" of source {number}" if len(own) > 1 else "")

    def _batch(self, rows: list[Row], marked: bool) -> dict[str, Any]:
        batch = make_batch(self._sources, self._my_share(rows), self._length, marked)
        batch = {name: value.to(self._device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        # Each replica divides by the mean count, so that every target of the step weighs the same on any mesh.
        return batch | {"num_items_in_batch": count_targets(self._sources, rows) / self._replicas or 1.0}

    def _my_share(self, rows: list[Row]) -> list[Row]:
        if self._replicas > 1 and (not self._is_plain if self._balance is None else self._balance):
            return [rows[row] for row in deal(list(map(attention_work, rows)), self._replicas)[self._replica]]
        share = self._rows // self._replicas
        return rows[self._replica * share :][:share]


def _require_same(own: dict[str, Any], saved: dict[str, Any], where: str = "") -> None:
    for name, value in own.items():
        if saved[name] != value:
            raise ValueError(
                f"The data has changed: {name}{where} was {saved[name]!r} and is {value!r}, so samples would be "
                "repeated or skipped. Use the same data and settings, or start a new run from exported weights."
            )
