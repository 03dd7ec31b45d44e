"""DeepSpeed with the "context_parallel" flag, in bf16: a step's loss and every gradient."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_grad

import ringspan
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.reference import judge, make_batch, small_llama
from ringspan.cli.check.results import Check, Result
from ringspan_patches.model.on_ring import ring_of


def check_zero(name: str, job: CheckJob, stage: int) -> Iterator[Result]:
    ringspan.enable()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU, it would take minutes to compile
    model = small_llama(job)
    # With a learning rate of 0, the second step still has the untouched model's weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=_config(job, stage))
    if ring_of(model) is None:  # plain data parallelism on equal rows would give the right gradients too
        yield Result(name, "failed", "the flag did not put the model on the ring")
        return
    for label, packed in ("one document", False), ("packed", True):  # ZeRO-3 prefetches only from its second step
        batch = make_batch(job, packed)
        loss = engine(**batch).loss
        engine.backward(loss)
        outcome = {key: safe_get_full_grad(weight).clone() for key, weight in model.named_parameters()}
        engine.step()
        yield judge(f"{name}, {label}", outcome | {"loss": loss.detach()}, small_llama(job), batch, autocast=False)


def _config(job: CheckJob, stage: int) -> dict[str, Any]:
    return {
        "context_parallel": {"size": job.ranks},
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 0.0,  # it would hide a wrong scale
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6},
    }


CHECKS = [Check(f"ZeRO-{stage}", partial(check_zero, stage=stage)) for stage in (2, 3)]
