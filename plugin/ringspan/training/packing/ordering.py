"""The order of a window's rows. It is the same for every mesh and every number of rows in a step.

No dealing can even out a step in which one row is a single document and the others are full of short ones. So rows come
in groups of like cost. Heavy and light groups take turns, so that any few steps have about the window's whole mix.

rows by their cost    1 1 2 2 | 3 3 4 4 | 6 7 7 8 | 9 9 9 9         in groups of 4 here
in the stream         4 3 4 3 | 9 9 9 9 | 2 1 1 2 | 7 8 6 7
"""

import torch
from torch import Tensor

from ringspan.training.packing.balance import pairs_in
from ringspan.training.packing.pieces import PieceTable
from ringspan.training.packing.shuffle import scrambled

_GROUP = 8  # rows. A larger group would suit more replicas, and leave a step with less variety.
_GOLDEN_STEP = 0x9E3779B9  # the golden ratio's fraction, of 2 ** 32
_OPEN_SHARE, _FEWEST_OPEN = 1 / 8, 16  # of a window's long documents, those that are being read at one time


def order_rows(pieces: PieceTable, rows: list[list[int]], rows_before: int, seed: int) -> list[int]:
    """Groups begin at multiples of `_GROUP`, counted with the stream's `rows_before` this window, as steps do."""
    held = pieces[[piece for row in rows for piece in row]]
    row_of = torch.repeat_interleave(torch.tensor(list(map(len, rows))))

    def row_sums(values: Tensor) -> Tensor:
        return values.new_zeros(len(rows)).index_add(0, row_of, values)

    noise = scrambled(torch.arange(len(rows)) - seed)
    costs = row_sums(pairs_in(held.size))
    by_cost = (costs * (2048 + noise % 64)).argsort(stable=True)  # within 3%, so that each epoch has other groups

    # The groups at the window's ends are completed by its neighbours. All take these rows from their middle.
    leading = min(-rows_before % _GROUP, len(rows))
    odd = leading + (len(rows) - leading) % _GROUP
    lighter = (len(rows) - odd) // (2 * _GROUP) * _GROUP
    light, ends, heavy = by_cost.tensor_split([lighter, lighter + odd])
    groups = torch.cat([light, heavy]).view(-1, _GROUP)

    # Neighbours by source, and then by cost, are scattered as far apart as they can be by steps of the golden ratio.
    mean_source = row_sums(held.source * held.size)[groups].sum(1) / row_sums(held.size)[groups].sum(1).double()
    groups = groups[mean_source.round().argsort(stable=True)]
    groups = groups[((seed + torch.arange(len(groups)) * _GOLDEN_STEP) % 2**32).argsort(stable=True)]

    groups = groups.gather(1, (noise[groups] >> 6).argsort(dim=1, stable=True))
    ends = ends[(noise[ends] >> 6).argsort(stable=True)]
    return torch.cat([ends[:leading], groups.flatten(), ends[leading:]]).tolist()


def read_long_documents_in_turn(pieces: PieceTable, rows: list[list[int]], length: int, seed: int) -> list[list[int]]:
    """Swap a source's full rows, which all cost the same, so that few of its documents are begun and not finished.

    Scattered, they would leave nearly every long document in shreds for a stage that goes on with longer rows.

    scattered    c2 a1 d1 b2 | c1 b1 a2 d2        stopping here leaves a half of each
    in turn      a1 b1 a2 b2 | c1 d1 c2 d2        and here c and d whole
    """
    firsts = pieces[[row[0] for row in rows]]
    swapped = torch.arange(len(rows))
    for source in firsts.source.unique():
        places = ((firsts.source == source) & (firsts.size == length)).nonzero()[:, 0]
        full = firsts[places]
        entries, document = full.entry.unique(return_inverse=True)
        if len(entries) < 2 * _FEWEST_OPEN:  # a step would hold too few of them
            continue
        turn = scrambled(entries + seed).argsort(stable=True).argsort()[document]
        begins = torch.zeros_like(entries).scatter_reduce(0, document, full.start, "amin", include_self=False)
        progress = (full.start - begins[document]).double() / full.document_size
        due = turn + progress * max(_FEWEST_OPEN, _OPEN_SHARE * len(entries))
        swapped[places] = places[due.argsort(stable=True)]
    return [rows[index] for index in swapped.tolist()]
