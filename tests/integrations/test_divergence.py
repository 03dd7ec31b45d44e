"""`StopOnDivergence` in the stock trainers."""

import json
import runpy
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments

from ringspan.nn.weights import local_part
from ringspan.training import StopOnDivergence
from tests.integrations.common import BACKENDS, collate, samples, trainer_arguments
from tests.support.breadth import slow
from tests.support.files import ROOT, save_tiny_model
from tests.support.models import tiny_model


class OverflowOnRank1(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2 and dist.get_rank() == 1:
            weight = list(model.parameters())[-1]
            local_part(getattr(weight, "ds_tensor", weight)).view(-1)[0] = torch.inf


def train_until_overflow(folder, backend):
    model = tiny_model()  # before ZeRO-3 is on
    args = TrainingArguments(**trainer_arguments(folder, backend, 2, save_strategy="steps", save_steps=1))
    trainer = Trainer(model, args, collate, samples(24), callbacks=[OverflowOnRank1(), StopOnDivergence()])
    with pytest.raises(ValueError, match=r"at step 2, .*lm_head.weight is not finite"):
        trainer.train()
    return [path.name for path in folder.glob("checkpoint-*")]


@pytest.mark.parametrize("backend", [each if each == "zero3" else slow(each) for each in BACKENDS])
def test_a_trainer_stops_before_its_own_save(job, backend):
    assert job(2, train_until_overflow, backend) == ["checkpoint-1"]


def run_example(folder, example, *arguments):
    settings = "--use_cpu --bf16 false --learning_rate 1e30 --max_steps 9 --save_steps 1 --weight_decay 1e3"
    sys.argv = [example, *map(str, (folder / "model", *arguments, *settings.split(), "--output_dir", folder / "out"))]
    with pytest.raises(ValueError, match="The training has diverged"):
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize("example", ["dpo.py", "grpo.py"])
def test_trl_examples_save_only_finite_weights(job, tmp_path, example):
    save_tiny_model(tmp_path / "model")
    (pairs := tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "Well?", "chosen": " yes", "rejected": " no"}))
    job(1, run_example, example, *([pairs] if example == "dpo.py" else ["--rooms", 2]), folder=tmp_path)
    assert not (tmp_path / "out/model.safetensors").exists()
    for file in (tmp_path / "out").rglob("*.safetensors"):
        assert all(weight.isfinite().all() for weight in load_file(file).values())
