"""Layouts, and the work and traffic of the plans made from them."""

import random

import pytest

from ringspan import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan
from tests.support.dense import visible


def plans(layout, route="direct", **mask):
    return [make_plan(layout, Mask.documents(layout.doc_lengths, **mask), rank, route) for rank in range(layout.cp)]


def work(plan):
    return [tiles.work for tiles in plan.all_tiles]


def imbalance(layout):
    """A ring step lasts as long as its busiest rank."""
    table = [work(plan) for plan in plans(layout)]
    return sum(map(max, zip(*table, strict=True))) * layout.cp / sum(map(sum, table))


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
    rng, docs, left = random.Random(seed), [], 131072
    while left:
        docs.append(min(left, 1 + int(600 * rng.lognormvariate(0, 1))))
        left -= docs[-1]
    layout = Layout.zigzag(docs, 8)
    assert imbalance(layout) <= 1.05
    assert max(layout.counts) <= 1.02 * 131072 / 8
    assert keys_sent(layout) <= 0.35 * 7 * 131072


@pytest.mark.parametrize(("docs", "cp"), [([], 2), ([0], 2), ([4, -1], 2), ([2.5], 2), (8, 2), ([8], 0), ([2**31], 2)])
def test_bad_layouts(docs, cp):
    with pytest.raises(ValueError, match="must"):
        Layout.zigzag(docs, cp)
