"""`ringspan.generate` on a DeepSpeed engine."""

import copy

import pytest
import torch.distributed as dist

import ringspan
from tests.integrations.common import zero_config
from tests.integrations.test_deepspeed import BATCH, start
from tests.parallel.test_generation import MODELS, assert_replica_generates


def check_engine(folder, stage, kind):
    ringspan.enable()
    plain = MODELS[kind]()
    engine, *_ = start(zero_config(stage, 2, **BATCH), copy.deepcopy(plain))
    for _ in range(2):
        assert_replica_generates(engine, plain, dist.get_rank() // 2, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "kind"), [(2, "llama"), (3, "latent"), (3, "lora")])
def test_replicas_finish_at_different_times(job, stage, kind):
    job(4, check_engine, stage, kind)
