"""Tokenized documents, and the stream of packed rows."""

from itertools import islice

import pytest
import torch

import ringspan
from ringspan.training import Documents, PackedStream

LENGTHS = [1, 37, 2, 9, 0, 70, 5, 1, 19]  # 144 tokens, each with its own ID


@pytest.fixture
def documents(tmp_path):
    return Documents.write(tmp_path / "my tokens", (ids.tolist() for ids in torch.arange(144).split(LENGTHS)))


def read(documents, steps, rows, length, state=None):
    stream = PackedStream(documents, ringspan.init_mesh(), rows, length)
    if state:
        stream.load_state_dict(state)
    return list(islice(stream, steps)), stream.state_dict()


def joined(results, name="input_ids"):
    steps = zip(*(batches for batches, _ in results), strict=True)
    return torch.cat([batch[name].flatten() for replicas in steps for batch in replicas])


def test_every_token_comes_once_an_epoch_on_any_mesh(ranks, documents):
    whole = ranks(1, read, documents, 9, 4, 10)
    first, second = joined(whole)[:288].view(2, 144)
    assert first.sort().values.equal(torch.arange(144)) and second.sort().values.equal(torch.arange(144))
    assert not first.equal(second)

    before = ranks(2, read, documents, 3, 4, 10)
    after = ranks(3, read, documents, 5, 3, 16, before[0][1])  # even with other rows
    assert torch.cat([joined(before), joined(after)]).equal(joined(whole))
    for one, other in zip(before[0][0], before[1][0], strict=True):
        targets = sum((batch["labels"] != -100).sum() for batch in (one, other))
        assert one["num_items_in_batch"] == other["num_items_in_batch"] == targets / 2

    ids, positions, labels = (joined(whole, name) for name in ("input_ids", "position_ids", "labels"))
    starts = torch.isin(ids, documents.edges) | (torch.arange(360) % 10 == 0)
    assert (positions == 0).equal(starts) and labels.equal(ids.masked_fill(starts, -100))
    assert (positions.diff()[~starts[1:]] == 1).all() and (ids.diff()[~starts[1:]] == 1).all()


@pytest.mark.parametrize("tokens", [19, 30])  # at a document's edge, and inside one
def test_held_out_tokens_are_not_trained_on(ranks, documents, tokens):
    for part, ids in zip(documents.hold_out(tokens), torch.arange(144).split([144 - tokens, tokens]), strict=True):
        assert joined(ranks(1, read, part, 7, 2, 19)).unique().equal(ids)


def check_bad_streams(documents):
    with pytest.raises(ValueError, match="3 sequences of a step must be a positive multiple of dp=2"):
        read(documents, 1, 3, 10)
    with pytest.raises(ValueError, match=r"sequence of 145 tokens.*144"):
        read(documents, 1, 2, 145)
    with pytest.raises(ValueError, match="data has changed: tokens was 144 and is 140"):
        read(documents.hold_out(4)[0], 1, 2, 10, read(documents, 1, 2, 10)[1])


def test_bad_data(ranks, documents, tmp_path):
    ranks(2, check_bad_streams, documents)
    with pytest.raises(ValueError, match="0 documents and 0 tokens"):
        Documents.write(tmp_path / "empty", [[], []])
    with pytest.raises(ValueError, match="hold out 144 tokens of a data set that has 144"):
        documents.hold_out(144)
    (documents.folder / "tokens.int32").write_bytes(b"1234")
    with pytest.raises(ValueError, match="is damaged"):
        Documents.open(documents.folder)
