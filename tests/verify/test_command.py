"""`ringspan verify`, as a user runs it."""

import sys

import pytest
from transformers import LlamaConfig

from ringspan.__main__ import main
from ringspan_patches.commands import verify
from tests.support.files import run_python, save_tiny_model

# The ranks are spawned, so they run this file's top level too.
WITH_A_FAULT = """
import sys
from ringspan.attention import executor
from ringspan_patches.commands.verify import main

add = executor._add
executor._add = lambda total, rows, share: add(total, rows, share * 1.0001)
if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
"""


def test_a_70b_config_is_checked_without_weights(tmp_path, monkeypatch, capfd):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["ringspan", "verify", str(tmp_path), "--cp", "2", "--shrink"])
    code, output = main(), capfd.readouterr().out  # this process has done the slow imports already
    assert code == verify.EXACT, output
    assert [line.split()[0] for line in output.splitlines() if " exact " in line] == ["plain", "packed", "padded"]


def test_a_planted_fault_is_found(tmp_path):
    (tmp_path / "faulty.py").write_text(WITH_A_FAULT)
    code, output = run_python(tmp_path / "faulty.py", save_tiny_model(tmp_path / "model"))
    assert code == verify.MISMATCH, output
    assert output.count("MISMATCH") == 3


@pytest.mark.parametrize(("arguments", "message"), [([], "cannot read the config"), (["--cp", "0"], "--cp must")])
def test_bad_arguments(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit):
        verify.main([str(tmp_path), *arguments])
    assert message in capsys.readouterr().err
