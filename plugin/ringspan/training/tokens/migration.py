"""Stream states that earlier versions stored, and the order in which those versions read. Only this file knows them.

    format    stored by                                         its place with packing="cut"
    1         0.1.0, which had no other packing                 "position": the tokens drawn
    2         later versions, for one source without            the same
              upsampling and with "cut"
              and for any other stream                          for each source: its epoch, tokens in that, tokens drawn
    3         this version                                      for each source: a `Cursor`

Only the last two lines have the key "format". A migrated state notes as "began_in" the format that its run began with,
and passes that on to all its later states. So the run keeps its rows through any number of resumes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringspan.training.packing.best_fit import best_fit, closed_by_pairs
from ringspan.training.packing.cut import CutRows, Tape
from ringspan.training.packing.sources import Cursor, ShuffledSource, seed_of
from ringspan.training.packing.whole import WholeDocumentRows

FORMAT = 3
STILL_CUT = (
    'This run began before there was a choice of packing, so it goes on with packing="cut" and the same sequences.'
)

_COUNTED_AT_ONCE = 1 << 20  # entries, while a place in tokens is sought

State = dict[str, Any]


def upgraded(saved: State, own: State) -> State:
    """`saved` in today's format, but for its place. What it does not record is taken from `own`, the stream's state.

    Raises:
        ValueError: A newer version stored it.
    """
    if "format" not in saved:
        source = own["sources"][0] | {name: saved[name] for name in ("tokens", "checksum", "sample") if name in saved}
        saved = {
            "format": 2,
            "sources": [source | {"upsample": {}}],
            "seed": saved["seed"],
            "packing": "cut",
            "weights": [1.0],
            "place": {"tapes": [[*divmod(saved["position"], saved["tokens"]), saved["position"]]]},
            "began_in": 2 if "packing" in saved else 1,
        }
    if saved["format"] == 2:
        saved = {"began_in": 2} | saved | {"format": FORMAT}
    if saved["format"] != FORMAT:
        raise ValueError(f"The saved data position is in format {saved['format']}, which needs a newer ringspan.")
    return saved | {"packing": own["packing"]} if saved["began_in"] == 1 else saved


def in_released_order(state: State) -> State:
    """A new stream's state, changed so that it reads as earlier versions did: for a migrated run's later stages."""
    return state | {"began_in": 2}


def packing_of(began_in: int, asked: str) -> tuple[str, type[CutRows | WholeDocumentRows]]:
    """The packing that a run goes on with, and the class that gives its rows."""
    if asked == "cut" or began_in == 1:
        return "cut", CutRows if began_in == FORMAT else _ReleasedCutRows
    return "whole", WholeDocumentRows if began_in == FORMAT else _ReleasedWholeRows


class _ReleasedWholeRows(WholeDocumentRows):
    """packing="whole" as earlier versions had it. The two methods in the middle save no padding, but decide rows."""

    methods = best_fit, partial(best_fit, sorted_from=1 / 32), partial(best_fit, sorted_from=0), closed_by_pairs
    windows_may_shrink = False


class _RandpermTape(Tape):
    def __init__(self, source: ShuffledSource, number: int, seed: int) -> None:
        super().__init__(source, number, seed)
        self._orders: dict[int, Tensor] = {}  # of one epoch. A preview's copy of the tape shares it.

    def look_up(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        epoch, place = divmod(first, self.source.entries)
        if epoch not in self._orders:
            self._orders.clear()
            seed = seed_of(self.seed, epoch, self.number) if self.number else seed_of(self.seed, epoch)
            dtype = torch.int32 if self.source.entries < 2**31 else torch.int64  # both give the same order
            generator = torch.Generator().manual_seed(seed)
            self._orders[epoch] = torch.randperm(self.source.entries, generator=generator, dtype=dtype)
        entries = self._orders[epoch][place : place + count].long()
        return self.source.locate(entries, torch.full_like(entries, epoch))

    def cursor_at(self, epoch: int, position: int, drawn: int) -> Cursor:
        """`position` counts the tokens that are used of this epoch."""
        entry = epoch * self.source.entries
        while position:
            ends = self.look_up(entry, min(position, _COUNTED_AT_ONCE))[1].cumsum(0)
            finished = int(torch.searchsorted(ends, position, right=True))
            entry, position = entry + finished, position - (int(ends[finished - 1]) if finished else 0)
            if finished < len(ends):
                break
        return Cursor(entry, position, drawn)


class _ReleasedCutRows(CutRows):
    """packing="cut" in the order of earlier versions, which takes 4 bytes for each entry of an epoch."""

    tape_type = _RandpermTape
    _tapes: Sequence[_RandpermTape]

    def seek(self, place: State) -> None:
        if "tapes" in place:
            place = {"cursors": [tape.cursor_at(*at) for tape, at in zip(self._tapes, place["tapes"], strict=True)]}
        super().seek(place)
