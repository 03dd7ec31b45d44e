"""Classifying masks, and planning for them: every shown pair is computed once, and no hidden one as regular."""

import random

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, or_masks

from ringspan import Layout, UnsupportedError
from ringspan.schedule import classify
from ringspan.schedule.any_mask import AnyMask, all_pairs
from ringspan.schedule.blocks import Sizes
from ringspan.schedule.layout import from_owners, runs_of
from ringspan.schedule.pacing import make_timetable
from ringspan.schedule.plan import make_plan
from ringspan.schedule.traced import TracedMod
from tests.support.breadth import slow
from tests.support.masks import MASKS, as_tensor, use_blocks_of

CPU = torch.device("cpu")


def build(mask, sizes, causal=False):
    return AnyMask.read(mask, sizes, all_pairs(sizes, causal), CPU).build()


def computed(mask, queries, keys, route="direct"):
    """[2, queries, keys]: how often all ranks' regular, and irregular, tiles have each pair."""
    counts = torch.zeros(2, sum(queries.doc_lengths), sum(keys.doc_lengths), dtype=torch.int64)
    for rank in range(queries.cp):
        plan = make_plan(queries, mask, rank, route, keys)
        timetable, own, arriving = make_timetable(plan, keys, mask), runs_of(queries, rank), plan.keys().expanded()
        for tiles in timetable.local, *timetable.irregular, *(x for each in timetable.rounds for x in each.tiles):
            for tile in tiles:
                rows = own.expanded()[tile.q_start : tile.q_stop, None]
                columns = arriving[timetable.keys_before(tiles) :][tile.k_start : tile.k_stop]
                inside = ~tile.hidden(CPU)
                assert inside.any(0).all() and inside.any(1).all()
                counts[int(tiles.is_irregular), rows, columns] += inside
    return counts


def assert_covers(mask, shown, rng, causal=False):
    """`shown` is [batch, heads, queries, keys]."""
    built, cp = build(mask, Sizes(*shown.shape), causal), rng.randint(1, 4)
    layouts = [
        from_owners(torch.tensor([rng.randrange(cp) for _ in range(tokens)])[torch.arange(tokens) // run], cp)
        for tokens in (len(shown) * shown.shape[2], len(shown) * shown.shape[3])
        for run in [rng.choice([1, 5, 17])]
    ]
    regular, irregular = computed(built, *layouts, rng.choice(["direct", "neighbour"]))
    shown = shown.tril() if causal else shown
    by_any, by_all = torch.block_diag(*shown.any(1)), torch.block_diag(*shown.all(1))
    assert (regular + irregular).max() <= 1 and (regular <= by_all).all() and (regular + irregular >= by_any).all()


def random_number(rng, depth):
    if not depth:
        return rng.choice(["q", "kv", "q", "kv", "(q - kv)", "(q + h)", "(kv * b)", "ids[q]", "ids[kv]", "small[kv]"])
    a, b, n = random_number(rng, depth - 1), random_number(rng, rng.randrange(depth)), rng.randint(1, 30)
    return rng.choice(
        [
            *(f"({a} {operator} {b})" for operator in "+--*"),
            *(f"({a} {operator} {n})" for operator in ("+", "-", "//", "%", "// -", "% -", "^", "* 2**56 *")),
            f"({n} - {a})",
            f"(-{a}).abs()",
            f"torch.{rng.choice(['minimum', 'maximum'])}({a}, {b})",
            f"torch.where({random_truth(rng, depth - 1)}, {a}, {b})",
            f"ids[{a}.long() % 64]",
            "(small[q] - small[kv])",  # it wraps round
        ]
    )


def random_truth(rng, depth):
    if depth and rng.random() < 0.5:
        a, b = random_truth(rng, depth - 1), random_truth(rng, depth - 1)
        return f"({rng.choice(['', '~'])}{a} {rng.choice('&|&|^')} {b})"
    other = rng.choice([random_number(rng, rng.randint(0, depth)), str(rng.randint(0, 30))])
    return f"({random_number(rng, depth)} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {other})"


@pytest.mark.parametrize("seeds", [range(60), slow(range(60, 1500))])
def test_random_masks_in_every_form(seeds, monkeypatch):
    for seed in seeds:
        rng = random.Random(seed)
        use_blocks_of(rng.choice([1, 4, 8]), monkeypatch)
        ids = torch.tensor([rng.random() < 0.1 for _ in range(64)]).cumsum(0)
        source = f"lambda b, h, q, kv: {random_truth(rng, rng.randint(0, 2))}"
        mask = mask_mod = eval(source, {"torch": torch, "ids": ids, "small": (ids * 9).to(torch.uint8)})
        sizes = rng.randint(1, 2), rng.randint(1, 2), rng.randint(1, 64), rng.randint(1, 64)
        shown = as_tensor(mask_mod, *sizes)
        if seed % 4 == 2:
            mask = shown
        if seed % 4 == 3:
            mask = create_block_mask(mask_mod, *sizes, "cpu", BLOCK_SIZE=(rng.choice([4, 16]), 8))
        try:
            assert_covers(mask, shown, rng, causal=seed % 5 == 0)
        except Exception as error:
            error.add_note(f"seed {seed}: {source}")
            raise


def test_a_block_masks_lists_overrule_its_mask_mod():
    counts, indices = torch.tensor([[[2, 0, 1]]]), torch.tensor([[[[2, 0, 1], [0, 1, 2], [1, 2, 0]]]])
    full = torch.tensor([[[0, 1, 0]]]), torch.tensor([[[[0, 1, 2]] * 3]])
    mask = BlockMask.from_kv_blocks(counts, indices, *full, 4, lambda b, h, q, kv: kv % 4 < 2)
    kinds = torch.tensor([[1, 0, 1], [2, 0, 0], [0, 1, 0]]).repeat_interleave(4, 0).repeat_interleave(4, 1)
    assert_covers(mask, ((kinds == 2) | (kinds == 1) & (torch.arange(12) % 4 < 2))[None, None], random.Random(0))


@pytest.mark.parametrize("name", ["prefix_lm", "window_with_sinks", "block_causal_video", "packed_documents"])
def test_intervals_decide_the_usual_masks_without_reading_a_pair(name, monkeypatch):
    monkeypatch.delattr(classify, "_shown")
    assert not build(MASKS[name](5000), Sizes(2, 4, 5000, 5000)).irregular


def test_one_shown_pair_in_a_mask_without_bounds_is_found():
    def mask_mod(b, h, q, kv):
        return (q * 1000 + kv).float().sqrt() == 700.0

    built, layout = build(mask_mod, Sizes(1, 1, 600, 600)), Layout.zigzag([600], 2)
    assert computed(built, layout, layout).nonzero().tolist() == [[0, 490, 0]]


@pytest.mark.parametrize("name", [name for name in MASKS if name != "scattered"])
def test_a_balanced_layout_evens_out_tokens_and_work(name):
    mask_mod, tokens = MASKS[name](8192), 8192
    layout, built = Layout.balanced([tokens], 8, mask_mod), build(mask_mod, Sizes(1, 1, tokens, tokens))
    plans = [make_plan(layout, built, rank) for rank in range(8)]
    work = [sum(tiles.work for tiles in (*plan.all_tiles, *plan.irregular_tiles)) for plan in plans]
    assert set(layout.counts) == {tokens // 8} and max(work) * 8 <= 1.05 * sum(work)


def test_a_block_causal_mask_reads_each_key_a_few_times():
    mask, layout = build(lambda b, h, q, kv: q // 8 >= kv // 8, Sizes(1, 1, 500, 500)), Layout.zigzag([500], 1)
    assert computed(mask, layout, layout)[0].equal((torch.arange(500)[:, None] // 8 >= torch.arange(500) // 8).long())
    assert sum(tile.key_count for tile in make_plan(layout, mask, 0).local) < 4 * 500  # steps would read 32 x 500


def test_keys_that_no_query_sees_are_not_sent():
    mask = build(lambda b, h, q, kv: (q >= kv) & ((q - kv < 100) | (kv < 4)), Sizes(1, 1, 4000, 4000))
    steps = make_plan(Layout.contiguous([4000], 4), mask, 3).steps
    assert {step.fetch.source: step.fetch.incoming for step in steps} == {0: 4, 1: 0, 2: 99}


def test_a_record_does_what_its_mod_does():
    places, limit = torch.randint(9, (20, 3), generator=torch.Generator().manual_seed(0)), torch.tensor(7)

    def near(b, h, q, kv):
        (_, y, x), distance = places[q], (places[q, :2] - places[kv][:2]).abs().sum()
        distance += y * x.to(q.device)
        return distance < limit

    mod = or_masks(and_masks(near, lambda b, h, q, kv: q >= kv), lambda b, h, q, kv: kv == h)
    indices = torch.arange(20)
    traced, zero = TracedMod.of(mod, CPU), torch.zeros(1, 1, dtype=torch.int64)
    expected = torch.tensor([[mod(zero[0, 0], zero[0, 0], q, kv) for kv in indices] for q in indices])
    assert traced.on_grid(zero, zero, indices[:, None], indices[None]).equal(expected)
    assert traced.reads(1) and not traced.reads(0)


def test_a_mod_that_branches_on_its_arguments_is_refused():
    with pytest.raises(UnsupportedError, match="__bool__"):
        TracedMod.of(lambda b, h, q, kv: q >= kv and q < 5, CPU)
