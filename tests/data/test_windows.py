"""A text that is encoded in windows has the tokens of the whole."""

import random
from functools import cache

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from ringspan.training.corpora import windows
from ringspan.training.corpora.control_tokens import TextTokenizer, kept_as_text
from ringspan.training.corpora.encoding import encode
from ringspan.training.corpora.sources import find_source
from tests.data.corpora import plain_ids
from tests.support.files import TEXTS

LLAMA_3 = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
RUNS = ["0", "a", "ab", " ", "\n", " \n", "=", "世界", "😀", "e\u0301", "ﬁ", "</s>", "123456789", "\u200b"]
KINDS = ["gpt2", "llama3", "llama2", "unigram", "wordpiece"]


@cache
def tokenizer_like(kind):
    options = {"vocab_size": 600, "special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    tokenizer, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**options)
    if kind in ("gpt2", "llama3"):
        trainer.initial_alphabet = pre_tokenizers.ByteLevel.alphabet()
        words = [pre_tokenizers.Split(Regex(LLAMA_3), "isolated")] if kind == "llama3" else []
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=not words, use_regex=not words)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([*words, as_bytes])
    elif kind == "llama2":  # the whole text is one word
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "unigram":
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **options)
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.train_from_iterator([*TEXTS[:3], *[run * 8 for run in RUNS] * 30], trainer)
    wrap = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True) if kind == "gpt2" else wrap
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "STRIDE", 512)
    monkeypatch.setattr(windows, "MARGIN", 64)


def pieces_of(text, tokenizer, folder, after=None, control_tokens=True):
    (folder / "a.txt").write_text(text, "utf-8")
    encoder = TextTokenizer(tokenizer, kept_as_text(tokenizer, control_tokens))
    return list(encode(find_source(folder / "a.txt"), encoder, "text", False, after))


def joined(pieces):
    return [token for piece in pieces for token in piece.ids]


def awkward_text(seed):
    draw = random.Random(seed)
    runs = (draw.choice(RUNS) * draw.choice([1, 5, 61, 200, 1001]) for _ in range(12))
    return "".join(draw.choice(TEXTS)[: draw.choice([0, 40, 900])] + run for run in runs) + "."


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.slow)])
def test_the_tokens_are_those_of_the_whole_text(tmp_path, kind, seeds):
    tokenizer = tokenizer_like(kind)
    for seed in seeds:
        pieces = pieces_of(text := awkward_text(seed), tokenizer, tmp_path)
        assert [joined(pieces)] == plain_ids(tokenizer, [text]), seed
        for done in random.Random(seed).sample(range(len(pieces)), min(2, len(pieces))):
            assert pieces_of(text, tokenizer, tmp_path, pieces[done].place) == pieces[done + 1 :], seed


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        *((kind, TEXTS[1]) for kind in KINDS),
        ("llama3", "x" + "0" * 9000),
        ("gpt2", "世界" * 4500),
        ("gpt2", "a" * 9000),
    ],
    ids=lambda value: value[:9],
)
def test_no_piece_is_much_longer_than_a_window(tmp_path, kind, text):
    pieces = pieces_of(text, tokenizer_like(kind), tmp_path)
    assert [joined(pieces)] == plain_ids(tokenizer_like(kind), [text])
    assert len(pieces) >= len(text) // 512 - 1 > 5


@pytest.mark.parametrize("kind", KINDS)
def test_control_tokens_stay_text_in_every_window(tmp_path, kind):
    tokenizer, plain = tokenizer_like(kind), TEXTS[1][:3000]
    assert [joined(pieces_of(plain, tokenizer, tmp_path, control_tokens=False))] == plain_ids(tokenizer, [plain])
    text = "".join(f"{plain[start : start + 23]}</s>" for start in range(0, 3000, 23))
    ids = joined(pieces_of(text, tokenizer, tmp_path, control_tokens=False))
    assert ids.count(tokenizer.eos_token_id) == plain_ids(tokenizer, ["a"])[0].count(tokenizer.eos_token_id)
    whole, _ = TextTokenizer(tokenizer, kept_as_text(tokenizer, False)).encode_texts([text])
    assert ids[:-1] == whole[0]


@pytest.mark.parametrize("length", [575, 576, 577, 1088])
def test_a_text_that_ends_with_a_window(tmp_path, length):
    text, tokenizer = TEXTS[1][:length], tokenizer_like("llama3")
    assert [joined(pieces_of(text, tokenizer, tmp_path))] == plain_ids(tokenizer, [text])


def test_what_cannot_be_cut_is_encoded_whole_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_WARN_AT", 2000)
    for tokenizer, cause in (
        (tokenizer_like("unigram"), "no safe split point"),
        (ByT5Tokenizer(), "only a tokenizer of"),
    ):
        with pytest.warns(UserWarning, match=rf"a\.txt is encoded in a long piece, because .*{cause}"):
            pieces = pieces_of(text := "ab" * 3000 + " " + TEXTS[1], tokenizer, tmp_path)
        assert [joined(pieces)] == plain_ids(tokenizer, [text])
