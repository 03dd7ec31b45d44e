"""A model folder and text for the commands and examples, and a way to start them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from tests.support.models import tiny_model

ROOT = Path(__file__).parents[2]
TEXTS = list(topics.values())


def save_tiny_model(folder, **changes):
    """A tiny Llama with a byte-level tokenizer."""
    bytes_only = ByteLevelBPETokenizer()
    bytes_only.train_from_iterator([""], vocab_size=257, special_tokens=["</s>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bytes_only._tokenizer, eos_token="</s>").save_pretrained(folder)
    tiny_model(vocab_size=257, initializer_range=0.02, **changes).save_pretrained(folder)
    return folder


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_python(*arguments, timeout=400):
    return run_program(sys.executable, *arguments, timeout=timeout)


def run_program(*command, cwd=ROOT, env=None, timeout=400):
    """Its exit code and output. Whatever it started ends with it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=cwd, env=env, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    return process.returncode, output
