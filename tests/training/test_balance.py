"""Dealing a step's rows, so that replicas finish together."""

from itertools import combinations

import pytest
import torch

from ringspan.training.packing import windows
from ringspan.training.packing.balance import deal
from tests.training.streams import corpus, lognormal, read_steps, row_sets


def best_possible(costs, share):
    """The slowest replica's work in the best of all deals."""
    if len(costs) == share:
        return sum(costs)
    return min(
        max(
            costs[0] + sum(costs[row] for row in others),
            best_possible([cost for row, cost in enumerate(costs) if row and row not in others], share),
        )
        for others in combinations(range(1, len(costs)), share - 1)
    )


@pytest.mark.parametrize(("replicas", "share"), [(2, 1), (2, 4), (4, 2), (3, 3), (2, 6)])
def test_the_slowest_has_at_most_a_tenth_more_where_the_rows_allow_it(replicas, share):
    for seed in range(40):
        costs = lognormal(replicas * share, 1000, 0.5 + seed / 40, seed).tolist()
        hands = deal(costs, replicas)
        assert sorted(row for hand in hands for row in hand) == list(range(len(costs)))
        held = [[costs[row] for row in hand] for hand in hands]
        assert all(len(hand) == share and hand == sorted(hand, reverse=True) for hand in held)
        assert max(map(sum, held)) <= max(1.1 * sum(costs) / replicas, best_possible(costs, share))


def test_a_large_step_is_even_and_rows_of_like_cost_run_side_by_side():
    costs = lognormal(512, 10**9, 0.7).clamp(max=4 * 10**9).tolist()
    held = [[costs[row] for row in hand] for hand in deal(costs, 32)]
    mean = sum(costs) / 32
    assert max(map(sum, held)) <= 1.02 * mean
    assert sum(map(max, zip(*held, strict=True))) <= 1.1 * mean  # if all wait for each other after every row


def work_of(steps):
    """[steps, replicas, rows]: the pairs of a query and a key."""

    def pairs(batch):
        return ((batch["position_ids"] + 1) * ~batch.get("is_padding", torch.tensor(False))).sum(1).tolist()

    return torch.tensor([list(map(pairs, step)) for step in steps]).double()


@pytest.mark.parametrize(("packing", "balance"), [("whole", None), ("cut", True)])
def test_a_stream_deals_the_rows_that_it_would_have_anyway(tmp_path, packing, balance):
    documents = corpus(tmp_path / "tokens", lognormal(900, 12, 1.3))
    dealt, in_order = (read_steps(documents, 12, 9, 128, 3, packing=packing, balance=on)[0] for on in (balance, False))
    assert row_sets(dealt) == row_sets(in_order)
    for step in work_of(dealt):
        assert step.sum(1).max() <= max(1.1 * step.sum(1).mean(), best_possible(step.flatten().tolist(), 3))
    assert work_of(dealt).sum(2).amax(1).sum() < 0.95 * work_of(in_order).sum(2).amax(1).sum()


def test_whole_rows_are_alike_in_a_step_and_differ_between_steps(tmp_path, monkeypatch):
    """With one row for each replica, there is nothing to deal. The 60 steps reach into the third window."""
    monkeypatch.setattr(windows, "_MOST_ROWS", 203)
    documents = corpus(tmp_path / "tokens", lognormal(4000, 12, 1.3))
    work = work_of(read_steps(documents, 60, 8, 128, dp=8, packing="whole")[0])[..., 0]
    assert (work.amax(1) / work.mean(1)).mean() <= 1.1
    assert (work.mean(1).view(6, 10).mean(1) / work.mean()).tolist() == pytest.approx([1] * 6, abs=0.2)
