"""Tokenizing a file into a cache."""

import json

import pytest
from transformers import AutoTokenizer

from ringspan.training import tokenize
from tests.support.files import save_tiny_model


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
