"""Encoding a long text in overlapping windows, because a tokenizer needs over 100 bytes for each character.

A window's tokens may be wrong near its ends, where it lacks context. So neighbours overlap, and are joined only if both
have the same tokens at the same characters all through the middle of the overlap:

    left    ................|=======|~~~|                ~ may be wrong
    right               |~~~|=======|................    = is compared
                            ^ the cut

Why that is enough: tokenizers encode each word alone, so all is exact on both sides of a word boundary that both
windows find. Inside a word, only BPE may be cut. A sequence is BPE's encoding exactly if each pair of neighbours in it
is, and each pair of the joined sequence is in one of the windows. This assumes only that the rules for normalizing and
for finding words look less far than the margin, but for runs of white space, in which no word is cut.
"""

import warnings
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ringspan.errors import PerformanceWarning
from ringspan.training.corpora.control_tokens import TextTokenizer

STRIDE = 2**16  # characters from one window to the next
MARGIN = 2**10  # neighbours share twice as many, and compare this many
_WARN_AT = 2**22


@dataclass(frozen=True)
class TextWindow:
    """`text` begins at character `start` of its document."""

    start: int
    text: str
    is_last: bool

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def windows(blocks: Iterable[str], start: int = 0) -> Iterator[TextWindow]:
    """Yield a text's windows from character `start` on. Their ends do not depend on it, so a job can resume."""
    end = ((start + MARGIN) // STRIDE + 1) * STRIDE + MARGIN
    text, offset = "", 0  # `text` begins at `offset`
    for block in blocks:
        text += block
        while offset + len(text) > end:
            yield TextWindow(start, text[start - offset : end - offset], is_last=False)
            start, end = end - 2 * MARGIN, end + STRIDE
        passed = min(start - offset, len(text))
        text, offset = text[passed:], offset + passed
    yield TextWindow(start, text, is_last=True)


@dataclass(frozen=True)
class Encoded:
    """A window with its `tokenizers.Encoding`, which has the special tokens of a whole document."""

    window: TextWindow
    ids: list[int]
    encoding: Any

    def between(self, low: int, high: int) -> range:
        """The tokens that begin from character `low` of the document up to `high`."""
        first, last = 0, len(self.ids)
        while first < last and self.encoding.token_to_word(first) is None:
            first += 1
        while first < last and self.encoding.token_to_word(last - 1) is None:
            last -= 1
        low, high = (bisect_left(range(last), at, first, key=lambda token: self.span(token)[0]) for at in (low, high))
        return range(low, high)

    def span(self, token: int) -> tuple[int, int]:
        begin, end = self.encoding.token_to_chars(token)
        return self.window.start + begin, self.window.start + end

    def describe(self, tokens: range) -> tuple[list[int], list[tuple[int, int]], list[bool]]:
        """The tokens' IDs, their characters, and whether a new word begins after each but the last."""
        new_word = [a != b for a, b in pairwise(map(self.encoding.token_to_word, tokens))]
        return self.ids[tokens.start : tokens.stop], list(map(self.span, tokens)), new_word


class Joiner:
    """Takes one document's windows in order, and gives out the tokens that are certain.

    Attributes:
        start: Where the window begins whose tokens come next.
        given: How many of that window's tokens are not to be given out.
    """

    def __init__(self, tokenizer: TextTokenizer, where: str, start: int = 0, given: int = 0) -> None:
        self.start, self.given = start, given
        self._tokenizer, self._where = tokenizer, where
        self._held: Encoded | None = None
        self._unencoded = ""  # what follows the held window, after a cut has failed
        self._warned = False

    def add(self, right: Encoded) -> list[int]:
        ids: list[int] = []
        if self._held is None:
            self._held = right
        elif not self._unencoded and (before_the_cut := self._cut(self._held, right)) is not None:
            ids = before_the_cut
        else:
            self._grow(self._held.window, right.window)
        return ids + self._held.ids[self.given :] if right.window.is_last else ids

    def _cut(self, left: Encoded, right: Encoded) -> list[int] | None:
        """Move on to `right`, and return the tokens before the cut, if there is a certain one."""
        low, high = left.window.end - 3 * MARGIN // 2, left.window.end - MARGIN // 2
        if not (compared := left.between(low, high)):
            return None
        _, _, new_word = expected = left.describe(compared)
        if not (any(new_word) or (self._tokenizer.is_bpe and not right.window.text[: 2 * MARGIN].isspace())):
            return None
        if right.describe(right.between(low, high)) != expected:
            # A run such as "000000" is split from its beginning, so try again from where one of left's tokens begins.
            start = left.span(left.between(right.window.start, high).start)[0]
            right = self._encode(
                TextWindow(start, right.window.text[start - right.window.start :], right.window.is_last)
            )
            if start >= low or right.describe(right.between(low, high)) != expected:
                return None
        ids = left.ids[self.given : compared.start]
        self._held, self.start, self.given = right, right.window.start, right.between(low, high).start
        return ids

    def _grow(self, held: TextWindow, right: TextWindow) -> None:
        """Make one window of both. It is encoded only once it has grown by half, so that the time stays linear."""
        self._unencoded += right.text[2 * MARGIN :]
        if right.is_last or 2 * len(self._unencoded) >= len(held.text):
            text, self._unencoded, self._held = held.text + self._unencoded, "", None
            if len(text) > _WARN_AT and not self._warned:
                self._warned = True
                warn_of_memory(
                    self._where, f"it has no safe split point in {len(text):,} characters from {held.start:,} on"
                )
            self._held = self._encode(TextWindow(held.start, text, right.is_last))

    def _encode(self, window: TextWindow) -> Encoded:
        return encode_windows(self._tokenizer, [window])[0]


def whole(blocks: Iterable[str], where: str) -> TextWindow:
    """Encode a text in one piece, for a tokenizer that gives no character offsets."""
    if len(text := "".join(blocks)) > _WARN_AT:
        warn_of_memory(where, "only a tokenizer of the `tokenizers` library allows a safe split")
    return TextWindow(0, text, is_last=True)


def warn_of_memory(where: str, cause: str) -> None:
    warnings.warn(
        f"{where} is encoded in a long piece, because {cause}. That takes about 140 bytes of memory for each "
        "character. To need less, split the document.",
        PerformanceWarning,
        stacklevel=1,
    )


def encode_windows(tokenizer: TextTokenizer, batch: list[TextWindow]) -> list[Encoded]:
    return list(map(Encoded, batch, *tokenizer.encode_texts([window.text for window in batch])))
