"""examples/finetune.py, and a real model's loss curve."""

import json
import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringspan
from ringspan.training import Documents, PackedRows
from tests.support.files import ROOT, TEXTS, free_port, run_python, save_tiny_model


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("a model"))


@pytest.mark.slow
def test_accelerate_launch_trains_and_saves_a_plain_model(model_folder, tmp_path):
    data = tmp_path / "my [data].jsonl"
    data.write_text("\n".join(json.dumps({"text": text[:400]}) for text in TEXTS))
    code, output = run_python(
        *(
            "-m",
            "accelerate.commands.launch",
            "--config_file",
            "configs/torch.yaml",
            "--main_process_port",
            free_port(),
        ),
        *("examples/finetune.py", model_folder, data, "--seq-len", 301, "--steps", 8, "--lr", 0.01, "--checkpointing"),
        *("--held-out", 1, "--output", tmp_path / "out"),
    )
    assert code == 0, output
    assert "1 x 2 (dp x cp)" in output
    assert len(re.findall(r"step \d/8  loss [\d.]+  [\d,]+ tokens/s.*  peak memory", output)) == 8
    before, after = map(float, re.findall(r"held-out loss \w+: ([\d.]+)", output))
    assert after < before - 0.5

    rows = PackedRows.from_file(data, AutoTokenizer.from_pretrained(tmp_path / "out"), 301)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    loss = saved(**rows.batch(torch.tensor([-1]), "cpu"), use_cache=False).loss
    assert loss.item() == pytest.approx(after, abs=1e-4)


def printed_losses(*arguments):
    sys.argv = ["finetune.py", *map(str, arguments)]
    with patch("torch.distributed.destroy_process_group"), redirect_stdout(StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    return [float(loss) for loss in re.findall(r"loss(?: \w+:)? ([\d.]+)", printed.getvalue())]


@pytest.mark.slow
def test_all_targets_of_chat_data_weigh_the_same_on_any_mesh(ranks, model_folder, tmp_path):
    rows = [list(text.encode()[:32]) for text in TEXTS if len(text) > 32][:12]
    masks = ([place >= (30, 2, 24)[number % 3] for place in range(32)] for number in range(12))
    data = Documents.write(tmp_path / "chats", rows, masks=masks).folder
    common = model_folder, data, "--seq-len", 32, "--steps", 3, "--lr", 0.01, "--held-out", 2, "--output", tmp_path
    (alone,) = ranks(1, printed_losses, *common, "--rows", 2)
    replicas, _ = ranks(2, printed_losses, *common, "--rows", 1, "--cp", 1)
    assert len(alone) == 5 and replicas == pytest.approx(alone, abs=2e-4)


def check_errors(model, folder):
    (folder / "short.txt").write_text("Too short.")
    for arguments, message in [
        ((folder / "no-model", folder / "short.txt"), "Cannot load the model .*no-model"),
        ((model, folder / "none.txt"), "no data at .*none.txt"),
        ((model, folder / "short.txt"), "too few for one sequence of 2048"),
        ((model, folder / "short.txt", "--cp", 3), "does not divide the world size, 2"),
    ]:
        sys.argv = ["finetune.py", *map(str, arguments)]
        with pytest.raises(SystemExit, match=message):
            runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
        torch.distributed.barrier()


def test_bad_input_is_a_short_error_on_every_rank(ranks, model_folder, tmp_path):
    ranks(2, check_errors, model_folder, tmp_path)


@pytest.fixture
def smollm2(monkeypatch):
    """The suite's only download."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    try:
        return huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"the Hugging Face hub does not serve SmolLM2 here: {error}")


def loss_curve(name, parallel):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    if parallel:
        ringspan.parallelize(model, ringspan.init_mesh(cp=2))
    tokens = AutoTokenizer.from_pretrained(name)(TEXTS[1], return_tensors="pt").input_ids[0]
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for ids in tokens[: 3 * 53].view(3, 1, 53):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_smollm2_follows_the_loss_curve_of_one_process(fresh_ranks, smollm2):
    (expected,) = fresh_ranks(1, loss_curve, smollm2, False)
    assert fresh_ranks(2, loss_curve, smollm2, True) == [pytest.approx(expected, rel=1e-5)] * 2
