"""Prompts that hide a code in other text, and ask for it. They are joined as tokens, so that their length is exact.

| opening | haystack ... | sentence with the code | ... haystack | question, start of the reply | answer |
|<-------------------------------------- `length` tokens ------------------------------------->|
"""

import random
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

_OPENING = "A secret code is hidden in the text below. Remember it.\n\n"
_QUESTION = "\n\nWhat is the secret code of the {place}?"
# The reply is begun for the model, up to the quotation mark, so that a right answer can only go on with the digits.
_REPLY = 'The secret code of the {place} is "'
_HAYSTACK = "<<haystack>>"
_PLACES = "lighthouse", "observatory", "greenhouse", "windmill", "monastery", "vineyard", "aquarium", "shipyard"
_FILLER = (
    ("The baker", "A traveller", "My neighbour", "The old teacher", "A young painter", "The gardener", "Her cousin"),
    ("walked slowly", "waited", "sang quietly", "stopped to rest", "read a letter", "looked around", "met a friend"),
    ("by the river", "near the market", "under the trees", "on the bridge", "beside the wall", "in the square"),
    ("at dawn.", "after lunch.", "in the rain.", "before dark.", "on a cold morning.", "as the wind rose."),
)
_FILLER_SENTENCES = 512
_LOOK_BACK = 48  # tokens in which to find the end of a sentence
_DATE = "26 Jul 2024"  # some chat templates would write today's, and so change the prompt each day


@dataclass(frozen=True, eq=False)
class Needle:
    """One needle prompt. It stores only its few tokens, and shares the haystack with the others."""

    length: int
    depth: int  # in percent of the haystack
    code: str
    opening: list[int]
    sentence: list[int]
    question: list[int]
    answer: list[int]
    haystack: Tensor  # taken as a circle
    edges: tuple[int, int, int]  # in it: where the text starts, where the sentence goes, and where the text stops

    @property
    def position(self) -> int:
        """The index of the needle's first token in the prompt."""
        return len(self.opening) + self.edges[1] - self.edges[0]

    def __len__(self) -> int:
        """The tokens of the forward that scores it. Nothing is predicted from the answer's last one."""
        return self.length + len(self.answer) - 1

    def prompt(self) -> Tensor:
        start, split, stop = self.edges
        before, after = _around(self.haystack, start, split), _around(self.haystack, split, stop)
        parts = self.opening, before, self.sentence, after, self.question
        return torch.cat([torch.as_tensor(part, dtype=torch.long) for part in parts])


class NeedleMaker:
    """Makes needles for one tokenizer. A code depends on the seed and its place in the grid, not on the model."""

    def __init__(self, tokenizer: Any, documents: list[Tensor], seed: int, chat: bool) -> None:
        self._tokenizer, self._seed, self._chat = tokenizer, seed, chat
        # An end-of-text or end-of-turn token in the haystack would tell the model to forget what came before it.
        marked = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        special = torch.tensor([*tokenizer.all_special_ids, *marked], dtype=torch.int32)
        gap = torch.tensor(self._in_mid_text("\n\n"), dtype=torch.int32)
        texts = documents or [torch.tensor(self._encode(_filler(seed)), dtype=torch.int32)]
        self.haystack = torch.cat([part for ids in texts for part in (ids[~torch.isin(ids, special)], gap)])

    def make(self, length: int, depth: int, number: int) -> Needle:
        draws = random.Random(f"{self._seed} {length} {depth} {number}")
        place, code = draws.choice(_PLACES), str(draws.randrange(10**5, 10**6))
        opening, closing = self._frame(place)
        sentence = self._in_mid_text(f'\n{_REPLY.format(place=place)}{code}".\n')
        # Tokenized with the code, because a tokenizer may join the prompt's last character to the first digit.
        answered = self._in_mid_text(closing + code)
        prompted = _common_length(answered, self._in_mid_text(closing))
        question, answer = answered[:prompted], answered[prompted:]
        if code not in self._tokenizer.decode(answer).replace(" ", ""):
            raise ValueError(f"Its tokenizer cannot spell the code {code}. Save the model's own tokenizer beside it.")
        if (room := length - len(opening) - len(sentence) - len(question)) < 0:
            raise ValueError(f"A needle and its question take {length - room} tokens. Ask for --lengths above that.")
        start = self._boundary(int(draws.random() * len(self.haystack)), _LOOK_BACK)
        offset = room * depth // 100
        split = start + room if depth == 100 else self._boundary(start + offset, min(_LOOK_BACK, offset, room // 20))
        edges = start, split, start + room
        return Needle(length, depth, code, opening, sentence, question, answer, self.haystack, edges)

    def _frame(self, place: str) -> tuple[list[int], str]:
        """The tokens before the haystack, and the text after it."""
        request, reply = _OPENING + _HAYSTACK + _QUESTION.format(place=place), _REPLY.format(place=place)
        if not self._chat:
            opening, closing = f"{request}\n{reply}".split(_HAYSTACK)
            return self._start_of_text() + self._encode(opening), closing
        turns = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        try:
            opening, closing = self._tokenizer.apply_chat_template(
                turns, tokenize=False, continue_final_message=True, enable_thinking=False, date_string=_DATE
            ).split(_HAYSTACK)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"Its chat template cannot ask for a needle. Add --no-chat-template. {error}") from error
        return self._encode(opening), closing  # a template writes its own BOS

    def _start_of_text(self) -> list[int]:
        """What the tokenizer puts before a text, such as BOS, without what it puts after one."""
        first = self._encode("a")[:1]
        return list(takewhile(lambda token: token not in first, self._tokenizer("a").input_ids))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _in_mid_text(self, text: str) -> list[int]:
        """The tokens that `text` has after a word. On its own, SentencePiece would give it a leading space."""
        ids = self._encode("a" + text)
        return ids[_common_length(ids, self._encode("a")) :]

    def _boundary(self, wanted: int, look_back: int) -> int:
        """The nearest place up to `wanted` that ends a sentence; or else a word, or at least a character."""

        def text(start: int, stop: int) -> str:
            return str(self._tokenizer.decode(_around(self.haystack, start, stop).tolist()))

        def quality(place: int) -> tuple[bool, bool, bool]:
            before = text(place - 4, place)  # a character has at most four bytes
            ends_word = text(place - 4, place + 1)[len(before) :][:1].isspace()
            ends_sentence = before.endswith(("\n", "。")) or (before.endswith(".") and ends_word)
            return not before.endswith("\N{REPLACEMENT CHARACTER}"), ends_sentence, ends_word

        return max(range(wanted, wanted - look_back - 1, -1), key=quality)


def _around(circle: Tensor, start: int, stop: int) -> Tensor:
    return circle[torch.arange(start, stop) % len(circle)]


def _common_length(ids: list[int], others: list[int]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ids, others, strict=False))))


def _filler(seed: int) -> str:
    draws = random.Random(seed)
    return " ".join(draws.choice(phrases) for _ in range(_FILLER_SENTENCES) for phrases in _FILLER)
