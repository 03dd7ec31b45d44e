"""`ringspan verify`, as a user runs it."""

import sys
import tempfile

import pytest
import torch.distributed as dist
from transformers import AutoConfig, LlamaConfig

from ringspan.__main__ import main
from ringspan.attention import executor
from ringspan.cli import launcher
from tests.support.files import run_python, save_tiny_model
from tests.support.indexed import needs_indexers

EXACT, MISMATCH, FAILED = range(3)  # the documented exit codes


def run_command(*arguments, fault=1.0):
    """In a worker, whose forks stand for the spawned ranks: they skip the slow imports, and inherit the fault."""
    backward = executor.Executor.backward
    executor.Executor.backward = lambda *arguments: [grad * fault for grad in backward(*arguments)]
    launcher.START_METHOD = "fork"
    dist.destroy_process_group()  # the command's ranks make their own
    with tempfile.TemporaryFile("w+") as sys.stdout:
        code = main(["verify", *map(str, arguments)])
        sys.stdout.seek(0)
        output = sys.stdout.read()
    sys.stdout = sys.__stdout__
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return code, output


def test_a_70b_config_is_checked_without_weights(fresh_ranks, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes).save_pretrained(tmp_path)
    ((code, output),) = fresh_ranks(1, run_command, tmp_path, "--cp", "2", "--shrink")
    assert code == EXACT, output
    assert [line.split()[0] for line in output.splitlines() if " exact " in line] == ["plain", "packed", "padded"]


@pytest.mark.slow
@needs_indexers
@pytest.mark.parametrize("kind", ["deepseek_v4", "qwen4_text"])
def test_a_model_that_transformers_cannot_pack_is_checked_on_a_packed_row(fresh_ranks, tmp_path, kind):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    ((code, output),) = fresh_ranks(1, run_command, tmp_path, "--shrink")
    assert (code, output.count(" exact ")) == (EXACT, 3), output


def test_a_planted_fault_is_found(fresh_ranks, tmp_path):
    ((code, output),) = fresh_ranks(1, run_command, save_tiny_model(tmp_path), fault=1.0001)
    assert code == MISMATCH, output
    assert output.count("MISMATCH") == 3


@pytest.mark.slow
def test_the_command_spawns_its_ranks(tmp_path):
    code, output = run_python("-m", "ringspan", "verify", save_tiny_model(tmp_path))
    assert (code, output.count(" exact ")) == (EXACT, 3), output


def test_a_folder_without_a_config_cannot_be_checked(tmp_path, capsys):
    assert main(["verify", str(tmp_path)]) == FAILED
    assert "cannot read the config" in capsys.readouterr().err
