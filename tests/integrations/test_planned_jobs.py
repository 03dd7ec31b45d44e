"""What `ringspan plan` wrote, started by the very command that it printed."""

import json
import os
import shlex
import sys

import pytest
import torch
from safetensors.torch import load_file

from ringspan.__main__ import main
from tests.integrations import script
from tests.integrations.common import samples
from tests.integrations.test_launchers import run_script
from tests.support.files import TEXTS, free_port, run_python, save_tiny_model
from tests.support.models import assert_same

pytestmark = pytest.mark.slow
# So little memory that even a tiny model needs the options.
CRAMPED = "--seq-len 1M --gpus 2 --memory 2 --json"


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "my model")


def planned(model, capsys, request, *more):
    capsys.readouterr()
    assert main(["plan", str(model), *request.split(), *map(str, more)]) == 0
    return json.loads(capsys.readouterr().out)


def start(command, *more, monkeypatch):
    """In a shell, with accelerate kept on loopback and on a port of its own, as `ringspan pretrain` is."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    address = f"accelerate launch --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    line = f"{command.replace('accelerate launch', address, 1)} {shlex.join(map(str, more))}"
    code, output = run_python("-c", "import os, sys; os.execlp('sh', 'sh', '-c', sys.argv[1])", line)
    assert code == 0, output
    return output


@pytest.mark.parametrize(
    ("request_", "file"),
    [
        (CRAMPED, "my fsdp.yaml"),
        (f"{CRAMPED} --zero 2", "my zero.json"),
        (f"{CRAMPED} --deepspeed", "my zero.json"),
        ("--seq-len 1M --gpus 4 --cp 2 --rows 1 --json", "my fsdp.yaml"),
    ],
    ids=["fsdp", "zero2", "zero3", "tp"],
)
def test_an_unedited_script_trains(reference, model, tmp_path, capsys, monkeypatch, request_, file):
    report = planned(model, capsys, request_, "--output", tmp_path / file, "--script", script.__file__)
    assert "tile_tokens" in report["options"] or report["mesh"]["tp"] == 2
    torch.save(samples(8, length=30), tmp_path / "data.pt")
    settings = "--use_cpu --optim sgd --learning_rate 1 --max_steps 2 --per_device_train_batch_size 1 --disable_tqdm 1"
    arguments = [str(model), str(tmp_path / "data.pt"), *settings.split(), "--save_strategy", "no"]

    output = start(report["command"], *arguments, "--output_dir", tmp_path / "out", monkeypatch=monkeypatch)
    assert f"ringspan: dp=1 cp=2 tp={report['mesh'].get('tp', 1)}" in output
    before = load_file(model / "model.safetensors")
    trained, expected = (
        {name: x.float() - before[name] for name, x in load_file(folder / "model.safetensors").items() if x.ndim > 1}
        for folder in (tmp_path / "out", reference(1, run_script, arguments))
    )
    assert_same(trained, expected, 0.05)  # the job is in bf16, and the reference in fp32


def test_a_pretraining_config_trains(model, tmp_path, capsys, monkeypatch):
    (corpus := tmp_path / "my: corpus.jsonl").write_text("".join(json.dumps({"body": x}) + "\n" for x in TEXTS[:6]))
    request = "--seq-len 256 --gpus 2 --rows 4 --pretrain --json --field body --docs"
    report = planned(model, capsys, request, corpus, "--output", tmp_path / "my run.yaml")
    start(report["command"], "steps=2", "validation_tokens=1024", f"output={tmp_path / 'out'}", monkeypatch=monkeypatch)
    assert load_file(tmp_path / "out/model/model.safetensors").keys() == load_file(model / "model.safetensors").keys()
