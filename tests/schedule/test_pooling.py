"""The placement of pooled sequences, on seeded random batches."""

from itertools import chain
from random import Random

import pytest
import torch

from ringspan.schedule.layout import zigzag_over
from ringspan.schedule.placement import SubRing
from ringspan.schedule.pooling import MOST_RANKS, imbalance, is_balanced, place_pooled, pools_of
from ringspan.schedule.sub_rings import partner

LENGTHS = {
    "log-normal": lambda rng: 2000 * rng.lognormvariate(0, 1.3),
    "Pareto": lambda rng: 500 * rng.paretovariate(1.1),
    "two kinds": lambda rng: 60000 if rng.random() < 0.1 else 300,
    "equal": lambda rng: 4096,
}


def work_of(length):
    """In an 8B model, attention is as much work as the weights at about 57,000 tokens."""
    return length * (1 + length / 57000)


def random_step(name, ranks, rng):
    """The first rank has a sequence, and others may have none."""
    sizes = [rng.randint(rank == 0, 4) for rank in range(ranks)]
    return [[min(2**17, 1 + int(LENGTHS[name](rng))) for _ in range(size)] for size in sizes]


def place(step, machine=8):
    lengths, homes = [*chain(*step)], [rank for rank, batch in enumerate(step) for _ in batch]
    return place_pooled(lengths, [*map(work_of, lengths)], homes, len(step), machine)


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize(("ranks", "machine"), [(1, 1), (2, 8), (3, 8), (7, 4), (8, 8), (12, 6), (24, 8), (64, 8)])
def test_the_layout_is_even_in_work_and_nearly_so_in_tokens(name, ranks, machine):
    rng = Random(0)
    for _ in range(10):
        step = random_step(name, ranks, rng)
        lengths = [*chain(*step)]
        layout = zigzag_over(lengths, place(step, machine), ranks)
        positions = torch.cat([torch.arange(length, dtype=torch.float64) for length in lengths])
        by_token = work_of(positions + 1) - work_of(positions)
        work = layout.owners.repeat_interleave(layout.sizes).bincount(by_token, minlength=ranks).tolist()
        assert sum(layout.counts) == sum(lengths)
        assert imbalance(work) <= 1.03 and imbalance(layout.counts) <= 1.26


@pytest.mark.parametrize("ranks", [6, 8, 24, 64])
def test_a_sub_ring_meets_all_its_ranks_in_its_first_ring_steps(ranks):
    rng = Random(1)
    for first, size in {ring for _ in range(20) for ring in place(random_step("log-normal", ranks, rng))}:
        assert {partner(first, step, ranks, 1) for step in range(size)} == set(range(first, first + size))


def test_far_less_is_cut_than_in_a_fixed_ring():
    rng, sent, tokens = Random(2), 0, 0
    for number in range(300):
        step = [[1 + int(min(2**17, LENGTHS["log-normal"](rng))) for _ in range(2 + number % 3)] for _ in range(8)]
        sent += sum(length * (ring.ranks - 1) for length, ring in zip(chain(*step), place(step), strict=True))
        tokens += sum(chain(*step))
    assert sent <= 0.25 * 7 * tokens


def test_sequences_stay_on_their_ranks_if_they_fit_there():
    assert place([[300, 100], [200, 200], [400]]) == [SubRing(rank, 1) for rank in (0, 0, 1, 1, 2)]


def test_a_sequence_moves_whole_if_that_is_enough():
    assert place([[100, 100, 100], [100]]) == [SubRing(rank, 1) for rank in (0, 0, 1, 1)]


def test_a_long_sequence_is_cut_inside_its_machine():
    assert place([[], [], [4000], [], [], [], [], [4000]], machine=4) == [SubRing(0, 4), SubRing(4, 4)]


def test_a_sequence_that_has_all_the_work_gets_all_ranks():
    assert place([[2**17], *[[1]] * 15])[0] == SubRing(0, 16)


def test_a_batch_is_balanced_only_if_work_and_tokens_both_are():
    assert is_balanced([100, 110], [100, 102]) and is_balanced([0, 0], [0, 0])
    assert not is_balanced([100, 100], [100, 120])
    assert not is_balanced([100, 200], [100, 100])


@pytest.mark.parametrize(("world", "machine"), [(2, 8), (64, 8), (72, 8), (512, 8), (1000, 8), (132, 6), (144, 72)])
def test_pools_cover_the_job_and_have_a_bounded_size(world, machine):
    pools = pools_of(range(world), machine)
    assert [*chain(*pools)] == [*range(world)]
    assert all(0 < len(pool) <= MOST_RANKS for pool in pools)
    assert machine > MOST_RANKS or all(pool[0] % machine == 0 for pool in pools)
