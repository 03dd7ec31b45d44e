"""Tensor parallelism beside the ring, through the flags, against one process."""

import pytest
import torch.distributed as dist
from accelerate import ParallelismConfig
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import ringspan
from tests.integrations.common import (
    assert_same_outcome,
    auto_config,
    collate,
    outcome,
    samples,
    trainer_arguments,
    watch_tokens,
)
from tests.parallel.training import with_lora
from tests.support.breadth import slow
from tests.support.models import tiny_model


def train(folder, backend="ddp", size=1, lora=False):
    """With cp and tp both `size`."""
    arguments = trainer_arguments(
        folder, backend, size, per_device_train_batch_size=4 * size**2 // dist.get_world_size()
    )
    if backend == "fsdp":
        arguments["parallelism_config"] = ParallelismConfig(cp_size=size, tp_size=size)
        arguments["fsdp_config"] |= {"state_dict_type": "FULL_STATE_DICT"}
    elif backend != "ddp":
        arguments["deepspeed"] = auto_config(int(backend[-1]), size, tensor_parallel={"autotp_size": size})
    plain = tiny_model()
    model = with_lora(plain, modules_to_save=["lm_head"]) if lora else plain
    trainer = Trainer(model, TrainingArguments(**arguments), collate, samples(24))
    seen, widths = watch_tokens(plain), []
    plain.model.layers[0].mlp.act_fn.register_forward_pre_hook(
        ringspan.declare(lambda _, x: widths.append(x[0].shape[-1]))
    )
    trainer.train()
    trainer.save_model()
    dist.barrier()
    saved = load_file(folder / ("adapter_model.safetensors" if lora else "model.safetensors"))
    return outcome(trainer) | {"weights": saved, "shape": (seen[-1], widths[-1])}


@pytest.mark.parametrize(
    ("world", "backend", "lora"),
    [
        slow(4, "fsdp", False),
        slow(4, "fsdp", True),
        (4, "zero2", False),
        slow(8, "fsdp", False),
        slow(8, "zero1", False),
    ],
)
def test_training_equals_one_process(job, reference, world, backend, lora):
    result, expected = job(world, train, backend, 2, lora), reference(1, train, lora=lora)
    assert_same_outcome(result, expected, ignore=("total_flos",))
    assert result["shape"][0] < 0.55 * expected["shape"][0] and result["shape"][1] == expected["shape"][1] // 2
