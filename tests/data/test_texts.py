"""Text and JSON Lines files."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from ringspan.training import PackedRows
from ringspan.training.corpora.texts import read_texts
from tests.support.files import save_tiny_model


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    texts = ["Grüße,\n世界\u2028!", "2024-01-02"]
    lines = "\n\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    (tmp_path / "a.jsonl").write_text(lines + "\n \n", encoding, newline=newline)
    (tmp_path / "a.txt").write_text(texts[0], encoding, newline=newline)
    assert list(read_texts(tmp_path / "a.jsonl")) == texts
    assert list(read_texts(tmp_path / "a.txt")) == texts[:1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a', "Unterminated"),
        (b'{"body": "a"}', r"fields are \['body'\]"),
        (b'{"text": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{cause}"):
        list(read_texts(tmp_path / "a.jsonl"))


def test_rows_keep_their_documents_apart(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_tiny_model(tmp_path))
    (path := tmp_path / "my [data].jsonl").write_text('{"body": "ab"}\n{"body": "cdefg"}')
    rows = PackedRows.from_file(path, tokenizer, 4, field="body")
    assert len(rows) == 2  # the last end-of-text token is left over
    batch = rows.batch(torch.tensor([1, 0]), "cpu")
    assert tokenizer.batch_decode(batch["input_ids"]) == ["defg", "ab</s>c"]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3], [0, 1, 2, 0]]
    assert batch["labels"].equal(batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100))
    assert batch["cu_seq_lens_q"].tolist() == [0, 4, 7, 8]


def test_a_json_file_may_hold_an_array(tmp_path):
    file, records = tmp_path / "a.json", [{"text": "One."}, {"text": "Two."}]
    for text in json.dumps(records), "\n" + json.dumps(records, indent=2), "\n".join(map(json.dumps, records)):
        file.write_text(text)
        assert list(read_texts(file)) == ["One.", "Two."]
    for text, message in ('[{"text": "a"}, {"text": null}]', "item 2: .* holds null"), ("[\n{]", "line 2: Expecting"):
        file.write_text(text)
        with pytest.raises(ValueError, match=message):
            list(read_texts(file))
