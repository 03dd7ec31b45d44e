"""What `enable` changes in ms-swift. Its trainers are Trainers, but they load data and size batches by the rank."""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import plain_method, swapped
from ringspan_patches.integrations.accelerate.replicas import current_ring, current_ring_or_pool
from ringspan_patches.integrations.deepspeed.flag import join_switches
from ringspan_patches.integrations.patching import Function, Patch
from ringspan_patches.integrations.ring import all_options
from ringspan_patches.integrations.trainer.arguments import cp_size
from ringspan_patches.integrations.trainer.trainer import seed_and_sample_by_replica

_CHECKED_TRAINERS = "Seq2SeqTrainer", "DPOTrainer"
# They copy a tensor, or change its device or dtype. Undeclared, they would cost the fast path and all pooling.
_PER_TOKEN = {
    "swift.tuners.peft": {"keep_device_forward"},  # the forward of each LoRA matrix
    "swift.model.patcher": {"_clone_hook", "_device_hook", "_float_dtype_hook", "_output_to_input_device_hook"},
}


def set_up_or_refuse(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    from transformers import TrainingArguments

    for given in (*args, *kwargs.values()):
        if isinstance(given, TrainingArguments) and cp_size(given) > 1 and (reason := _refusal(trainer, given)):
            raise UnsupportedError(f"ms-swift's {type(trainer).__name__} cannot run on a ring of fixed size: {reason}")
    plain(trainer, *args, **kwargs)
    if current_ring_or_pool() is None:
        return
    if trainer.template.sequence_parallel_size > 1:
        raise UnsupportedError(
            "ms-swift's sequence_parallel_size cannot be combined with ringspan, because both split the sequences. "
            "Leave --sequence_parallel_size out."
        )
    _declare_its_code(trainer.model)


def _declare_its_code(model: nn.Module) -> None:
    from ringspan_patches.model.registry import declare

    functions = set()
    for module in model.modules():
        for code in plain_method(module), *module._forward_hooks.values():
            if inspect.isfunction(function := getattr(code, "__func__", code)):
                functions.add(function)
    for function in functions:
        if function.__name__ in _PER_TOKEN.get(function.__module__, ()):
            declare(function)


def _refusal(trainer: Any, args: Any) -> str | None:
    stock = next(base for base in type(trainer).__mro__ if base.__module__.startswith("swift."))
    if stock.__name__ not in _CHECKED_TRAINERS:
        return 'only its SFT and DPO have been checked against one. Use cp="dynamic", which leaves its batches alone.'
    for name in "predict_with_generate", "eval_use_evalscope":
        if getattr(args, name, False):
            return f"--{name} generates, and collects the answers, by the rank. Evaluate the checkpoint afterwards."
    return None


# Batches


def accumulate_by_replica(plain: Function, args: Any) -> None:
    size = cp_size(args)
    if isinstance(args.deepspeed, dict):  # transformers has not read it yet
        size = join_switches(args.deepspeed, size).size
    with _rings_as_ranks("swift.trainers.arguments", size):
        plain(args)


def count_steps_by_replica(plain: Function, args: Any, *more: Any, **kwargs: Any) -> int:
    with _rings_as_ranks("swift.trainers.utils", cp_size(args)):
        return plain(args, *more, **kwargs)


@contextmanager
def _rings_as_ranks(module_name: str, size: int) -> Iterator[None]:
    module: Any = sys.modules[module_name]
    rank, local_rank, world_size, local_world_size = module.get_dist_setting()
    setting = rank // size, local_rank, math.ceil(world_size / size), local_world_size
    with swapped(module, "get_dist_setting", lambda: setting):
        yield


def replica(plain: Function, sampler: Any) -> int:
    return ring.peers.rank if (ring := current_ring()) else plain(sampler)


def replicas(plain: Function, sampler: Any) -> int:
    return ring.peers.size if (ring := current_ring()) else plain(sampler)


def one_rank_of_each_ring(plain: Function, dispatcher: Any) -> dist.ProcessGroup:
    return ring.peers.group if (ring := current_ring()) else plain(dispatcher)


def share_batches(plain: Function, loader: Any) -> Iterator[Any]:
    from swift.utils import to_device

    if (ring := current_ring()) is None:
        yield from plain(loader)
        return
    batches = ring.same_batches(plain(loader))
    while True:
        with swapped(loader, "device", None):  # they are compared on the host, where that waits for no GPU
            batch = next(batches, None)
        if batch is None:
            return
        yield to_device(batch, loader.device) if loader.device else batch


# Logits


def compute_loss_on_sharded_logits(
    plain: Function, trainer: Any, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
) -> Any:
    """A subclass that asks for the outputs, and a loss function from a plugin, may expect plain tensors."""
    with _read_by_swift(trainer, not return_outputs and trainer.compute_loss_func is None):
        return plain(trainer, model, inputs, return_outputs, *args, **kwargs)


def evaluate_on_sharded_logits(
    plain: Function, trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    with _read_by_swift(trainer, prediction_loss_only and trainer.compute_loss_func is None):
        return plain(trainer, model, inputs, prediction_loss_only, *args, **kwargs)


def score_sharded_logits(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with _read_by_swift(trainer):
        return plain(trainer, *args, **kwargs)


@contextmanager
def _read_by_swift(trainer: Any, stays_inside: bool = True) -> Iterator[None]:
    """ms-swift reads logits only where there is a label, so they may stay sharded, and the padding may be skipped.

    A subclass of the user's might read more, and the user's own options go first.
    """
    with ExitStack() as stack:
        if stays_inside and current_ring_or_pool() and type(trainer).__module__.startswith("swift."):
            changes: dict[str, Any] = {"skip_padding": all_options({}).get("skip_padding", True)}
            for model in trainer.model, getattr(trainer, "ref_model", None):
                if on_ring := getattr(model, "_ringspan", None):
                    # Liger's kernels read raw memory.
                    if current_ring() and on_ring.options.outputs == "auto" and not trainer.args.use_liger_kernel:
                        changes["outputs"] = "sharded"
                    stack.enter_context(on_ring.called_with(options=replace(on_ring.options, **changes)))
        yield


PATCHES = [
    Patch(
        "swift.trainers.mixin:SwiftMixin.__init__",
        set_up_or_refuse,
        "Most of its trainers and its own sequence parallelism count ranks.",
        with_overrides=True,
    ),
    Patch(
        "swift.trainers.arguments:TrainArgumentsMixin.__post_init__",
        accumulate_by_replica,
        "The default accumulation makes a global batch of 16, as if every rank had a batch of its own.",
        needs=("get_dist_setting",),
    ),
    Patch(
        "swift.trainers.utils:calculate_max_steps",
        count_steps_by_replica,
        "GaLore's schedule takes its length from the number of ranks.",
        parameters=("args",),
        needs=("get_dist_setting",),
        with_aliases=True,
    ),
    Patch(
        "swift.trainers.mixin:DataLoaderMixin.get_train_dataloader",
        seed_and_sample_by_replica,
        "The seeds of loader workers go by the number of the process.",
    ),
    Patch("swift.dataloader.shard:BatchSamplerShard.rank", replica, "Samples are shared out among the rings."),
    Patch("swift.dataloader.shard:BatchSamplerShard.world_size", replicas, "Samples are shared out among the rings."),
    Patch(
        "swift.dataloader.dispatcher:DataLoaderDispatcher.group",
        one_rank_of_each_ring,
        "A stream's batches are shared out among the rings.",
    ),
    *(
        Patch(
            f"swift.dataloader.{loader}.__iter__",
            share_batches,
            "Templates and datasets may draw at random, so a ring gets its first rank's batches.",
            needs=("to_device",),
        )
        for loader in ("shard:DataLoaderShard", "dispatcher:DataLoaderDispatcher")
    ),
    Patch(
        "swift.trainers.seq2seq_trainer:Seq2SeqTrainer.compute_loss",
        compute_loss_on_sharded_logits,
        "Its token_acc reads the logits in every step, and needs no full ones.",
        parameters=("model", "inputs", "return_outputs"),
    ),
    Patch(
        "swift.trainers.seq2seq_trainer:Seq2SeqTrainer.prediction_step",
        evaluate_on_sharded_logits,
        "An evaluation that wants only the loss and token_acc needs no full logits.",
        parameters=("model", "inputs", "prediction_loss_only"),
    ),
    Patch(
        "swift.rlhf_trainers.dpo_trainer:DPOTrainer.concatenated_forward",
        score_sharded_logits,
        "It reduces the logits to a few numbers for each token.",
    ),
]
