"""The user's longest documents, as tokens."""

import heapq
from typing import Any

import torch
from torch import Tensor

from ringspan.training.corpora.control_tokens import TextTokenizer, kept_as_text
from ringspan.training.corpora.sources import holds_tokens
from ringspan.training.corpora.texts import read_texts
from ringspan.training.tokens.documents import Documents

_CHARACTERS_PER_TOKEN = 8  # a generous first guess
_SPARE_TOKENS = 256  # cutting a text changes the tokens just before the cut

_AT_A_TIME = 2**20  # documents


class LongestDocuments:
    """The longest documents of a corpus, because only those reach the late positions.

    Texts are ranked by their characters, so that every model gets the same ones.
    """

    def __init__(self, path: str, field: str, count: int, control_tokens: bool = False, **options: Any) -> None:
        self.path, self.is_tokenized, self._control_tokens = path, holds_tokens(path), control_tokens
        if self.is_tokenized:
            self._stored = Documents.open(path)
            if self._stored.has_mask:
                raise ValueError(
                    f"{path} holds chat data, but every token is scored here. Give --data with text in it."
                )
            self._pieces = _longest(self._stored, count)
        else:
            self._texts = heapq.nlargest(count, read_texts(path, field, **options), key=len)

    def tokens(self, tokenizer: Any, length: int) -> list[Tensor]:
        """The first `length` tokens of each document that has a token to predict."""
        if self.is_tokenized:
            documents = [self._stored.read([(start, min(size, length))]) for start, size in self._pieces]
        else:
            encoder = TextTokenizer(tokenizer, kept_as_text(tokenizer, self._control_tokens))
            documents = [torch.tensor(self._first_tokens(text, encoder, length)) for text in self._texts]
        if not (documents := [ids.int() for ids in documents if len(ids) > 1]):
            raise ValueError(f"{self.path} has no document of two tokens or more. Give --data that has text in it.")
        return documents

    def _first_tokens(self, text: str, tokenizer: TextTokenizer, length: int) -> list[int]:
        """Return a text's first `length` tokens, without tokenizing all of a text that may be huge."""
        characters = _CHARACTERS_PER_TOKEN * (length + _SPARE_TOKENS)
        while True:
            (ids,), _ = tokenizer.encode_texts([text[:characters]])
            if characters >= len(text) or len(ids) >= length + _SPARE_TOKENS:
                return ids[:length]
            characters *= 2


def _longest(documents: Documents, count: int) -> list[tuple[int, int]]:
    """Return the start and length of the longest documents. Of equal ones, the first wins."""
    found: list[tuple[int, int]] = []
    for first in range(0, documents.count, _AT_A_TIME):
        edges = documents.spans(first, _AT_A_TIME)
        longest = edges.diff().argsort(descending=True, stable=True)[:count]
        found += zip(edges[longest].tolist(), edges.diff()[longest].tolist(), strict=True)
        found = heapq.nlargest(count, found, key=lambda piece: piece[1])
    return found
