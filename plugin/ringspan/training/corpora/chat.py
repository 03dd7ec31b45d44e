"""A conversation's tokens, as the tokenizer's chat template writes them, and which of them are the assistant's.

    <|im_start|>user \\n Hi <|im_end|> \\n <|im_start|>assistant \\n Hello <|im_end|> \\n
                                        |------- header -------|------ targets -----|

A template with `{% generation %}` marks the targets itself, and transformers finds them. Most templates have no such
tag. There the targets are what a turn adds to the prompt that asks for it. That fails if the template rewrites a turn
once others follow, for example by dropping its reasoning. The turns are then found by their headers and end tokens,
if those are unambiguous.
"""

import json
import re
from bisect import bisect_left, bisect_right
from functools import cached_property
from os.path import commonprefix
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from ringspan.training.corpora.control_tokens import TextTokenizer
from ringspan.training.corpora.records import Conversation, checked_text

Span = tuple[int, int]  # in characters

_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_ROLES = "assistant", "user", "system", "developer", "tool", "function", "ipython", "observation", "human"
_LIKE_ASSISTANT = "model", "gpt", "bot", "chatbot", "ai", "agent"
_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "RINGSPAN"}


class ChatEncoder:
    """Encodes conversations with one tokenizer.

    Raises:
        ValueError: The tokenizer has no chat template, or does not say which characters a token stands for.
    """

    def __init__(self, tokenizer: TextTokenizer, where: str) -> None:
        if not tokenizer.original.chat_template:
            raise ValueError(
                f"{where} holds messages, but the tokenizer has no chat template. Use the tokenizer of a chat model, "
                "or set `tokenizer.chat_template`."
            )
        if not tokenizer.is_fast:
            raise ValueError(f"{where} holds messages, which need a tokenizer of the `tokenizers` library.")
        self._encoder, self._tokenizer = tokenizer, tokenizer.original

    def encode(self, chat: Conversation) -> tuple[list[int], list[bool]]:
        """The token IDs, and whether each is a target."""
        messages = [self._prepared(message, chat.where) for message in chat.messages]
        chat = Conversation(chat.where, messages, self._encoder.hide(chat.tools))
        try:
            text, spans = self._render_with_marks(chat)
            encoded = self._encoder.encode_chat(checked_text(text, "the text"))
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{chat.where}: the chat template cannot write these messages: {error}") from None
        if self._drops_strings and any(isinstance(message["content"], str) for message in chat.messages):
            raise ValueError(
                f"{chat.where}: the chat template leaves out a content that is a string. "
                "Write it as [{'type': 'text', 'text': 'Hello'}]."
            )
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if spans is None and (spans := self._added_by_turns(chat, turns, text)) is None:
            spans = self._between_markers(chat, turns, text)
        return encoded.ids, _overlapping(encoded, spans)

    def _prepared(self, message: dict[str, Any], where: str) -> dict[str, Any]:
        """Return a message with its role as templates spell it, and its control tokens hidden."""
        if (role := message["role"].strip().lower()) not in _ROLES:
            is_named = re.search(f"['\"]{re.escape(message['role'])}['\"]", str(self._tokenizer.chat_template))
            if role in _LIKE_ASSISTANT or not (is_named and role.isidentifier()):
                raise ValueError(
                    f"{where}: the role {message['role']!r} is unknown, so its turns may or may not be targets. "
                    "Rename it to 'assistant' if they are, or else to 'user', 'system' or 'tool'."
                )
            role = message["role"]
        hidden: dict[str, Any] = self._encoder.hide(message | {"role": role}, role == "assistant")
        if isinstance(parts := hidden["content"], list):  # which a template joins
            joined = "".join(str(part.get("text", "") if isinstance(part, dict) else part).strip() for part in parts)
            if self._encoder.hide(joined, role == "assistant") != joined:
                raise ValueError(f"{where}: the parts of a message together spell a control token. Make them one part.")
        return hidden

    def _render(self, messages: list[dict[str, Any]], tools: Any = None, prompt: bool = False) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompt))

    def _render_with_marks(self, chat: Conversation) -> tuple[str, list[Span] | None]:
        if not _GENERATION_TAG.search(template := self._tokenizer.get_chat_template(tools=chat.tools)):
            return self._render(chat.messages, chat.tools), None
        options = {"chat_template": template, "return_assistant_tokens_mask": True}
        rendered: Any = render_jinja_template(
            [chat.messages], chat.tools, **options, **self._tokenizer.special_tokens_map
        )
        return rendered[0][0], rendered[1][0]

    def _added_by_turns(self, chat: Conversation, turns: list[int], text: str) -> list[Span] | None:
        """Find what each answer adds to its prompt. None unless all turns only append, and none is rewritten.

        To keep the time linear, a turn is rendered without the messages from the first answer up to the previous one.
        Only if that gives other text, as where a template numbers the turns, is it rendered after all of them.
        """
        spans: list[Span] = []
        for number, turn in enumerate(turns):
            span = None
            if number > 1:
                recent = chat.messages[: turns[0]] + chat.messages[turns[number - 1] : turn + 1]
                span = self._added_by_last(recent, chat.tools, text, spans[0][0], spans[-1][0])
            if not (span := span or self._added_by_last(chat.messages[: turn + 1], chat.tools, text, 0, 0)):
                return None
            stop = next((token for token in self._stops if text.startswith(token, span[1])), "")
            spans.append((span[0], span[1] + len(stop)))
        return spans

    def _added_by_last(self, messages: list[Any], tools: Any, text: str, skip: int, start: int) -> Span | None:
        """The last message's place in `text`, which must have the messages, less `skip` characters, at `start`."""
        try:
            prompt, answered = self._render(messages[:-1], tools, prompt=True), self._render(messages, tools)
        except Exception:  # not every template takes a part of a conversation
            return None
        if not (answered.startswith(prompt) and text.startswith(answered[skip:], start)):
            return None
        return start + len(prompt) - skip, start + len(answered) - skip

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
        """Whether the template drops string content, as those do that expect a list of multimodal parts."""
        try:
            return _ANSWER["content"] not in self._render([_QUESTION, _ANSWER])
        except Exception:
            return False

    @cached_property
    def _stops(self) -> list[str]:
        """Find the stop tokens. If nothing closes a turn, they are the added tokens that open the next one."""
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
        offsets = self._encoder.encode_chat(texts[0]).offsets
        length = len(commonprefix(texts))  # noqa: RUF071 (these are no paths)
        return min([length, *(begin for begin, end in offsets if begin < length < end)])


def _unclear(chat: Conversation) -> ValueError:
    return ValueError(
        f"{chat.where}: the assistant's turns cannot be told from the rest, because the chat template rewrites turns "
        "and does not mark them clearly. Use a template with `{% generation %}` around them, such as one from "
        "`trl.chat_template_utils.get_training_chat_template`."
    )


def _overlapping(encoding: Any, spans: list[Span]) -> list[bool]:
    """For each token of a `tokenizers.Encoding`, whether it has a character in one of the spans."""
    mask, tokens = [False] * len(encoding), range(len(encoding))
    for begin, end in spans:
        first = bisect_right(tokens, begin, key=lambda token: encoding.token_to_chars(token)[1])
        last = bisect_left(tokens, end, key=lambda token: encoding.token_to_chars(token)[0])
        mask[first:last] = [True] * (last - first)
    return mask
