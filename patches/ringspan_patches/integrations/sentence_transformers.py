"""sentence-transformers. Its trainers are transformers' Trainer, but its losses and evaluators talk to all ranks."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringspan.comm.collectives import all_to_all
from ringspan_patches.integrations.accelerate.replicas import current_ring, current_ring_or_pool, shared_state
from ringspan_patches.integrations.accelerate.state import asked_cp_size
from ringspan_patches.integrations.patching import Function, Patch, StandIn
from ringspan_patches.integrations.trainer.arguments import cp_size


class _AmongReplicas:
    """`torch.distributed`, for a job of one rank from each ring. The other ranks of the rings run the same job."""

    def __getattr__(self, name: str) -> Any:
        function, ring = getattr(dist, name), current_ring()
        if ring is None or name not in ("get_rank", "get_world_size", "all_gather", *_ROOTS):
            return function

        def call(*args: Any, **kwargs: Any) -> Any:
            if root := _ROOTS.get(name):
                kwargs[f"group_{root}"] = kwargs.pop(root)
            return function(*args, group=ring.peers.group, **kwargs)

        return call


_ROOTS = {"scatter_object_list": "src", "gather_object": "dst"}


def gather_each_ring_once(plain: Function, tensor: Tensor, with_grad: bool = False) -> Tensor:
    if (ring := current_ring()) is None or not with_grad:
        return plain(tensor, with_grad)
    # torch's own all-gather with gradients takes no subgroup on gloo.
    return torch.cat(all_to_all([tensor.contiguous()] * ring.peers.size, [tensor.shape] * ring.peers.size, ring.peers))


def settle_the_arguments(plain: Function, args: Any) -> None:
    given, ranks = args.dataloader_drop_last, int(os.environ.get("WORLD_SIZE", 1))
    if asked_cp_size(args.parallelism_config) == ranks > 1:
        args.dataloader_drop_last = True  # or it would announce that it sets this
    plain(args)
    if cp_size(args) == ranks > 1:
        args.dataloader_drop_last = given
    if cp_size(args) > 1 and args.ddp_find_unused_parameters is None:
        # DDP's search misses a cross-encoder's outputs, and then fails. The ring sees to unused weights by itself.
        args.ddp_find_unused_parameters = False


def write_a_card_without_inference(plain: Function, card: Any) -> Any:
    from sentence_transformers.base.model_card import BaseModelCardData

    is_sharded = current_ring_or_pool() and shared_state().get("distributed_type") in ("FSDP", "DEEPSPEED")
    if not (current_ring() or is_sharded):
        return plain(card)
    card.run_usage_snippet = partial(BaseModelCardData.run_usage_snippet, card)  # it only chooses the examples
    try:
        return plain(card)
    finally:
        del card.run_usage_snippet


def save_the_gathered_weights(plain: Function, trainer: Any, output_dir: Any = None, state_dict: Any = None) -> None:
    from ringspan_patches.parallel.export.any_module import saving_from

    if current_ring_or_pool() is None or state_dict is None:
        plain(trainer, output_dir, state_dict)
    elif trainer.args.should_save:
        with saving_from(state_dict, trainer.model):
            plain(trainer, output_dir, state_dict)


PATCHES = [
    Patch(
        "sentence_transformers.util.distributed:dist",
        StandIn(_AmongReplicas()),
        "In-batch negatives and an evaluator's inputs are shared out among rings, not ranks.",
    ),
    Patch(
        "sentence_transformers.util.distributed:all_gather",
        gather_each_ring_once,
        "With gradients, it goes round that name.",
        parameters=("tensor", "with_grad"),
        with_aliases=True,
    ),
    Patch(
        "sentence_transformers.base.training_args:BaseTrainingArguments.__post_init__",
        settle_the_arguments,
        "It drops the last batch of a distributed job, but a single ring is one process.",
    ),
    Patch(
        "sentence_transformers.base.trainer:BaseTrainer._save",
        save_the_gathered_weights,
        "It ignores the state dict that FSDP2 or ZeRO-3 has gathered, and would save the shards.",
        parameters=("output_dir", "state_dict"),
    ),
    Patch(
        "sentence_transformers.base.model_card:BaseModelCardData.to_dict",
        write_a_card_without_inference,
        "Only the main process saves, so it would call the model alone.",
        needs=("BaseModelCardData.run_usage_snippet",),
    ),
]
