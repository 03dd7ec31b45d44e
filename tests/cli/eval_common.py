"""Models, documents and a way to run the command, for the tests of `ringspan eval`."""

import io
import json
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest
from tokenizers import SentencePieceBPETokenizer
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from ringspan.__main__ import main
from ringspan.cli.evaluate import models, output
from tests.support.files import TEXTS, save_tiny_model
from tests.support.models import tiny_model

DOCUMENTS = [TEXTS[1][:400], TEXTS[2][:150], "é!", TEXTS[3][:270]]
ONE_NEEDLE = "--lengths", 256, "--depths", 50, "--needles", 1


def save_model(folder, kind="llama", tokenizer=None, **changes):
    save_tiny_model(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    tiny_model(kind, **{"vocab_size": len(tokenizer) if tokenizer else 257} | changes).save_pretrained(folder)
    return folder


def sentencepiece(template=None):
    """It puts a space before each text, wraps it in BOS and EOS, and joins a quotation mark to the next digit."""
    pieces = SentencePieceBPETokenizer()
    texts = [TEXTS[1], *(f'"{digit}' for digit in range(10) for _ in range(40))]
    alphabet = [*map(chr, range(33, 127)), "\n", "é"]
    settings = {"special_tokens": ["<unk>", "<s>", "</s>"], "initial_alphabet": alphabet, "show_progress": False}
    pieces.train_from_iterator(texts, vocab_size=200, **settings)
    pieces.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, **names)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=280)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "documents.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    return file


def run_command(*arguments, draws=False):
    """The exit code, the standard output and the standard error. In a worker, it runs as under a launcher."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors, ExitStack() as stack:
        stack.enter_context(patch.object(models, "_TILE_TOKENS", 100))
        if not draws:  # which takes longer than all the rest
            stack.enter_context(patch.object(output, "find_spec", lambda _: None))
        try:
            code = main(["eval", *map(str, arguments)])
        except SystemExit as stop:
            code = stop.code
    return code, out.getvalue(), errors.getvalue()


def report_in(folder):
    return json.loads((folder / "eval.json").read_text(), parse_constant=pytest.fail)
