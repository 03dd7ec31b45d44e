"""The ring's costs in the logs of Trainer and TRL, and a stall under them."""

import io
import time
from contextlib import redirect_stderr
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from ringspan.comm import stalls, timeline, timeouts
from ringspan.training import flops_per_token
from ringspan.training.monitoring import meter
from tests.integrations.common import collate, samples, trainer_arguments
from tests.integrations.trl_common import settings, texts
from tests.support.breadth import slow
from tests.support.models import tiny_model

FIGURES = "tokens_per_second", "tflops", "peak_memory_gib", "balance", "wait_share", "slowest_rank", "slowdown"


class LogsAlone(Trainer):
    def evaluate(self, *args, **kwargs):
        if dist.get_rank() == 0:
            self.log({"loss": 0.0, "own": 1.0})
        return super().evaluate(*args, **kwargs)


def train(folder, backend):
    """Two logs of two steps each, with an evaluation after every step."""
    model, changes = tiny_model(), {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    args = TrainingArguments(**trainer_arguments(folder, backend, 2, **changes))
    trainer = LogsAlone(model, args, collate, samples(32), samples(4))
    trainer.train()
    return trainer.state.log_history


def total(logs, rate):
    return sum(log[f"ringspan/{rate}"] * log["ringspan/seconds"] for log in logs)


@pytest.mark.parametrize("world, backend", [(2, "fsdp"), slow(4, "ddp"), slow(2, "zero3")])
def test_training_logs_count_each_token_once(job, world, backend):
    logs = [log for log in job(world, train, backend) if any(name.startswith("ringspan/") for name in log)]
    assert [log["step"] for log in logs] == [2, 4]
    assert all({"grad_norm", *(f"ringspan/{name}" for name in FIGURES)} <= log.keys() for log in logs)
    positions = torch.cat([torch.arange(len(row["input_ids"])) for row in samples(32)])
    assert total(logs, "tokens_per_second") == pytest.approx(len(positions))
    expected = len(positions) * flops_per_token(tiny_model())(positions)
    assert total(logs, "tflops") * 1e12 * world == pytest.approx(expected)


def upload_after_a_save(folder):
    """Only rank 0's upload moves the clocks, which the ranks share."""

    class Upload(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.is_world_process_zero:
                time.sleep(0.5)  # for the other rank to reach its next wait
                store.add("now", 100)

    changes = {"max_steps": 2, "logging_steps": 2, "save_strategy": "steps", "save_steps": 1}
    args = TrainingArguments(**trainer_arguments(folder, "ddp", 2, **changes))
    trainer = Trainer(tiny_model(), args, collate, samples(32), callbacks=[Upload()])
    store = dist.distributed_c10d._get_default_store()
    clock = SimpleNamespace(perf_counter=lambda: store.add("now", 0))
    with mock.patch.object(timeline, "time", clock), mock.patch.object(meter, "time", clock):
        trainer.train()
    return trainer.state.log_history[0]


@pytest.mark.slow
def test_what_rank_0_does_after_a_save_is_left_out(job):
    log = job(2, upload_after_a_save)
    assert log["ringspan/seconds"] < 1 and log["ringspan/wait_share"] == 0


def train_with_trl(folder, name):
    model = str(folder.parent / "policy")
    if name == "sft":
        args = SFTConfig(**settings(folder, "fsdp", 2, max_steps=1))
        trainer = SFTTrainer(model, args, train_dataset=texts(8, prompt=10, completion=20))
    else:
        args = DPOConfig(**settings(folder, "ddp", 2, max_steps=1))
        trainer = DPOTrainer(model, args=args, train_dataset=texts(8, prompt=10, chosen=20, rejected=20))
    trainer.train()
    return trainer.state.log_history[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_trl_logs_them_too_without_a_reference_models_tokens(job, trl_models, name):
    log = job(2, train_with_trl, name)
    assert total([log], "tokens_per_second") == pytest.approx(log["num_tokens"])


def stall_in_the_loader(folder, backend):
    model, batches = tiny_model(), iter(range(100))

    def stalling(rows):
        if next(batches) == 4:
            timeouts._job().chosen = 4  # for the watcher alone, so that the job goes on
            for _ in range(600 * (dist.get_rank() == 3)):
                if stalls.here.verdict:
                    time.sleep(1)  # for the others to print theirs
                    break
                time.sleep(0.1)
        return collate(rows)

    args = TrainingArguments(**trainer_arguments(folder, backend, 2))
    with redirect_stderr(io.StringIO()) as errors:
        Trainer(model, args, stalling, samples(32)).train()
    return errors.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "zero3"])
def test_a_stalled_loader_in_another_ring_is_named(job, backend):
    assert "Rank 3 did not arrive. Rank 3 is in stalling" in job(4, stall_in_the_loader, backend)
