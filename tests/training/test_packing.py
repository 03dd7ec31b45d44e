"""Whole documents in rows, mixes of sources, masks, and resuming any of them."""

import io
import random
import re
from itertools import islice, pairwise

import pytest
import torch

from ringspan.training import PackedStream
from ringspan.training.packing import tiers, windows
from ringspan.training.packing.best_fit import fewest_rows, pack
from ringspan.training.packing.shuffle import shuffled
from ringspan.training.packing.sources import Cursor, make_sources, token_shares
from ringspan.training.packing.whole import WholeDocumentRows
from ringspan.training.tokens.migration import packing_of
from tests.training.streams import (
    SOURCE_STEP,
    Replica,
    corpus,
    lognormal,
    only_lengths,
    pieces_of,
    read_steps,
    row_sets,
    tokens_of,
)

both_packings = pytest.mark.parametrize("packing", ["cut", "whole"])


@pytest.fixture
def small_windows(monkeypatch):
    """An epoch of a small corpus then has several."""
    monkeypatch.setattr(windows, "_FEWEST_ROWS", 4)
    monkeypatch.setattr(windows, "_MOST_ROWS", 12)


@pytest.fixture
def web(tmp_path):
    return corpus(tmp_path / "web", lognormal(150, 8, 1.2))


@pytest.fixture
def books(tmp_path):
    return corpus(tmp_path / "books", lognormal(12, 90, 0.8), source=1)


def all_ids(*sources):
    return torch.cat([each.read([(int(each.edges[0]), each.tokens)]) for each in sources])


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert file.tell() < 4000
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("count", [1, 2, 3, 17, 1000, 1025])
def test_a_shuffle_is_a_permutation(count):
    orders = [shuffled(torch.arange(count), count, torch.full([count], key)) for key in range(3)]
    assert all(order.sort().values.equal(torch.arange(count)) for order in orders)
    if count >= 1000:
        correlations = torch.stack([torch.arange(count), *orders]).double().corrcoef() - torch.eye(4)
        assert correlations.abs().max() < 0.1


@pytest.mark.parametrize("seed", range(8))
def test_whole_packing_uses_each_token_once_an_epoch_and_cuts_only_long_documents(tmp_path, small_windows, seed):
    draw = random.Random(seed)
    lengths, length = lognormal(draw.choice([1, 5, 60]), draw.choice([3, 20, 90]), 1.0, seed), draw.choice([7, 16, 50])
    documents = corpus(tmp_path / "tokens", lengths)
    stream = PackedStream(documents, Replica(), 1, length, seed, "whole")
    edges = documents.edges.tolist()
    short = {(first, end - first) for first, end in pairwise(edges) if end - first <= length}
    full = {(start, length) for first, end in pairwise(edges) for start in range(first, end - length + 1, length)}
    for _ in range(2):
        pieces = []
        while sum(map(len, pieces)) < documents.tokens:
            pieces += pieces_of(next(stream))
        assert torch.cat(sorted(pieces, key=min)).equal(all_ids(documents))
        assert {(int(piece[0]), len(piece)) for piece in pieces} >= short | full


def test_a_whole_batch_marks_its_documents_and_its_padding(tmp_path):
    batch = next(PackedStream(corpus(tmp_path / "tokens", [3, 2]), Replica(), 1, 7, packing="whole"))
    assert {name: torch.as_tensor(value).tolist() for name, value in batch.items()} == {
        "input_ids": [[0, 1, 2, 3, 4, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1]],
        "labels": [[-100, 1, 2, -100, 4, -100, -100]],
        "seq_idx": [[0, 0, 0, 1, 1, 2, 2]],
        "is_padding": [[False] * 5 + [True] * 2],
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), [0, 3, 5, 7]),  # noqa: RUF024
        **dict.fromkeys(("max_length_q", "max_length_k"), 3),
        "num_items_in_batch": 3,
    }


@pytest.mark.parametrize(
    ("count", "median", "sigma", "length"),
    [
        (30_000, 600, 1.1, 8192),  # web pages
        (3000, 90_000, 0.8, 32768),  # books
        (20_000, 900, 1.7, 131072),  # code
        (3000, 11_000, 0.6, 32768),  # papers
        (3000, 1500, 0.2, 8192),  # none is short, so best fit alone leaves gaps
        (300, 13_500, 0.03, 8192),  # every remainder is above half a row
    ],
)
def test_waste_is_under_two_percent(count, median, sigma, length):
    rows = WholeDocumentRows(
        make_sources(only_lengths(lognormal(count, median, sigma)), None), [1.0], length, 0
    ).preview()
    fills = [sum(piece.size for piece in row) for row in rows]
    assert max(fills) <= length and sum(fills) > 0.98 * length * len(rows)


def test_remainders_are_cut_again_only_where_that_saves_rows(tmp_path):
    for name, lengths, expected in ("a", [8, 8, 4], [1, 2, 3, 4, 5, 5]), ("b", [8, 7, 5], [2, 3, 5, 5, 5]):
        (batch,) = PackedStream(corpus(tmp_path / name, lengths), Replica(), 4, 5, packing="whole").once()
        assert sorted(map(len, pieces_of(batch))) == expected


def test_no_packing_beats_the_bound():
    def fewest(sizes, fills):
        if not sizes:
            return len(fills)
        choices = [[*fills[:row], fill + sizes[0], *fills[row + 1 :]] for row, fill in enumerate([*fills, 0])]
        return min(fewest(sizes[1:], choice) for choice in choices if max(choice) <= 60)

    draw = random.Random(0)
    for _ in range(40):
        least = draw.randint(1, 31)
        sizes = torch.tensor([draw.randint(least, least + 29) for _ in range(7)])
        rows = pack(sizes, 60, WholeDocumentRows.methods)
        assert sorted(piece for row in rows for piece in row) == list(range(7))
        assert all(sizes[row].sum() <= 60 for row in rows)
        assert fewest_rows(sizes, 60) <= fewest(sizes.tolist(), []) <= len(rows)


def test_short_documents_of_one_source_fill_the_gaps_of_another():
    sources = make_sources([only_lengths(lognormal(500, 5500, 0.1)), only_lengths(lognormal(9000, 400, 1.0))], None)
    rows = WholeDocumentRows(sources, token_shares(sources, [1, 1]), 8192, 0).preview()
    assert sum(piece.size for row in rows for piece in row) > 0.98 * 8192 * len(rows)


def test_a_window_does_not_grow_with_the_corpus_or_a_document():
    for lengths in torch.full([5_000_000], 700), torch.tensor([10**12]):
        pieces, _ = windows.next_window(make_sources(only_lengths(lengths), None), [1.0], [Cursor()], 2048, 0)
        assert len(pieces.size) < 20_000


def test_a_window_of_very_short_documents_has_fewer_rows_unless_its_run_began_with_more(monkeypatch):
    monkeypatch.setattr(windows, "_MOST_DOCUMENTS", 4000)
    sources = make_sources(only_lengths(lognormal(200_000, 6, 0.5)), None)
    rows, released = (packing_of(began_in, "whole")[1](sources, [1.0], 1024, 0).preview() for began_in in (3, 2))
    assert sum(map(len, rows)) <= 4000 and sum(piece.size for row in rows for piece in row) > 0.99 * 1024 * len(rows)
    assert len(released) == 257


@both_packings
def test_weights_are_shares_of_the_tokens_from_the_first_steps_on(tmp_path, packing):
    lengths = lognormal(4000, 10, 1.0), lognormal(20, 300, 0.5), [40], [9, 9]
    sources = [corpus(tmp_path / str(number), each, number) for number, each in enumerate(lengths)]
    steps, _ = read_steps(sources, 100, 4, 64, packing=packing, weights=[3, 6, 1, 0])
    for count, tolerance in (20, 0.04), (100, 0.015):
        drawn = (tokens_of(steps[:count]) // SOURCE_STEP).bincount(minlength=4)
        assert (drawn / drawn.sum()).tolist() == pytest.approx([0.3, 0.6, 0.1, 0], abs=tolerance) and not drawn[3]


def test_without_weights_the_sources_are_one_corpus(web, books, small_windows):
    tokens = tokens_of(read_steps([web, books], 300, 1, 32, packing="whole")[0])
    for epoch in tokens.split(web.tokens + books.tokens)[:2]:
        assert epoch.sort().values.equal(all_ids(web, books))


@both_packings
def test_upsampling_repeats_documents_by_their_length(tmp_path, packing):
    documents = corpus(tmp_path / "tokens", [2, 4, 9, 10, 30, 20, 20, 20, 3])
    upsample = {20: 1.5, 0: 0, 3: 1, 10: 3}
    tokens = tokens_of(read_steps(documents, 100, 4, 16, packing=packing, upsample=upsample)[0])
    seen = tokens.bincount(minlength=documents.tokens)[documents.edges[:-1]]
    assert (seen / seen[1]).tolist() == pytest.approx([0, 1, 1, 3, 1.5, 1.5, 1.5, 1.5, 1], rel=0.08)


@pytest.mark.parametrize("most_counts", [1 << 21, 20, 1])
def test_a_tier_finds_its_members_whatever_the_size_of_its_groups(monkeypatch, most_counts):
    monkeypatch.setattr(tiers, "_MOST_COUNTS", most_counts)
    monkeypatch.setattr(tiers, "CHUNK", 2048)
    documents = only_lengths(lognormal(20_001, 10, 1.0)).hold_out(150_000)[1].hold_out(999)[0]
    starts, sizes = documents.edges[:-1], documents.edges.diff()
    found = tiers.make_tiers(documents.index, {3: 0, 5: 2, 200: 3, 10**30: 2})
    for tier, (least, end) in zip(found, [(0, 3), (5, 200), (200, 10**9)], strict=True):
        members = ((sizes >= least) & (sizes < end)).nonzero()[:, 0]
        assert (tier.members, tier.tokens) == (len(members), sizes[members].sum())
        assert len(tier.members_before) <= most_counts + 1
        for some in torch.randperm(len(members)), torch.tensor([len(members) - 1, 0, 0]), members[:0]:
            assert tier.locate(some.numpy()).tolist() == [starts[members[some]].tolist(), sizes[members[some]].tolist()]


@both_packings
def test_each_source_has_its_own_upsampling(web, books, packing):
    steps, _ = read_steps([web, books], 90, 4, 32, packing=packing, upsample=[{30: 0}, None])
    tokens = tokens_of(steps).unique()
    is_short = (web.edges.diff() < 30).repeat_interleave(web.edges.diff())
    assert tokens.equal(torch.cat([all_ids(web)[is_short], all_ids(books)]))


@both_packings
def test_a_mix_resumes_with_the_same_rows_on_any_mesh(web, books, small_windows, packing):
    options = {"packing": packing, "weights": [0.3, 0.7], "upsample": {20: 1.5}, "seed": 5}
    unbroken, last_state = read_steps([web, books], 24, 6, 32, **options)
    resumed, state = [], None
    for count, dp in (0, 1), (1, 2), (2, 3), (7, 6), (1, 1), (13, 2):
        steps, state = read_steps([web, books], count, 6, 32, dp, state and stored(state), **options)
        resumed += steps
    assert row_sets(resumed) == row_sets(unbroken) and state == last_state


@both_packings
@pytest.mark.parametrize("has_small_windows", [False, True])
def test_a_resume_with_other_rows_and_lengths_repeats_and_skips_nothing(request, web, packing, has_small_windows):
    if has_small_windows:
        request.getfixturevalue("small_windows")
    steps, state = [], None
    for count, rows, length in (3, 2, 16), (0, 1, 99), (1, 3, 50), (2, 1, 9), (2, 1, 9), (1, 1, 16), (70, 1, 40):
        more, state = read_steps(web, count, rows, length, 1, state and stored(state), packing=packing)
        steps += more
    assert tokens_of(steps)[: web.tokens].sort().values.equal(all_ids(web))


def test_longer_rows_mend_the_documents_that_are_still_unused(tmp_path):
    documents = corpus(tmp_path / "tokens", [30] * 8)
    _, state = read_steps(documents, 1, 1, 10, packing="whole")
    steps, _ = read_steps(documents, 8, 1, 30, 1, state, packing="whole")
    assert [len(piece) for (batch,) in steps for piece in pieces_of(batch)].count(30) == 7


@pytest.mark.parametrize("short", [0, 3000], ids=["alone", "in a mix"])
def test_longer_rows_find_most_of_the_long_documents_unbroken(short):
    lengths = [torch.full((400,), 8 * 64), *[lognormal(short, 20, 0.5)] * bool(short)]
    sources = make_sources(list(map(only_lengths, lengths)), None)
    before, after = (WholeDocumentRows(sources, token_shares(sources, None), length, 0) for length in (64, 8 * 64))
    used = [next(before) for _ in range(len(before.preview()) // 2)]
    assert len({row[0].start // (8 * 64) for row in used[800:864] if row[0].source == 0}) >= 20  # steps stay varied
    after.seek(before.place())
    sizes = torch.tensor([piece.size for row in after.preview() for piece in row if piece.source == 0])
    assert sizes[sizes == 8 * 64].sum() > 0.8 * sizes.sum()


def test_a_resume_with_other_data_or_settings_names_the_cause(web, books, tmp_path):
    saved = {"documents": [web, books], "packing": "whole", "weights": [7, 3], "upsample": {20: 2}, "seed": 1}
    _, state = read_steps(count=1, rows=2, length=16, **saved)
    read_steps(count=1, rows=2, length=16, state=state, **saved | {"weights": (0.7, 0.3)})
    lengths = books.edges.diff()
    for change, cause in [
        ({"seed": 2}, "seed was 1 and is 2"),
        ({"packing": "cut"}, "packing was 'whole' and is 'cut'"),
        ({"weights": [1, 1]}, r"weights was \[0.7, 0.3\] and is \[0.5, 0.5\]"),
        ({"upsample": [{20: 2}, None]}, "upsample of source 1 was {20: 2.0} and is {}"),
        ({"documents": web, "weights": None}, "the number of sources was 2 and is 1"),
        ({"documents": [books, web]}, "tokens of source 0"),
        ({"documents": [web, corpus(tmp_path / "a", lengths.flip(0), 1)]}, "checksum of source 1"),
        ({"documents": [web, corpus(tmp_path / "b", lengths, 2)]}, "sample of source 1"),
        ({"documents": [web, corpus(tmp_path / "c", lengths, 1, lambda ids: ids % 2 == 0)]}, "sample of source 1"),
    ]:
        with pytest.raises(ValueError, match=f"The data has changed: .*{cause}"):
            read_steps(count=1, rows=2, length=16, state=state, **saved | change)
    with pytest.raises(ValueError, match="format 4, which needs a newer ringspan"):
        read_steps(count=1, rows=2, length=16, state=state | {"format": 4}, **saved)


# What version 0.1.0 gave two replicas, with seed 4, and its state after the first step.
RELEASED_STEPS = [
    [[[3, 4, 5], [6, 7, 8]], [[9, 0, 1], [2, 12, 13]]],
    [[[14, 15, 16], [10, 11, 3]], [[4, 5, 6], [7, 8, 9]]],
    [[[10, 11, 0], [1, 2, 12]], [[13, 14, 15], [16, 10, 11]]],
]
RELEASED_STATE = {"seed": 4, "tokens": 17, "checksum": 1022764994, "position": 12}


def test_a_run_of_the_first_release_keeps_its_rows(tmp_path):
    documents = corpus(tmp_path / "tokens", [3, 7, 2, 5])

    def read(count, **options):
        steps, state = read_steps(documents, count, 4, 3, dp=2, seed=4, **options)
        assert "is_padding" not in steps[0][0]
        return [[batch["input_ids"].tolist() for batch in step] for step in steps], state

    assert read(3, state=RELEASED_STATE | {"position": 0})[0] == RELEASED_STEPS
    state = RELEASED_STATE
    for expected in RELEASED_STEPS[1:]:  # the second resume is from a state that today's code saved
        with pytest.warns(UserWarning, match='goes on with packing="cut"'):
            steps, state = read(1, packing="whole", state=state)
        assert steps == [expected]
    with pytest.raises(ValueError, match="packing was 'cut' and is 'whole'"):
        read(1, packing="whole", state=read(1)[1])
    with pytest.raises(ValueError, match=r"upsample was {} and is {5: 2\.0}"):
        read(1, upsample={5: 2}, state=RELEASED_STATE)


@both_packings
def test_only_masked_tokens_are_targets_and_all_replicas_count_them(web, tmp_path, packing):
    chat = corpus(tmp_path / "chat", lognormal(40, 12, 0.8), 1, lambda ids: ids % 7 > 3)
    for step in read_steps([web, chat], 6, 4, 24, dp=2, packing=packing, weights=[1, 2])[0]:
        targets = sum(int((batch["labels"] != -100).sum()) for batch in step)
        for batch in step:
            ids, is_real = batch["input_ids"], ~batch.get("is_padding", torch.tensor(False))
            is_target = ((ids < SOURCE_STEP) | (ids % 7 > 3)) & (batch["position_ids"] > 0) & is_real
            assert batch["labels"].equal(ids.masked_fill(~is_target, -100))
            assert batch["num_items_in_batch"] == targets / 2


@both_packings
@pytest.mark.parametrize("dp", [1, 3])
def test_once_holds_every_token_once_and_leaves_the_place(web, books, small_windows, packing, dp):
    sources, options = [web.hold_out(900)[1], books], {"weights": [9, 1], "upsample": {10: 3}}
    streams = [PackedStream(sources, Replica(rank, dp), 6, 32, 0, packing, **options) for rank in range(dp)]
    next(streams[0])
    before = streams[0].state_dict()
    steps = list(zip(*(stream.once() for stream in streams), strict=True))
    assert tokens_of(steps).sort().values.equal(all_ids(*sources)) and streams[0].state_dict() == before
    assert all(batch["input_ids"].shape == (6 // dp, 32) for step in steps for batch in step)


@both_packings
def test_describe_draws_the_positions_and_leaves_the_place(tmp_path, packing):
    documents = corpus(tmp_path / "tokens", [16] * 20 + [8] * 40)
    stream = PackedStream(documents, Replica(), 2, 16, packing=packing)
    text = stream.describe()
    assert row_sets([islice(stream, 3)]) == row_sets([islice(PackedStream(documents, Replica(), 2, 16, 0, packing), 3)])
    shares = [float(share) for share in re.findall(r"\d+ to +\d+ +([\d.]+)% #", text)]
    assert len(shares) == 8 and "padding: 0.00%" in text and "60 documents with 640 tokens" in text
    assert shares == [18.8] * 4 + [6.2] * 4 if packing == "whole" else shares[-1] < 5


@pytest.mark.parametrize(("lengths", "least"), [([60] * 50, "40.00%"), ([40] * 50, "20.00%"), ([5, 5], "90.00%")])
def test_describe_says_when_the_rows_cannot_be_filled(tmp_path, lengths, least):
    text = PackedStream(corpus(tmp_path / "tokens", lengths), Replica(), 1, 100, packing="whole").describe()
    assert f"padding: {least}" in text and f"no packing wastes less than {least}" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"packing": "best"}, 'packing must be "cut" or "whole"'),
        ({"length": 1}, "at least 2 tokens"),
        *(({"rows": bad}, "rows must be a whole number of at most 1,048,576") for bad in (10**12, 1e12, 2.5, "8")),
        *(({"length": bad}, "length must be a whole number of at most 67,108,864") for bad in (10**12, 1e12, None)),
        ({"rows": 2**11, "length": 2**20}, "at most 2,147,483,647 tokens"),
        *(({"documents": bad}, "documents must be a `Documents`") for bad in ([], "tokens", None)),
        *(({"weights": bad}, "one number for each of the 1 sources") for bad in ([1, 2], 1.0, {"web": 1})),
        *(({"weights": [bad]}, "finite numbers of at least 0") for bad in (0, -1, float("nan"), "1", True)),
        *(({"upsample": bad}, "upsample must map") for bad in (4, {"8k": 2}, {8: -1}, {8: 1e9}, {-1: 2}, {1.5: 2})),
        ({"upsample": [{}, {}]}, "2 mappings for 1 sources"),
        ({"upsample": {0: 0}}, "leaves no document"),
    ],
)
def test_bad_arguments(options, message):
    valid = {"documents": only_lengths(torch.tensor([5, 9])), "rows": 1, "length": 8, "packing": "whole"}
    with pytest.raises(ValueError, match=message):
        PackedStream(mesh=Replica(), **valid | options)
