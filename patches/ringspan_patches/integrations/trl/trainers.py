"""What all of TRL's trainers need. It is applied to their base class, so new trainers and subclasses get it too."""

from functools import partial
from typing import Any

from torch import nn

from ringspan.errors import UnsupportedError
from ringspan_patches.integrations.accelerate.replicas import current_ring, current_ring_or_pool, without_cp
from ringspan_patches.integrations.patching import Function, wrap_method
from ringspan_patches.integrations.trainer.arguments import cp_size
from ringspan_patches.integrations.trainer.trainer import seed_and_sample_by_replica
from ringspan_patches.integrations.trl.generation import keep_in_step

_LOADERS = "get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"

# By the name that TRL gives a trainer, and which its subclasses inherit.
_ASYNCHRONOUS = {
    "AsyncGRPO": "it packs rollouts into prefix trees for an attention function of its own, which the ring would "
    "replace. Use GRPOTrainer, whose shared prompts the ring finds by itself.",
    "AsyncDistillation": "its main process packs one sequence for each rank, from a queue of rollouts, and ringspan "
    "has not been checked against that. Use DistillationTrainer.",
}


def set_up_by_replica(plain: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Run a TRL trainer's `__init__` with each ring counted as one process, or refuse its settings."""
    from transformers import TrainingArguments

    for given in (*args, *kwargs.values()):
        if isinstance(given, TrainingArguments) and cp_size(given) > 1 and (reason := _refusal(trainer, given)):
            raise UnsupportedError(f"{type(trainer).__name__} cannot run on the ring: {reason}")
    with without_cp():
        plain(trainer, *args, **kwargs)
    if current_ring() and _LOADERS[0] not in vars(trainer):  # the innermost class returns first
        for name in _LOADERS:
            wrap_method(trainer, name, partial(_load_by_replica, trainer))
        keep_in_step(trainer)


def _refusal(trainer: Any, args: Any) -> str | None:
    if trainer._name == "Online DPO" and args.use_vllm and args.vllm_mode == "colocate":
        return 'it starts its own vLLM engines, and would give a ring\'s engines one rank. Set vllm_mode="server".'
    return _ASYNCHRONOUS.get(trainer._name)


def _load_by_replica(trainer: Any, method: Function, *args: Any, **kwargs: Any) -> Any:
    return seed_and_sample_by_replica(lambda _: method(*args, **kwargs), trainer)


def add_local_head(plain: Function, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Put a policy or reference model on the ring, with a fused head that runs on each rank's tokens."""
    if (ring := current_ring_or_pool()) is None:
        return plain(model, *args, **kwargs)
    from ringspan_patches.integrations.trl.fused_head import add_head_for_local_tokens

    ring.attach(model)
    add_head_for_local_tokens(model, partial(plain, model, *args, **kwargs))


def redirect_past_the_ring(
    plain: Function,
    redirection: Any,
    wrapper_module: nn.Module,
    original_module: nn.Module,
    method: Function,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """TRL calls `method` in place of the model's forward, so that DDP, FSDP and ZeRO run their hooks around it.

    That call is no step on the ring. Each call of the model or its decoder that `method` makes is one.
    """
    from ringspan_patches.model.on_ring import Unsharded, ring_of

    if (on_ring := ring_of(original_module)) is None:  # PEFT's wrapper too, whose forward ringspan leaves alone
        return plain(redirection, wrapper_module, original_module, method, *args, **kwargs)
    outside = on_ring.running

    def back_on_the_ring(*args: Any, **kwargs: Any) -> Any:
        with on_ring.run(outside):
            return method(*args, **kwargs)

    with on_ring.run(Unsharded()):
        return plain(redirection, wrapper_module, original_module, back_on_the_ring, *args, **kwargs)
