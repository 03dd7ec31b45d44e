"""Layouts, and the work and traffic of the plans made from them."""

import random

import pytest

from benchmarks.plans import LONG_TAILS, packed_row, time_over_ideal, timetables, tokens_away
from ringspan import Layout
from ringspan.schedule.layout import has_sub_rings
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan
from ringspan.schedule.sub_rings import partner
from tests.support.dense import visible


def plans(layout, route="direct", **mask):
    return [make_plan(layout, Mask.documents(layout.doc_lengths, **mask), rank, route) for rank in range(layout.cp)]


def work(plan):
    return [tiles.work for tiles in plan.all_tiles]


def imbalance(layout):
    return time_over_ideal(timetables(layout))


def keys_sent(layout, **settings):
    return sum(step.fetch.incoming for plan in plans(layout, **settings) for step in plan.steps)


@pytest.mark.parametrize("cp", [1, 2, 3, 8])
def test_rank_p_holds_chunks_p_and_its_mirror(cp):
    for rank in range(cp):
        chunks = [range(5 * chunk, 5 * chunk + 5) for chunk in (rank, 2 * cp - 1 - rank)]
        assert Layout.zigzag([10 * cp], cp).indices(rank).tolist() == [*chunks[0], *chunks[1]]


def test_split_all_zigzags_each_document():
    assert Layout.zigzag([4, 8], 2, split_all=True).indices(0).tolist() == [0, 3, 4, 5, 10, 11]


@pytest.mark.parametrize("docs", [[1], [137, 41, 89, 3], [1] * 9, [5, 0, 7], [33]])
@pytest.mark.parametrize("cp", [2, 3, 4])
def test_every_token_has_one_rank_and_shares_are_even(docs, cp):
    for layout in Layout.zigzag(docs, cp, split_all=True), Layout.contiguous(docs, cp):
        assert sorted(token for rank in range(cp) for token in layout.indices(rank).tolist()) == [*range(sum(docs))]
        assert max(layout.counts) - min(layout.counts) <= 1


@pytest.mark.parametrize("cp", [2, 4, 8, 16])
def test_balance(cp):
    def busiest_over_mean(layout, cost):
        totals = [sum(map(cost, work(plan))) for plan in plans(layout)]
        return max(totals) * cp / sum(totals)

    contiguous, zigzag = Layout.contiguous([16384], cp), Layout.zigzag([16384], cp)
    assert busiest_over_mean(contiguous, bool) == pytest.approx(2 * cp / (cp + 1))  # counting blocks
    assert busiest_over_mean(contiguous, int) == pytest.approx(2 - 1 / cp, abs=0.001)  # counting pairs
    assert busiest_over_mean(zigzag, int) == 1
    assert imbalance(zigzag) == 1


@pytest.mark.parametrize("mask", [{}, {"window": 5}, {"causal": False}, {"causal": False, "window": 9}])
def test_plans_compute_and_move_nothing_that_is_masked(mask):
    docs = [40, 3, 57]
    layout, seen = Layout.zigzag(docs, 3), visible(docs, **mask)
    for rank, plan in enumerate(plans(layout, **mask)):
        mine = seen[layout.indices(rank)]
        assert sum(work(plan)) == mine.sum()
        for step in plan.steps:
            assert step.fetch.incoming == mine[:, layout.indices(step.fetch.source)].any(0).sum()


def test_the_neighbour_route_talks_to_neighbours_only():
    for rank, plan in enumerate(plans(Layout.zigzag([64], 4), "neighbour")):
        transfers = [transfer for step in plan.steps for transfer in (step.fetch, step.give_back)]
        assert {(transfer.source, transfer.target) for transfer in transfers} == {((rank - 1) % 4, (rank + 1) % 4)}


@pytest.mark.parametrize("seed", range(5))
def test_short_documents_stay_whole_and_balanced(seed):
    layout = Layout.zigzag(packed_row(131072, seed), 8)
    assert imbalance(layout) <= 1.05
    assert max(layout.counts) <= 1.02 * 131072 / 8
    assert keys_sent(layout) <= 0.1 * 7 * 131072


@pytest.mark.parametrize(
    ("count", "shortest", "longest", "cp"),
    [
        (33, 4096, 4096, 8),
        (39, 4000, 4200, 8),
        (500, 900, 1100, 32),
        (500, 1000, 1000, 32),
        (61, 512, 512, 7),
        (99, 800, 900, 12),
    ],
)
def test_near_equal_documents_are_cut_only_as_far_as_balance_needs(count, shortest, longest, cp):
    rng = random.Random(0)
    layout = Layout.zigzag([rng.randint(shortest, longest) for _ in range(count)], cp)
    assert tokens_away(layout) <= 0.2
    assert max(layout.counts) <= 1.021 * sum(layout.counts) / cp
    assert imbalance(layout) <= 1.05


@pytest.mark.slow
@pytest.mark.parametrize("cp", [16, 24])
def test_sub_rings_halve_the_traffic_of_long_tailed_rows_and_keep_the_balance(cp):
    rows = [packed_row(2**19, seed, LONG_TAILS["log-normal, median 600, sigma 1"]) for seed in range(3)]
    rows = [[*docs, 2**15, 2**14, 2**14] for docs in rows]
    layouts = [Layout.zigzag(docs, cp) for docs in rows]
    assert max(map(imbalance, layouts)) <= 1.05
    assert sum(map(keys_sent, layouts)) <= 0.5 * sum(
        keys_sent(Layout.zigzag(docs, cp, sub_rings=False)) for docs in rows
    )


@pytest.mark.parametrize(("cp", "sizes"), [(8, [2, 4, 8]), (7, [7]), (24, [2, 4, 8, 24]), (18, [2, 6, 18])])
def test_the_ranks_of_each_sub_ring_meet_first(cp, sizes):
    for rank in range(cp):
        readers = [partner(rank, step, cp, 1) for step in range(cp)]
        assert [partner(reader, step, cp, -1) for step, reader in enumerate(readers)] == [rank] * cp
        for size in sizes:
            assert sorted(readers[:size]) == [other for other in range(cp) if other // size == rank // size]


@pytest.mark.parametrize(("tokens", "rounds"), [(2044, 1), (2048, 2)])
def test_both_ranks_take_a_small_block_whole(tokens, rounds, monkeypatch):
    monkeypatch.undo()  # the suite's limit is lower
    assert [len(each.rounds) for each in timetables(Layout.zigzag([tokens], 2))] == [rounds, rounds]


def test_short_blocks_come_in_pairs_that_make_one_call_and_leave_room_for_transfers():
    for timetable in timetables(Layout.zigzag([8 * 8192], 8)):
        assert [len(each.fetches) for each in timetable.rounds] == [1, 2, 2, 2]
        assert all(
            len(tiles.table) == 1 and tiles.leaves_room for each in timetable.rounds for (tiles,) in [each.tiles]
        )
    for timetable in timetables(Layout.zigzag([8 * 65536], 8)):
        assert len(timetable.rounds) == 7 and not timetable.local.leaves_room


def test_a_layout_for_the_neighbour_route_has_no_sub_rings():
    docs = [16 * n for n in (16, 8, 8, 2, 2, 2, 2)]
    others = Layout.zigzag(docs, 4, sub_rings=False), Layout.zigzag(docs, 4, split_all=True), Layout.contiguous(docs, 4)
    assert has_sub_rings(Layout.zigzag(docs, 4)) and not any(map(has_sub_rings, others))


def test_a_plan_costs_documents_and_not_tokens():
    docs = [2**30, 2**29, 77]  # one int64 for each token would take 12 GiB
    layout = Layout.zigzag(docs, 8)
    pairs = sum(sum(work(plan)) for plan in plans(layout, window=2**20))
    assert pairs == sum(n * (n + 1) // 2 - max(0, n - 2**20) * (n - 2**20 + 1) // 2 for n in docs)


@pytest.mark.parametrize(("docs", "cp"), [([], 2), ([0], 2), ([4, -1], 2), ([2.5], 2), (8, 2), ([8], 0), ([2**31], 2)])
def test_bad_layouts(docs, cp):
    with pytest.raises(ValueError, match="must"):
        Layout.zigzag(docs, cp)
