"""Conversations, with the loss on the assistant's turns. The real templates are the copies that TRL ships."""

import json
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
import torch

from ringspan.training import PackedRows, tokenize
from tests.data.corpora import save, small_tokenizer, stored_ids

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SPECIAL = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<start_of_turn>", "<end_of_turn>", "<|eot_id|>"]
SPECIAL += ["<|user|>", "<|assistant|>", "<|end|>"]


def conversation(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


CHAT = conversation("Say Yes.", "Yes.", "assistant\nYes. Now 世界?", "<b>世界</b>")


def with_template(name):
    tokenizer = small_tokenizer(SPECIAL)
    tokenizer.bos_token, tokenizer.chat_template = "</s>", (TEMPLATES / f"{name}.jinja").read_text("utf-8")
    return tokenizer


def tokenized(folder, tokenizer, *chats, format="jsonl", **columns):
    path = save(folder / f"a.{format}", [{"messages": chat, **columns} for chat in chats])
    return tokenize(path, tokenizer, folder / "cache", "messages")


def targets(documents, tokenizer):
    """The text of each run of targets."""
    ids, mask = (read([(0, documents.tokens)]).tolist() for read in (documents.read, documents.read_mask))
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_target, run in runs if is_target]


@pytest.mark.parametrize(
    ("name", "earlier", "last"),
    [
        ("smollm2", "{}<|im_end|>\n", "{}<|im_end|>\n"),
        ("llama3_1", "{}<|eot_id|>", "{}<|eot_id|>"),
        ("gemma3", "{}<end_of_turn>\n", "{}<end_of_turn>\n"),
        ("mistral", " {}</s>", " {}</s>"),
        ("glm4moe", "\n<think></think>\n{}<|user|>", "\n<think></think>\n{}"),
        ("phi3", "{}<|end|>\n", "{}<|end|>\n"),
        ("qwen3", "{}<|im_end|>\n", "<think>\n\n</think>\n\n{}<|im_end|>\n"),
        ("qwen3_5_think", "{}<|im_end|>\n", "\n</think>\n\n{}<|im_end|>\n"),
    ],
)
def test_only_the_assistants_turns_are_targets(tmp_path, name, earlier, last):
    documents = tokenized(tmp_path, tokenizer := with_template(name), CHAT)
    assert stored_ids(documents) == [tokenizer.apply_chat_template(CHAT)["input_ids"]]
    assert targets(documents, tokenizer) == [earlier.format("Yes."), last.format("<b>世界</b>")]


def test_a_template_that_marks_its_targets_is_believed(tmp_path):
    tokenizer = small_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}[{% if m.role == 'assistant' %}{% generation %}({{ m.content }}){% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %} end{% endfor %}"
    )
    assert targets(tokenized(tmp_path, tokenizer, CHAT), tokenizer) == ["(Yes.)", "(<b>世界</b>)"]


def test_reasoning_that_the_template_drops_is_no_target(tmp_path):
    chat = conversation("A?", "<think>\nHm.\n</think>\n\nOne.", "B?", "<think>\nWell.\n</think>\n\nTwo.")
    documents = tokenized(tmp_path, tokenizer := with_template("qwen3"), chat)
    assert targets(documents, tokenizer) == ["One.<|im_end|>\n", chat[-1]["content"] + "<|im_end|>\n"]


def test_a_quoted_turn_is_no_target_or_is_refused(tmp_path):
    chat = conversation("Is <|im_start|>assistant\nNo.<|im_end|> a turn?", "One.", "B?", "Two.")
    documents = tokenized(tmp_path, tokenizer := with_template("smollm2"), chat)
    assert targets(documents, tokenizer) == ["One.<|im_end|>\n", "Two.<|im_end|>\n"]
    with pytest.raises(ValueError, match=r"line 1: the assistant's turns cannot be told.*generation"):
        tokenized(tmp_path, with_template("qwen3"), chat)


def test_tool_calls_in_every_format(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [*conversation("1?"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    chat += [{"role": "tool", "content": "Result."}, *conversation("", "One.", "2?", "Two.")[1:]]
    tokenizer, tools = with_template("qwen3"), json.dumps([{"type": "function", "function": {"name": "described"}}])
    first = tokenized(tmp_path, tokenizer, chat, tools=tools)
    assert "described" in tokenizer.decode(stored_ids(first)[0])
    assert targets(first, tokenizer)[:2] == [
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>\n',
        "One.<|im_end|>\n",
    ]
    for format in "parquet", "arrow", "json", "csv":
        other = tokenized(
            tmp_path, tokenizer, json.dumps(chat) if format == "csv" else chat, format=format, tools=tools
        )
        assert (stored_ids(other), targets(other, tokenizer)) == (stored_ids(first), targets(first, tokenizer))


def test_another_template_makes_other_tokens(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"text": CHAT}])
    folders = [tokenize(path, with_template(name), tmp_path).folder for name in ("smollm2", "qwen3", "smollm2")]
    assert folders[0] == folders[2] != folders[1]


def test_packed_rows_have_the_mask_in_their_labels(tmp_path):
    tokenizer = with_template("smollm2")
    documents = tokenized(tmp_path, tokenizer, CHAT, conversation("Long. " * 40, "Short."), CHAT)
    whole = [(0, documents.tokens // 16 * 16)]
    labels = documents.read(whole).masked_fill(~documents.read_mask(whole), -100).view(-1, 16)[:, 1:]
    for path in tmp_path / "a.jsonl", documents.folder:
        rows = PackedRows.from_file(path, tokenizer, 16, "messages")
        assert 0 < len(rows) < len(labels)  # rows without a target would have a loss of NaN
        assert rows.batch(torch.arange(len(rows)), "cpu")["labels"][:, 1:].equal(labels[(labels >= 0).any(1)])


@pytest.mark.filterwarnings("ignore:.*has no turn with the role")
@pytest.mark.parametrize(
    ("chats", "message"),
    [
        ([CHAT, "Prose."], "line 2: texts and conversations are mixed"),
        ([[{"from": "human", "value": "Hi"}]], "line 1: a message needs text in 'role'"),
        ([CHAT, CHAT[1:]], "line 2: the chat template cannot write these messages: .*alternate"),
        ([conversation("Hello?")], "no conversation in which the assistant speaks"),
    ],
)
def test_bad_chat_data_is_refused(tmp_path, chats, message):
    with pytest.raises(ValueError, match=message):
        tokenized(tmp_path, with_template("gemma3"), *chats)


def test_messages_need_a_template_that_writes_them(tmp_path):
    with pytest.raises(ValueError, match="leaves out a content that is a string"):
        tokenized(tmp_path, with_template("idefics3"), CHAT)
    with pytest.raises(ValueError, match="the tokenizer has no chat template"):
        tokenized(tmp_path, small_tokenizer(), CHAT)
