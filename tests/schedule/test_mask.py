"""Masks that list few queries, and the tiles cut from them, against dense matrices."""

import operator
import random

import pytest
import torch

from ringspan import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.pacing import make_timetable
from ringspan.schedule.plan import make_plan


def matrix(start, stop):
    keys = torch.arange(len(start))
    return (keys >= start[:, None]) & (keys < stop[:, None])


def random_mask(rng, tokens, depth=2):
    """A mask, and the same as a matrix that was worked out without it."""
    query = torch.arange(tokens)
    kind = rng.choice(["band", "documents", "ragged"] + ["both"] * 4 * bool(depth))
    if kind == "band":
        before, after = rng.choice([0, 1, 5, 40, 999]), rng.choice([0, 0, 3, 999])
        return Mask.band(tokens, before, after), matrix(query - before, query + after + 1)
    if kind == "documents":
        edges = torch.tensor([0, *sorted(rng.choices(range(tokens + 1), k=rng.randint(0, 5))), tokens])
        doc = torch.searchsorted(edges, query, right=True)
        return Mask.documents(edges.diff().tolist(), causal=False), doc[:, None] == doc
    if kind == "ragged":
        start = (query - torch.tensor(rng.choices([0, 3, 9], k=tokens))).cummax(0).values
        stop = (query + torch.tensor(rng.choices([1, 1, 1, 7], k=tokens))).cummax(0).values
        return Mask.of_each_query(start, stop), matrix(start, stop)
    combine = rng.choice([operator.and_, operator.or_])
    return tuple(map(combine, random_mask(rng, tokens, depth - 1), random_mask(rng, tokens, depth - 1)))


def coverage(all_tiles, queries, keys):
    """How often each pair is computed. No tile may have a query without keys, or a key without queries."""
    counts = torch.zeros(queries, keys, dtype=torch.long)
    for tile in (tile for tiles in all_tiles for tile in tiles):
        seen = ~tile.hidden(torch.device("cpu"))
        assert seen.any(0).all() and seen.any(1).all() and seen.sum() == tile.work
        assert not tile.cuts_high or tile.q_stop + tile.high == tile.k_stop  # as FlashAttention needs
        counts[tile.q_start : tile.q_stop, tile.k_start : tile.k_stop] += seen
    return counts


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.slow)], ids=str)
def test_the_tiles_of_every_round_cover_a_random_mask_exactly_once(seeds):
    for rng in map(random.Random, seeds):
        docs = [rng.randint(1, 90) for _ in range(rng.randint(1, 4))]
        mask, seen = random_mask(rng, sum(docs))
        mask &= Mask.documents([sum(docs)], causal=False)
        assert torch.equal(matrix(*mask.at(torch.arange(sum(docs)))), seen) and not mask.broken_rule()

        layout, side = Layout.zigzag(docs, rng.choice([1, 2, 2, 3, 4, 6])), rng.choice([7, 16, 999])
        for rank in range(layout.cp):
            timetable = make_timetable(make_plan(layout, mask, rank), layout, mask)
            mine = seen[layout.indices(rank)]
            local = mine[:, layout.indices(rank)]
            assert torch.equal(coverage([timetable.local_first, timetable.local_last], *local.shape), local)
            assert torch.equal(coverage(timetable.local.at_most(side), *local.shape), local)

            sources = dict.fromkeys(fetch.source for each in timetable.rounds for fetch in each.fetches)
            remote = torch.cat([local[:, :0], *(mine[:, layout.indices(source)] for source in sources)], dim=1)
            blocks = [coverage(each.tiles, len(mine), each.block_size) for each in timetable.rounds]
            assert torch.equal(torch.cat([local[:, :0].long(), *blocks], dim=1), remote[:, remote.any(0)])
