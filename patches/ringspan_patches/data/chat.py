"""A conversation's tokens, as the tokenizer's chat template writes them, and which of them are the assistant's.

    <|im_start|>user \\n Hi <|im_end|> \\n <|im_start|>assistant \\n Hello <|im_end|> \\n
                                        |------- header -------|------ targets -----|

A template with `{% generation %}` marks the targets itself. For any other, they are what a turn adds to the prompt
that asks for it. That fails if the template rewrites a turn once others follow, as Qwen3's drops the reasoning. The
turns are then found by their headers and end tokens, if those are unambiguous.
"""

import json
import re
from bisect import bisect_left, bisect_right
from functools import cached_property
from os.path import commonprefix
from typing import Any

from ringspan_patches.data.records import Conversation, checked_text

Span = tuple[int, int]  # in characters

_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "RINGSPAN"}


class ChatEncoder:
    """Encodes conversations with one tokenizer.

    Raises:
        ValueError: The tokenizer has no chat template, or does not say which characters a token stands for.
    """

    def __init__(self, tokenizer: Any, where: str) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError(
                f"{where} holds messages, but the tokenizer has no chat template. Use the tokenizer of a chat model, "
                "or set `tokenizer.chat_template`."
            )
        if not tokenizer.is_fast:
            raise ValueError(f"{where} holds messages, which need a tokenizer of the `tokenizers` library.")
        self._tokenizer = tokenizer

    def encode(self, chat: Conversation) -> tuple[list[int], list[bool]]:
        """The token IDs, and whether each is a target."""
        try:
            text = self._render(chat.messages, chat.tools)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{chat.where}: the chat template cannot write these messages: {error}") from None
        checked_text(text, chat.where)
        if self._drops_strings and any(isinstance(message["content"], str) for message in chat.messages):
            raise ValueError(
                f"{chat.where}: the chat template leaves out a content that is a string. "
                "Write it as [{'type': 'text', 'text': 'Hello'}]."
            )
        if _GENERATION_TAG.search(self._tokenizer.get_chat_template(tools=chat.tools)):
            options = {"return_dict": True, "return_assistant_tokens_mask": True}
            marked = self._tokenizer.apply_chat_template(
                chat.messages, chat.tools, tokenizer_kwargs={"verbose": False}, **options
            )
            return marked["input_ids"], list(map(bool, marked["assistant_masks"]))
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if (spans := self._added_by_turns(chat, turns, text)) is None:
            spans = self._between_markers(chat, turns, text)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded.input_ids, _overlapping(encoded.offset_mapping, spans)

    def _render(self, messages: list[dict[str, Any]], tools: Any = None, prompt: bool = False) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompt))

    def _added_by_turns(self, chat: Conversation, turns: list[int], text: str) -> list[Span] | None:
        """None unless each turn only appends to its prompt, and is left as it is by those that follow."""
        spans = []
        for turn in turns:
            try:
                prompt = self._render(chat.messages[:turn], chat.tools, prompt=True)
                answered = self._render(chat.messages[: turn + 1], chat.tools)
            except Exception:  # not every template takes the beginning of a conversation
                return None
            if not (answered.startswith(prompt) and text.startswith(answered)):
                return None
            stop = next((token for token in self._stops if text.startswith(token, len(answered))), "")
            spans.append((len(prompt), len(answered) + len(stop)))
        return spans

    def _between_markers(self, chat: Conversation, turns: list[int], text: str) -> list[Span]:
        prompt, header, endings = self._markers
        starts = [found.start() for found in re.finditer(re.escape(header), text)] if header.strip() else []
        said = json.dumps([chat.messages, chat.tools], ensure_ascii=False, default=str)
        markers = [header, *filter(None, endings)]
        if len(starts) != len(turns) or any(json.dumps(each, ensure_ascii=False)[1:-1] in said for each in markers):
            raise _unclear(chat)
        ending = re.compile("|".join(re.escape(each) + r"\n?" if each else r"\Z" for each in endings))
        spans = []
        for start, next_start in zip(starts, [*starts[1:], len(text)], strict=True):
            # The prompt may go on after the header, as with "<think>". The model is given that, and need not learn it.
            start += len(prompt if text.startswith(prompt, start) else header)
            if not (end := ending.search(text, start)) or end.end() > next_start:
                raise _unclear(chat)
            spans.append((start, end.end()))
        return spans

    @cached_property
    def _drops_strings(self) -> bool:
        """As the templates of some vision models do, which expect a list of parts."""
        try:
            return _ANSWER["content"] not in self._render([_QUESTION, _ANSWER])
        except Exception:
            return False

    @cached_property
    def _stops(self) -> list[str]:
        """Where nothing closes a turn, as with GLM, the model stops by writing the added token that opens the next."""
        try:
            is_open = self._render([_QUESTION, _ANSWER]).endswith(_ANSWER["content"])
        except Exception:
            return []
        return sorted(self._tokenizer.get_added_vocab(), key=len, reverse=True) if is_open else []

    @cached_property
    def _markers(self) -> tuple[str, str, list[str]]:
        """What asks for an answer, the part of it that stays before an earlier answer, and the tokens that end one.

        The last answer may end with nothing but the text, which is "". With no header, nothing could be found.
        """
        try:
            asked, prompted = self._render([_QUESTION]), self._render([_QUESTION], prompt=True)
            earlier, _, after_earlier = self._render([_QUESTION, _ANSWER, _QUESTION]).partition(_ANSWER["content"])
            last, _, after_last = self._render([_QUESTION, _ANSWER]).partition(_ANSWER["content"])
        except Exception:
            return "", "", []
        start = self._shared([asked, prompted, earlier])
        header = prompted[start : self._shared([prompted, earlier, last])]
        added = sorted(self._tokenizer.get_added_vocab(), key=len, reverse=True)
        endings = [
            next((token for token in added if token.strip() and after.lstrip().startswith(token)), None)
            if after.strip()
            else ""
            for after in (after_earlier, after_last)
        ]
        if not endings[0] or None in endings:
            return "", "", []
        return prompted[start:], header, list(map(str, endings))

    def _shared(self, texts: list[str]) -> int:
        """How many characters the texts begin with alike, in whole tokens: "<think>" and "</think>" share none."""
        offsets = self._tokenizer(texts[0], add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        length = len(commonprefix(texts))  # noqa: RUF071 (these are no paths)
        return min([length, *(begin for begin, end in offsets if begin < length < end)])


def _unclear(chat: Conversation) -> ValueError:
    return ValueError(
        f"{chat.where}: the assistant's turns cannot be told from the rest, because the chat template rewrites turns "
        "and does not mark them clearly. Use a template with `{% generation %}` around them, such as one from "
        "`trl.chat_template_utils.get_training_chat_template`."
    )


def _overlapping(offsets: list[Span], spans: list[Span]) -> list[bool]:
    """For each token, whether it has a character in one of the spans."""
    mask = [False] * len(offsets)
    for begin, end in spans:
        first = bisect_right(offsets, begin, key=lambda token: token[1])
        last = bisect_left(offsets, end, key=lambda token: token[0])
        mask[first:last] = [True] * (last - first)
    return mask
