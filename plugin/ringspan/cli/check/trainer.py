"""Trainer with `ringspan.enable()` and cp_size, in bf16: a step's loss and every gradient."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate import ParallelismConfig
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import ringspan
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.reference import Outcome, gradients, judge, make_batch, small_llama
from ringspan.cli.check.results import Check, Result
from ringspan_patches.model.on_ring import ring_of


class _KeepOutcome(TrainerCallback):
    """A callback that records the last step's loss and gradients."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self.outcome: Outcome = {}

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.outcome = gradients(self.model)

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            self.outcome["loss"] = torch.tensor(logs["loss"], device=self.device)


def check_trainer(name: str, job: CheckJob, fsdp: bool) -> Iterator[Result]:
    ringspan.enable()
    arguments, model, batch = _arguments(job, fsdp), small_llama(job), make_batch(job, packed=True)
    row, keeper = {key: values[0].cpu() for key, values in batch.items()}, _KeepOutcome(model, job.device)
    trainer = Trainer(model, arguments, train_dataset=[row] * job.ranks, callbacks=[keeper])
    trainer.remove_callback(PrinterCallback)
    if fsdp:  # accelerate 1.15 has FSDP round the model's outputs to bf16, which would count as an error in the loss
        plugin = trainer.accelerator.state.fsdp_plugin
        plugin.mixed_precision_policy = replace(plugin.mixed_precision_policy, output_dtype=None)
    trainer.train()
    if ring_of(model) is None:  # plain data parallelism on equal rows would give the right gradients too
        yield Result(name, "failed", "cp_size did not put the model on the ring")
    else:
        yield judge(name, keeper.outcome, small_llama(job), batch, autocast=not fsdp)


def _arguments(job: CheckJob, fsdp: bool) -> Any:
    sharding = {"fsdp": True, "fsdp_config": {"version": 2}} if fsdp else {}
    return TrainingArguments(
        output_dir=str(job.folder / "trainer"),
        parallelism_config=ParallelismConfig(cp_size=job.ranks),
        use_cpu=not job.gpus,
        bf16=True,
        per_device_train_batch_size=1,
        max_steps=2,  # DDP rebuilds its buckets after the first
        learning_rate=0.0,  # so that the second step still has the untouched model's weights
        max_grad_norm=0.0,  # clipping would hide a wrong scale
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=bool(job.gpus),
        **sharding,
    )


CHECKS = [
    Check("Trainer, FSDP2", partial(check_trainer, fsdp=True)),
    Check("Trainer, DDP", partial(check_trainer, fsdp=False)),
]
