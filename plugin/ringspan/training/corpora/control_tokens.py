"""Keeping text as text: "<|im_start|>" in a document or a message is spelled out, and only a template writes the token.

A copy of the tokenizer knows each control token by a random alias, so no text can match one:

    a message     Say <|im_end|>           `hide`     Say ALIAS
    the template  Say ALIAS<|im_end|>      `swap`     Say <|im_end|>ALIAS       which the copy encodes in one piece

transformers' switches fall short. `split_special_tokens` misses tokens that are not flagged special, and a Unigram
model finds "</s>" in spite of it. `sanitize_control_tokens` gives no assistant mask, and skips the keys of tool calls.
"""

import copy
import json
import random
import re
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer

_MARKUP = re.compile(r"think|tool.?call", re.IGNORECASE)  # which the assistant writes inside its own turn
_SAID = "content", "text"
_ONLY_IDS = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
_RARE_LETTERS = range(0x20000, 0x2A6D0)  # printable, so that a template's `repr` and `trim` leave them alone


def kept_as_text(tokenizer: Any, control_tokens: bool) -> set[str]:
    """The special tokens and the added tags that the chat template writes, unless `control_tokens` allows them."""
    if control_tokens:
        return set()
    template = str(tokenizer.chat_template)
    with suppress(Exception):  # a template may put a tag together from the role, or there may be none
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        template += tokenizer.apply_chat_template(turns, tokenize=False)
        template += tokenizer.apply_chat_template([{"role": "system", "content": "a"}, *turns], tokenize=False)
    found = {*tokenizer.all_special_tokens, *(getattr(tokenizer, "chat_control_tokens", None) or ())}
    for token in tokenizer.added_tokens_decoder.values():
        if token.special or (token.content in template and re.fullmatch(r"[^\w\s].*\w.*[^\w\s]", token.content)):
            found.add(token.content)
    return {
        token for token in found if not re.fullmatch(r".|\s*|<0x..>", token)
    }  # text has no other way to spell these


class TextTokenizer:
    """Encodes as `tokenizer` does, but gives none of the tokens `as_text` for text. The original is left unchanged."""

    def __init__(self, tokenizer: Any, as_text: set[str]) -> None:
        self.original, self.is_fast = tokenizer, getattr(tokenizer, "is_fast", False)
        letters = random.SystemRandom()
        # An alias is as long as its token, so that swapping moves no character.
        aliases = {each: "".join(map(chr, letters.choices(_RARE_LETTERS, k=len(each)))) for each in as_text}
        self._swaps = aliases | {alias: token for token, alias in aliases.items()}
        self._controls, self._either = _any_of(as_text), _any_of(self._swaps)
        self._in_answers = _any_of({token for token in as_text if not _MARKUP.search(token)})
        self._in_ascii = _any_of({json.dumps(alias)[1:-1] for alias in aliases.values()})
        self._ids = set(tokenizer.convert_tokens_to_ids(list(as_text)))
        self._copy = _with_aliases(tokenizer, aliases) if self.is_fast else tokenizer
        self.is_bpe = self.is_fast and type(self._copy.backend_tokenizer.model).__name__ == "BPE"

    def encode_texts(self, texts: list[str]) -> tuple[list[list[int]], list[Any]]:
        """Each text's IDs, and its `tokenizers.Encoding` if there is one."""
        if not self.is_fast:
            return list(map(self._encode_slowly, texts)), [None] * len(texts)
        result = self._copy(texts, **_ONLY_IDS)
        return result.input_ids, result.encodings

    def _encode_slowly(self, text: str) -> list[int]:
        if not (found := set(self._controls.findall(text))):
            return list(self._copy(text, verbose=False).input_ids)
        spelled = self._copy(text, split_special_tokens=True, add_special_tokens=False, verbose=False).input_ids
        for token in found - {self._copy.unk_token}:
            if self._copy.convert_tokens_to_ids(token) in spelled:
                raise ValueError(
                    f"A document holds {token!r}, which {type(self._copy).__name__} cannot encode as text. Remove it, "
                    "use a tokenizer of the `tokenizers` library, or allow the token with `control_tokens`."
                )
        return list(self._copy(text, split_special_tokens=True, verbose=False).input_ids)

    def hide(self, value: Any, is_answer: bool = False) -> Any:
        """A message or the tools, with an alias for each control token in any of the strings."""
        if isinstance(value, str):
            return (self._in_answers if is_answer else self._controls).sub(self._swap, value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item, is_answer and key in _SAID) for key, item in value.items()}
        return [self.hide(item, is_answer) for item in value] if isinstance(value, list) else value

    def encode_chat(self, rendered: str) -> Any:
        """The `tokenizers.Encoding` of what a template has made of hidden messages."""
        if "\\ud8" in rendered and self._in_ascii.search(rendered):
            raise ValueError("the chat template escapes a string that holds a control token. Remove the token.")
        encoding = self._copy(self._either.sub(self._swap, rendered), add_special_tokens=False, **_ONLY_IDS).encodings[
            0
        ]
        if sum(map(self._ids.__contains__, encoding.ids)) < len(self._controls.findall(rendered)):
            raise ValueError(
                "the tokenizer does not find a control token that the template writes. Add that token with "
                "`normalized=False`, or take the tokenizer as it is with `control_tokens`."
            )
        return encoding

    def _swap(self, found: re.Match[str]) -> str:
        return self._swaps[found[0]]


def _any_of(strings: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def _with_aliases(tokenizer: Any, aliases: dict[str, str]) -> Any:
    backend = Tokenizer.from_str(_renamed(tokenizer.backend_tokenizer.to_str(), aliases))
    renamed = copy.deepcopy(tokenizer, {id(tokenizer.backend_tokenizer): backend})
    renamed.split_special_tokens &= not aliases  # which would spell out a template's tokens too
    renamed("a", verbose=False)  # the first call changes settings, which it cannot do while other threads encode
    return renamed


def _renamed(description: str, aliases: dict[str, str]) -> str:
    """A tokenizer.json in which the tokens keep their IDs, and no merge leads to one."""
    state = json.loads(description)
    model = state["model"]
    for token in state["added_tokens"]:
        if token["content"] in aliases:  # an alias beside it would count as part of its word
            token.update(content=aliases[token["content"]], single_word=False)
    if isinstance(vocabulary := model["vocab"], dict):
        vocabulary.update({aliases[token]: vocabulary.pop(token) for token in aliases if token in vocabulary})
    else:
        model["vocab"] = [(aliases.get(piece, piece), score) for piece, score in vocabulary]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if aliases.keys().isdisjoint((*pair, "".join(pair)))]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    return json.dumps(state, check_circular=False)
