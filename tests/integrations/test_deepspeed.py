"""`deepspeed.initialize` with "context_parallel", against plain torch in one process."""

import copy
import json
import multiprocessing
import warnings
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed import initialize  # before `enable`, as a script might
from deepspeed.utils import safe_get_full_grad
from transformers import TrainingArguments

import ringspan
from ringspan import UnsupportedError
from ringspan_patches.integrations.deepspeed.flag import Flag, read_flag
from tests.integrations.common import (
    LEARNING_RATE,
    auto_config,
    collate,
    crop_at_random,
    replicas,
    samples,
    train_in_one_process,
    watch_tokens,
    weights,
    zero_config,
)
from tests.model.test_compressed import compressed
from tests.model.test_hybrids import HYBRIDS, hybrid
from tests.model.test_media import vision_model
from tests.model.test_position_bias import biased
from tests.support.breadth import cases, slow
from tests.support.indexed import indexed, needs_indexers
from tests.support.models import assert_same, gradients, padded_batch, plain_batch, tiny_model

BATCH = {"train_batch_size": 8, "gradient_accumulation_steps": 2}


def start(config, model=None, **settings):
    model = model or tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    return initialize(model=model, optimizer=optimizer, config=config, **settings)


def train(engine, rows, cp, tp=1):
    dp, losses, norms = replicas(cp * tp), [], []
    for first in range(0, len(rows), 4):
        targets = (collate(rows[first : first + 4])["labels"][:, 1:] != -100).sum()
        mine = rows[first : first + 4][dist.get_rank() // (cp * tp) :: dp]
        loss = engine(**collate(mine), num_items_in_batch=targets).loss * dp
        engine.backward(loss)
        engine.step()
        dist.all_reduce(loss := loss.detach().float() / dist.get_world_size())
        losses.append(loss)
        if len(losses) % 2 == 0:
            norms.append(float(engine.get_global_grad_norm() or 0))
    return {"losses": torch.stack(losses), "norms": torch.tensor(norms)}


def check_training(folder, stage, cp, clip=0.0, offload=False):
    ringspan.enable()
    config = zero_config(stage, cp, gradient_clipping=clip, **BATCH)
    if offload:
        config["zero_optimization"] |= {"offload_optimizer": {"device": "cpu"}}
        config["zero_force_ds_cpu_optimizer"] = False  # DeepSpeed's own would be compiled
    if stage == 1:
        (path := folder / f"rank {dist.get_rank()}.json").write_text(json.dumps(config | {"context_parallel": cp}))
        config = str(path)
    model, rows = tiny_model(), samples(24)
    if stage == 3:
        deepspeed.zero.Init(model, config_dict_or_path=config, dtype=torch.float32)
    seen = watch_tokens(model)
    engine, *_ = start(config, model)
    logs = train(engine, rows, cp)

    expected_logs, expected_weights = train_in_one_process(rows, clip=clip or float("inf"))
    if stage == 0:  # DeepSpeed computes no norm without ZeRO
        del logs["norms"], expected_logs["norms"]
    assert_same(logs, expected_logs)
    assert_same(weights(model), expected_weights)
    assert (engine.train_batch_size(), engine.global_samples) == (8, 24)
    assert seen[-1] < 0.55 * sum(len(row["input_ids"]) for row in rows[-4:])
    if stage == 3:
        assert all(p.ds_tensor.numel() * dist.get_world_size() == p.ds_numel for p in model.parameters())
    engine.set_train_batch_size(12)
    assert engine.gradient_accumulation_steps() == 3


@pytest.mark.parametrize(("world", "stage"), cases([2, 4], [0, 1, 2, 3], quick=[(2, 1), (4, 2), (2, 3)]))
def test_training_equals_one_process(job, world, stage):
    job(world, check_training, stage, 2)


@pytest.mark.parametrize("stage", [2, slow(3)])
def test_clipping_and_offload(job, stage):
    job(2, check_training, stage, 2, clip=0.5, offload=True)


def check_a_family_under_zero3(folder, kind):
    """Two replicas. For the vision-language model, they take turns at having no image."""
    ringspan.enable()
    if kind in HYBRIDS or callable(kind):
        plain, batches = kind() if callable(kind) else hybrid(kind), [padded_batch([9, 37], "left"), plain_batch()]
    else:
        plain, made = vision_model(kind)
        batches = [made["image"], made["plain"]]
    config = zero_config(3, 2, train_batch_size=2)
    deepspeed.zero.Init(model := copy.deepcopy(plain), config_dict_or_path=config, dtype=torch.float32)
    engine, *_ = start(config, model)
    optimizer, replica = torch.optim.SGD(plain.parameters(), LEARNING_RATE), dist.get_rank() // 2
    for turn in replica, 1 - replica:
        engine.backward(loss := engine(**batches[turn]).loss)
        losses = torch.stack([plain(**batch).loss for batch in batches])
        losses.mean().backward()
        assert loss.item() == pytest.approx(losses[turn].item(), rel=1e-5)
        expected = gradients(plain)
        assert_same({name: safe_get_full_grad(model.get_parameter(name)) for name in expected}, expected)
        engine.step()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(weights(model), weights(plain))


@pytest.mark.parametrize("kind", [slow("bamba"), slow("qwen3_vl")])
def test_hybrids_and_images_under_zero3(job, kind):
    job(4, check_a_family_under_zero3, kind)


@pytest.mark.slow
@needs_indexers
@pytest.mark.parametrize(
    "build",
    [
        *(partial(indexed, kind) for kind in ("glm_moe_dsa", "qwen4_text", "minimax_m3_vl_text")),
        *(
            partial(compressed, initializer_range=0.1),
            partial(biased, "inkling_text"),
            partial(biased, "inkling2_text"),
        ),
    ],
)
def test_indexers_and_position_biases_under_zero3(job, build):
    """The ranks have different numbers of tiles, but must call each module equally often."""
    job(4, check_a_family_under_zero3, build)


def bf16_error(folder, stage, cp):
    ringspan.enable()
    engine, *_ = start(zero_config(stage, cp, bf16={"enabled": True}, **BATCH))
    train(engine, samples(24), cp)
    result, (_, exact) = weights(engine), train_in_one_process(samples(24))
    return torch.cat([(result[name] - exact[name]).flatten() for name in exact]).norm()


@pytest.mark.slow
def test_bf16_is_as_accurate_as_without_cp(job):
    assert 0 < job(2, bf16_error, 3, 2) < 1.5 * job(2, bf16_error, 3, 1)


def check_training_data(folder):
    ringspan.enable()
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    _, _, loader, _ = start(zero_config(1, 2, **BATCH), training_data=samples(16), collate_fn=crop_at_random)
    torch.manual_seed(dist.get_rank())
    everyone = [None] * 4
    dist.all_gather_object(everyone, [row for batch in loader for row in batch["input_ids"].tolist()])
    assert len(loader) == 4
    assert everyone[0] == everyone[1] and everyone[2] == everyone[3]
    assert sorted(row[:10] for row in everyone[0] + everyone[2]) == sorted(row["input_ids"][:10] for row in samples(16))


def test_training_data_goes_to_each_ring_once(job):
    job(4, check_training_data)


def check_an_engine_without_the_flag(folder):
    ringspan.enable(tile_tokens=8)
    with pytest.warns(UserWarning, match="ringspan is off and ignores tile_tokens"):
        start(zero_config(0, **BATCH))
    start(zero_config(0, 2, **BATCH))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ringspan is off")
        start(zero_config(0, **BATCH))


def test_options_are_called_unused_only_while_no_ring_runs(job):
    job(2, check_an_engine_without_the_flag)


def check_bad_input(folder):
    ringspan.enable(route="direct")
    refused = [
        ({"context_parallel": 3}, "size, 3, does not divide the world size, 2"),
        ({"context-parallel": 2}, '"context-parallel", which would be ignored'),
        ({"context_parallel": 2, "train_micro_batch_size_per_gpu": 2}, "gradient_accumulation_steps x 1"),
        ({"context_parallel": {"size": 2, "route": "neighbour"}}, "Set it in one place"),
    ]
    for changes, message in refused:
        with pytest.raises(ValueError, match=message):
            start(zero_config(1, **BATCH) | changes)
    with pytest.raises(UnsupportedError, match="mesh_param"):
        start(zero_config(1, 2, **BATCH), mesh_param=(2, 1))


def check_enabling_after_the_engine(folder):
    engine, *_ = start(zero_config(1, 2, **BATCH))
    with pytest.raises(RuntimeError, match="too late: a DeepSpeed config"):
        ringspan.enable()
    assert engine.train_micro_batch_size_per_gpu() == 2  # which is why


def check_enabling_after_the_arguments(folder):
    args = TrainingArguments(folder, use_cpu=True, deepspeed=auto_config(2, 2), per_device_train_batch_size=1)
    with pytest.raises(RuntimeError, match="too late: a DeepSpeed config"):
        ringspan.enable()
    assert args.hf_deepspeed_config.config["train_batch_size"] == 2  # which is why


def check_a_moved_name(folder):
    deepspeed.DeepSpeedEngine.__init__ = lambda engine, **renamed: None
    ringspan.enable()
    with pytest.raises(UnsupportedError, match=rf"__init__\(model.*which deepspeed {deepspeed.__version__} does not"):
        start(zero_config(1, 2, **BATCH))


@pytest.mark.parametrize(
    "check", [check_bad_input, check_a_moved_name, check_enabling_after_the_engine, check_enabling_after_the_arguments]
)
def test_bad_input_stops_every_rank(job, check):
    job(2, check)


def test_reading_the_flag():
    assert read_flag({"tensor_parallel": {"tp": {"tp_size": 2}}, "sequence_parallel_size": 2}) == Flag(1)
    assert read_flag({"context_parallel": 4}) == read_flag({"context_parallel": {"size": 4}}) == Flag(4)
    assert read_flag({"context_parallel": {"size": 4, "head_parallel": 2}}) == Flag(4, {"head_parallel": 2})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(
            ({key: 2}, f'"{key}", which would be ignored. Write "context_parallel"')
            for key in ("context-parallel", "context_parallel_size", "contextParallel", "contex_paralel", "cp_size")
        ),
        ({"zero_optimization": {"context_parallel": 2}}, '"zero_optimization.context_parallel".* top level'),
        *(({"context_parallel": size}, "whole number") for size in ("2", "auto", 0, 2.0, True, None, {}, {"sise": 2})),
        ({"context_parallel": {"size": 2, "kernal": "auto"}}, "Write 'kernel'"),
        ({"context_parallel": 2, "sequence_parallel_size": 2}, '"sequence_parallel_size".*"head_parallel"'),
        ({"context_parallel": 2, "elasticity": {"enabled": True}}, '"elasticity"'),
    ],
)
def test_a_bad_flag_says_what_to_write(config, message):
    with pytest.raises(ValueError, match=message):
        read_flag(config)
