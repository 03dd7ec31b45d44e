"""Tokenized documents, the stream of packed rows, and settings files."""

import json
from dataclasses import dataclass, field
from itertools import islice

import pytest
import torch
from transformers import AutoTokenizer

import ringspan
from ringspan.training import Documents, PackedStream, read_settings, tokenize
from tests.support.files import save_tiny_model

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
    with pytest.raises(ValueError, match="3 rows of a step must be a positive multiple of dp=2"):
        read(documents, 1, 3, 10)
    with pytest.raises(ValueError, match=r"row of 145 tokens.*144"):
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


def test_text_is_tokenized_once(tmp_path):
    tokenizer, path = AutoTokenizer.from_pretrained(save_tiny_model(tmp_path)), tmp_path / "my text.jsonl"
    path.write_bytes("".join(json.dumps({"text": text}) + "\r\n\r\n" for text in ("007", "день")).encode("utf-8-sig"))
    documents = tokenize(path, tokenizer, tmp_path / "cache")
    assert tokenizer.decode(documents.read([(0, documents.tokens)])) == "007</s>день</s>"
    assert documents.edges.tolist() == [0, 4, 13]
    assert tokenize(path, tokenizer, tmp_path / "cache").folder == documents.folder
    path.write_text("\n")
    with pytest.raises(ValueError, match=r"my text\.jsonl is empty: it has 0 documents"):
        tokenize(path, tokenizer, tmp_path / "cache")


@dataclass
class Settings:
    name: str
    steps: int = field(default=1, metadata={"least": 1})
    lr: float = 0.0
    fast: bool = False
    extra: dict = field(default_factory=dict)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_people_save_them(tmp_path, encoding):
    text = 'name: 007\r\n\r\nsteps: "12"  # é\r\nlr: 6e-4\r\nextra:\r\n  factor: "4.0"\r\n  kind: yarn\r\n'
    (path := tmp_path / "my run.yaml").write_bytes(text.encode(encoding))
    assert read_settings(Settings, path) == Settings("007", 12, 6e-4, False, {"factor": 4.0, "kind": "yarn"})
    changes = ["name=a: b #1", "steps=1e3", "fast=True", "extra={n: 2}"]
    assert read_settings(Settings, path, changes) == Settings("a: b #1", 1000, 6e-4, True, {"n": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"name: a\nstep: 3", "line 2: there is no setting 'step'. Write 'steps'"),
        (b"name: a\nsteps: 1,000", "line 2: steps must be a whole number, not '1,000'"),
        (b"name: a\nsteps: 0", "line 2: steps must be at least 1"),
        (b"name: a\nlr: nan", "line 2: lr must be at least 0, and finite"),
        (b"name: a\nname: b", "line 2: 'name' is set twice"),
        (b"steps: 2\nname: caf\xe9\n", "line 2: this is not UTF-8"),
        (b"name: a\n\tsteps: 2", "line 2: found character"),
        (b"steps: 2", "does not set 'name'"),
        (b"", "line 1: write one"),
    ],
)
def test_bad_settings_name_the_line(tmp_path, text, message):
    (path := tmp_path / "run.yaml").write_bytes(text)
    with pytest.raises(ValueError, match=message):
        read_settings(Settings, path)
