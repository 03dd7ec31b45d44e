"""What the import contracts in pyproject.toml cannot hold."""

import re

from tests.support.files import ROOT

# Mamba and Kimi's delta attention are left out, because they also name kernels, and so is "llama3", a type of RoPE.
FAMILIES = re.compile(
    r"llama(?!3\W)|qwen|gemma|llava|mistral|mixtral|pixtral|deepseek|minimax|kolibri|inkling|dbrx|idefics|molmo|internvl"
    r"|\b(al|ro)?berta?\b|phimoe|phi-?3|gpt.?(2|oss)|falcon|olmo|zamba|smollm|\bglm",
    re.IGNORECASE,
)
EXEMPT = "ringspan_patches/families/", "ringspan/cli/check/"  # the second builds models to test a machine with


def test_only_the_families_folder_names_a_family():
    files = [file for folder in ("plugin", "patches") for file in (ROOT / folder).rglob("*.py")]
    texts = {str(file): file.read_text() for file in files if not any(part in str(file) for part in EXEMPT)}
    assert len(texts) > 100
    assert {file: found[0] for file, text in texts.items() if (found := FAMILIES.search(text))} == {}
