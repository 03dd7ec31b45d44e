"""The option `memory` in DeepSpeed's block, against plain torch in one process."""

import copy
from itertools import product

import deepspeed
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

import ringspan
from ringspan.planner.auto import feature, ladder
from tests.integrations.common import LEARNING_RATE, weights, zero_config
from tests.support.models import assert_same, plain_batch, tiny_model

RUNGS = 0, 1, 2, 5, 8


def check_rungs(folder, stage, lora):
    ringspan.enable()
    plain = tiny_model()
    if lora:
        plain = get_peft_model(plain, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    config = zero_config(stage, train_batch_size=1, context_parallel={"size": dist.get_world_size(), "memory": 40.5})
    model = copy.deepcopy(plain)
    if stage == 3:
        deepspeed.zero.Init(model, config_dict_or_path=config, dtype=torch.float32)
    ours, theirs = (
        torch.optim.SGD([weight for weight in each.parameters() if weight.requires_grad], LEARNING_RATE)
        for each in (model, plain)
    )
    engine, *_ = deepspeed.initialize(model=model, optimizer=ours, config=config)
    rungs, choose = iter(RUNGS), feature.AutoMemory._choose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ladder, "_TILE_TOKENS", (16, 8, 4))
        patch.setattr(feature.AutoMemory, "_choose", lambda *args: max(choose(*args), next(rungs)))
        for seed in RUNGS:
            engine.backward(engine(**plain_batch(seed=seed)).loss)
            engine.step()
            plain(**plain_batch(seed=seed)).loss.backward()
            theirs.step()
            theirs.zero_grad()
    assert next(rungs, None) is None
    assert_same(weights(model), weights(plain))


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "lora"), list(product([0, 1, 2, 3], [False, True])))
def test_training_equals_one_process_as_the_rung_changes(job, stage, lora):
    job(2, check_rungs, stage, lora)
