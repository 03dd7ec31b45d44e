"""Data, switches and comparisons for the tests of `enable`."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from torch.nn.utils.rnn import pad_sequence

import ringspan
from tests.integrations import preload  # noqa: F401
from tests.support.models import VOCABULARY, assert_same, tiny_model, whole

BACKENDS = ["ddp", "fsdp", "zero0", "zero1", "zero2", "zero3"]
LEARNING_RATE = 0.1


def samples(count, seed=0, length=None):
    """Rows of unequal lengths, with unequal numbers of targets."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        size, prompt = (int(torch.randint(*limits, (), generator=generator)) for limits in ((12, 40), (1, 10)))
        ids = torch.randint(3, VOCABULARY, (length or size,), generator=generator).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def collate(rows):
    def padded(name, value):
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "labels": padded("labels", -100), "attention_mask": (ids != 0).long()}


def crop_at_random(rows):
    end = int(torch.randint(10, 13, ()))
    return collate([{name: values[:end] for name, values in row.items()} for row in rows])


def train_in_one_process(rows, momentum=0.0, decay=1.0, clip=float("inf")):
    """Plain torch: SGD on micro-batches of four rows, two to a step. The logs, and the weights."""
    model, losses, norms = tiny_model(), [], []
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum)
    for start in range(0, len(rows), 4):
        losses.append(model(**collate(rows[start : start + 4])).loss)
        (losses[-1] / 2).backward()
        if len(losses) % 2 == 0:
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip))
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= decay
    return {"losses": torch.stack(losses).detach(), "norms": torch.stack(norms)}, weights(model)


def replicas(cp):
    return dist.get_world_size() // cp


def zero_config(stage, cp=1, **changes):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    config = {"zero_optimization": zero, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    return config | ({"context_parallel": {"size": cp}} if cp > 1 else {}) | changes


def auto_config(stage, cp=1, **changes):
    names = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    return zero_config(stage, cp, **dict.fromkeys(names, "auto") | changes)


def trainer_arguments(folder, backend, cp, batch=4, **changes):
    """Unclipped SGD on `batch` rows per micro-step, in all. With cp, it also calls `enable`."""
    arguments = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "max_grad_norm": 0.0,
        "per_device_train_batch_size": batch // replicas(cp),
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if cp > 1:
        ringspan.enable()
    if backend.startswith("zero"):
        arguments["deepspeed"] = auto_config(int(backend[-1]), cp)
    elif cp > 1:
        arguments["parallelism_config"] = ParallelismConfig(cp_size=cp)
    if backend == "fsdp":
        arguments |= {"fsdp": True, "fsdp_config": {"version": 2}}
    return arguments | changes


def weights(model):
    named = dict(model.named_parameters())
    with deepspeed.zero.GatheredParameters(list(named.values())):
        return {name.removeprefix("module."): whole(p).detach().clone() for name, p in named.items()}


def watch_tokens(model):
    """A list that gets the number of tokens in each call of the first layer."""
    seen = []
    layer = next(module for name, module in model.named_modules() if name.endswith("layers.0.mlp"))
    layer.register_forward_pre_hook(ringspan.declare(lambda _, inputs: seen.append(inputs[0].shape[:-1].numel())))
    return seen


def outcome(trainer):
    """All that was logged, but for times and the ring's costs, and the weights."""
    timed = ("runtime", "per_second", "time")
    logs = [
        {k: v for k, v in log.items() if not (k.endswith(timed) or k.startswith("ringspan/"))}
        for log in trainer.state.log_history
    ]
    return {"logs": logs, "weights": weights(trainer.model)}


def assert_same_outcome(result, expected, ignore=()):
    assert len(result["logs"]) == len(expected["logs"]) > 0
    for log, wanted in zip(result["logs"], expected["logs"], strict=True):
        log, wanted = ({k: v for k, v in each.items() if k not in ignore} for each in (log, wanted))
        assert log == pytest.approx(wanted, rel=1e-5, abs=1e-5), {k: (v, wanted.get(k)) for k, v in log.items()}
    assert_same(result["weights"], expected["weights"])
