"""The training loops. In each, all contenders have the same data-parallel wrapper, clipping and optimizer.

A loop calls `end_step` after each step, with a function that gathers that step's gradients.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import deepspeed
import torch
from accelerate import ParallelismConfig
from datasets import Dataset
from deepspeed.utils import safe_get_full_optimizer_state
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedTokenizerFast, PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer

import ringspan
from benchmarks.training.contenders import Contender
from benchmarks.training.workloads import RANKS, Batch, Gradients, Workload, count_targets

EndStep = Callable[[Callable[[], Gradients]], None]
MAX_NORM = 1e6  # all do the work of clipping, but it never rescales, which would hide a wrong factor
TRAINING_ARGUMENTS = {
    "output_dir": ".",
    "use_cpu": True,
    "bf16": False,
    "ddp_find_unused_parameters": False,
    "max_grad_norm": MAX_NORM,
    "per_device_train_batch_size": 1,  # a sample is the number of a ready batch
    "train_sampling_strategy": "sequential",
    "remove_unused_columns": False,
    "dataloader_pin_memory": False,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def with_parallelize(contender: Contender, workload: Workload, end_step: EndStep) -> None:
    """A plain loop under FSDP2."""
    model = workload.model()
    if contender.install:
        contender.install(model, workload)
        mesh = init_device_mesh("cpu", (RANKS,))
        for unit in *model.model.layers, model:
            fully_shard(unit, mesh=mesh)
    else:
        ringspan.parallelize(model, ringspan.init_mesh(cp=RANKS))
    optimizer = _optimizer(model)
    for batch in _batches_for_a_loop(contender, workload):
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        end_step(partial(_last_gradients, model, optimizer))


def with_deepspeed(contender: Contender, workload: Workload, end_step: EndStep) -> None:
    """DeepSpeed's engine, under ZeRO-2."""
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": workload.sequences,
        "gradient_clipping": MAX_NORM,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6},
    }
    deepspeed.init_distributed("gloo")
    model = workload.model()
    if contender.install:
        contender.install(model, workload)
    else:
        ringspan.enable()
        config["context_parallel"] = {"size": RANKS}
    engine, *_ = deepspeed.initialize(model=model, optimizer=_optimizer(model), config=config)
    for batch in _batches_for_a_loop(contender, workload):
        engine.backward(engine(**batch).loss)
        engine.step()
        end_step(lambda: {name: safe_get_full_optimizer_state(x, "exp_avg") for name, x in model.named_parameters()})


def with_trainer(contender: Contender, workload: Workload, end_step: EndStep) -> None:
    """transformers' Trainer, under DDP."""
    _train(Trainer, TrainingArguments, contender, workload, end_step)


def with_trl(contender: Contender, workload: Workload, end_step: EndStep) -> None:
    """TRL's SFTTrainer, under DDP."""
    unused_tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"end": 0})), eos_token="end")
    config = partial(SFTConfig, dataset_kwargs={"skip_prepare_dataset": True})
    _train(partial(SFTTrainer, processing_class=unused_tokenizer), config, contender, workload, end_step)


def _train(make_trainer: Any, make_arguments: Any, contender: Contender, workload: Workload, end_step: EndStep) -> None:
    if not contender.install:
        ringspan.enable()
    arguments = make_arguments(
        parallelism_config=None if contender.install else ParallelismConfig(cp_size=RANKS),
        gradient_checkpointing=workload.kind == "checkpointed",
        average_tokens_across_devices=False,  # there is one replica
        **TRAINING_ARGUMENTS,
    )
    copies = RANKS if contender.install else 1  # Trainer takes a peer's ranks for replicas, and deals samples to them
    model, batches = workload.model(), [batch for batch in workload.batches() for _ in range(copies)]
    trainer = trainer_on(batches, make_trainer, model, arguments, end_step)
    if contender.install:
        contender.install(model, workload)
        trainer.get_cp_size = lambda: RANKS  # it divides the number of targets by this
    trainer.train()


def trainer_on(batches: list[Batch], make_trainer: Any, model: nn.Module, arguments: Any, end_step: EndStep) -> Any:
    """It deals the batches to its replicas, in their order."""
    trainer = make_trainer(
        model,
        arguments,
        data_collator=lambda samples: dict(batches[samples[0]["number"]]),
        train_dataset=Dataset.from_dict({"number": list(range(len(batches)))}),
        optimizers=(optimizer := _optimizer(model), None),
        callbacks=[_AfterEachStep(partial(end_step, partial(_last_gradients, model, optimizer)))],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


class _AfterEachStep(TrainerCallback):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._call()


def _batches_for_a_loop(contender: Contender, workload: Workload) -> list[Batch]:
    shares = RANKS if contender.install else 1  # of the loss: ringspan gives every rank the whole batch's
    return [each | {"num_items_in_batch": torch.tensor(count_targets(each) // shares)} for each in workload.batches()]


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """It does all of AdamW's work, but the weights stay, and its first moment is the last gradient that it got."""
    return torch.optim.AdamW(model.parameters(), lr=0.0, betas=(0.0, 0.999))


def _last_gradients(model: nn.Module, optimizer: torch.optim.Optimizer) -> Gradients:
    moments = {name: optimizer.state[weight]["exp_avg"] for name, weight in model.named_parameters()}
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in moments.items()}


INTERFACES = {"parallelize": with_parallelize, "trainer": with_trainer, "trl": with_trl, "deepspeed": with_deepspeed}
