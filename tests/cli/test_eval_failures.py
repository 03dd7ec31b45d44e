"""`ringspan eval`: bad input ends it at once, and its results outlive a failure."""

import os
import signal
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

import ringspan
from ringspan.cli import launcher
from ringspan.cli.evaluate import command, measure
from ringspan.training import Documents
from tests.cli import eval_common
from tests.cli.eval_common import ONE_NEEDLE, report_in, run_command, save_model, sentencepiece
from tests.support.breadth import slow
from tests.support.files import save_tiny_model

FAILED, REFUSED = 2, 3  # the documented exit codes

model, data = eval_common.model, eval_common.data  # fixtures


def running_out_of_memory(how):
    """On the last rank only, in the middle of the longer needle's forward."""
    score = measure._score_needle

    def fail(hidden):
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        torch.empty(2**60, dtype=torch.uint8)

    def score_until_too_long(model, needle, device):
        if needle.length > 256 and dist.get_rank() == dist.get_world_size() - 1:
            model.model.layers[1].mlp.forward = ringspan.declare(fail)
        return score(model, needle, device)

    return patch.object(measure, "_score_needle", score_until_too_long)


def run_out_of_memory(how, *arguments, ranks_of_its_own=False):
    with running_out_of_memory(how), patch.dict(os.environ):
        if not ranks_of_its_own:
            return run_command(*arguments)
        del os.environ["RANK"]
        dist.destroy_process_group()
        with patch.object(launcher, "START_METHOD", "fork"):  # forks inherit the fault
            result = run_command(*arguments, draws=True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return result


@pytest.mark.parametrize(("how", "own"), [("allocation", False), slow("allocation", True), slow("killed", True)])
def test_results_outlive_a_length_that_does_not_fit(ranks, fresh_ranks, model, tmp_path, how, own):
    arguments = model, *ONE_NEEDLE, "--lengths", 512, 256, "--output", tmp_path
    ((code, _, errors),) = (fresh_ranks if own else ranks)(1, run_out_of_memory, how, *arguments, ranks_of_its_own=own)
    assert code == FAILED and "of memory" in errors and "shorter --lengths" in errors, errors
    report = report_in(tmp_path)
    assert not report["complete"] and [cell["length"] for cell in report["models"][0]["needles"]] == [256]
    assert "did not finish" in (tmp_path / "eval.txt").read_text()
    assert (tmp_path / "eval.png").exists() == own


def test_a_second_model_is_refused_before_the_first_is_measured(ranks, model, tmp_path):
    arguments = model, save_model(tmp_path, "opt", layerdrop=0.1), *ONE_NEEDLE, "--output", tmp_path
    for code, table, errors in ranks(2, run_command, *arguments):
        assert code == REFUSED and f"refused. {tmp_path}" in errors and not table, errors
    assert not (tmp_path / "eval.json").exists()


def test_what_only_one_rank_sees_ends_all(ranks, model, data):
    for code, _, errors in ranks(2, run_command, model, *ONE_NEEDLE, "--output", data / "folder"):
        assert code == FAILED and "Name another folder with --output" in errors


@pytest.mark.slow
def test_pickled_weights_are_not_read(ranks, tmp_path):
    (save_tiny_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    for code, _, errors in ranks(2, run_command, tmp_path, *ONE_NEEDLE, "--output", tmp_path):
        assert code == FAILED and "pickled weights are not read" in errors


@pytest.fixture(scope="module")
def bad_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "empty.txt").write_text(" \n")
    (folder / "half.jsonl").write_text('{"text": "a \\ud83d b"}\n')
    Documents.write(folder / "tokens", [[5, 300, 7]])
    save_model(folder / "gpt2", "gpt2")
    save_model(folder / "pieces", tokenizer=sentencepiece("{{ raise_exception('no turns') }}"))
    AutoConfig.for_model("t5").save_pretrained(folder / "t5")
    AutoConfig.for_model("llama", quantization_config={"quant_method": "fp8"}).save_pretrained(folder / "fp8")
    (folder / "table.csv").write_text("id,body\n1,It rains.\n")
    (folder / "chat.jsonl").write_text('{"text": [{"role": "user", "content": "Hi"}]}')
    Documents.write(folder / "masked", [[5, 6]], masks=[[False, True]])
    (folder / "adapter").mkdir()
    (folder / "adapter/adapter_config.json").write_text("{}")
    (folder / "remote").mkdir()
    (folder / "remote/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    return folder


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("MODEL --data missing.txt", FAILED, "There is no data at missing.txt"),
        ("MODEL --data empty.txt", FAILED, "has no document"),
        ("MODEL --data half.jsonl", FAILED, "which is not a valid character"),
        ("MODEL --data table.csv", FAILED, "has no column 'text'"),
        ("MODEL --data table.csv --format jsonl", FAILED, "table.csv, line 1"),
        ("MODEL --data chat.jsonl", FAILED, "holds messages"),
        ("MODEL --data masked", FAILED, "holds chat data"),
        ("MODEL --data t5", FAILED, "no file that ends in .txt"),
        ("MODEL --lengths 256,512", FAILED, "takes no commas"),
        ("adapter", FAILED, "only an adapter"),
        ("MODEL --data tokens", FAILED, "has token 300"),
        ("MODEL pieces --data tokens", FAILED, "Give the text as --data"),
        ("MODEL --lengths 50", FAILED, "Ask for --lengths above that"),
        ("MODEL --lengths long", FAILED, "is not a length"),
        ("MODEL --depths 101", FAILED, "from 0 to 100"),
        ("MODEL --needles 0", FAILED, "nothing to measure"),
        ("MODEL --cp 1000", FAILED, "--cp is 1000"),
        ("MODEL --output empty.txt", FAILED, "Cannot write to the folder"),
        ("gpt2 --lengths 512", FAILED, "learned only 512 positions"),
        ("pieces", FAILED, "--no-chat-template"),
        ("./tokens", FAILED, "Cannot read the config"),
        ("remote", FAILED, "--trust-remote-code"),
        ("t5", REFUSED, "encoder-decoder"),
        ("fp8", REFUSED, "quantized"),
    ],
)
def test_bad_input_starts_no_rank(model, bad_files, monkeypatch, arguments, code, message):
    monkeypatch.chdir(bad_files)
    monkeypatch.setattr(command, "run_on_own_ranks", lambda *_: pytest.fail("ranks were started"))
    monkeypatch.setattr(command, "quiet_transformers", lambda: None)  # later tests read its warnings
    found, _, errors = run_command(*ONE_NEEDLE, *(model if word == "MODEL" else word for word in arguments.split()))
    assert found == code and message in errors, errors
