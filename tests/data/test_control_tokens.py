"""Text stays text, and the cache knows all that decides the tokens."""

import pytest
from tokenizers import AddedToken, normalizers
from transformers import ByT5Tokenizer

from ringspan.training import PackedRows, tokenize
from tests.data.corpora import as_records, plain_ids, save, small_tokenizer, stored_ids

TEXTS = ["One.</s>Two.", "Plain <b>text</b>.", "Three.</s>"]


@pytest.mark.filterwarnings("ignore:This sequence already has")
@pytest.mark.parametrize("make", [small_tokenizer, ByT5Tokenizer])
def test_a_control_token_in_a_document_stays_text_unless_it_is_allowed(tmp_path, make):
    tokenizer, path = make(), save(tmp_path / "a.jsonl", as_records(TEXTS))
    documents = stored_ids(tokenize(path, tokenizer, tmp_path / "cache"))
    assert tokenizer.batch_decode(documents, skip_special_tokens=True) == TEXTS
    assert documents[1:2] == plain_ids(tokenizer, TEXTS[1:2])
    allowed = stored_ids(tokenize(path, tokenizer, tmp_path / "cache", control_tokens=True))
    assert allowed == plain_ids(tokenizer, TEXTS) != documents
    for control_tokens, expected in (False, documents), (True, allowed):
        row = [token for ids in expected for token in ids]
        assert PackedRows.from_file(path, tokenizer, len(row), control_tokens=control_tokens).tokens.tolist() == [row]


def test_an_added_token_is_a_control_token_if_the_template_writes_it(tmp_path):
    tokenizer, path = small_tokenizer(), save(tmp_path / "a.jsonl", as_records(["<|user|> <b> says"]))
    tokenizer.add_tokens(added := ["<|user|>", "<b>", "says"])
    tokenizer.chat_template = "{% for m in messages %}<|{{ m.role }}|> says {{ m.content }}{% endfor %}"
    (ids,) = stored_ids(tokenize(path, tokenizer, tmp_path))
    assert [token in ids for token in tokenizer.convert_tokens_to_ids(added)] == [False, True, True]


def test_a_normalizer_makes_no_control_token(tmp_path):
    tokenizer, path = small_tokenizer(), save(tmp_path / "a.jsonl", as_records(["<END>"]))
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens([AddedToken("<end>", special=True, normalized=True)])
    assert (end := tokenizer.convert_tokens_to_ids("<end>")) in tokenizer("<END>").input_ids
    assert end not in stored_ids(tokenize(path, tokenizer, tmp_path))[0]


def test_the_tokenizer_is_left_as_it_is(tmp_path):
    tokenizer, path = small_tokenizer(), save(tmp_path / "a.jsonl", as_records(TEXTS))
    tokenizer.backend_tokenizer.enable_truncation(2)
    before = tokenizer.backend_tokenizer.to_str()
    documents = tokenize(path, tokenizer, tmp_path)
    assert tokenizer.backend_tokenizer.to_str() == before and not tokenizer.split_special_tokens
    assert tokenize(path, small_tokenizer(), tmp_path).folder == documents.folder
    assert tokenizer.batch_decode(stored_ids(documents), skip_special_tokens=True) == TEXTS


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: setattr(tokenizer, "split_special_tokens", True),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.Replace("Two", "2")),
        lambda tokenizer: tokenizer.add_tokens(["<b>"]),
        lambda tokenizer: tokenizer.add_tokens([AddedToken("</s>", special=True, single_word=True)]),
    ],
)
def test_a_changed_tokenizer_gets_new_tokens(tmp_path, change):
    tokenizer, path = small_tokenizer(), save(tmp_path / "a.jsonl", as_records([*TEXTS, "a</s>b"]))
    before = stored_ids(tokenize(path, tokenizer, tmp_path, control_tokens=True))
    change(tokenizer)
    after = stored_ids(tokenize(path, tokenizer, tmp_path, control_tokens=True))
    assert after == plain_ids(tokenizer, [*TEXTS, "a</s>b"]) != before
