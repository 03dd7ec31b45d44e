"""TRL's vLLM code with a flag, against the same script without it. vLLM itself is a stand-in."""

from itertools import chain

import pytest
import torch
import torch.distributed as dist
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from tests.integrations.common import outcome
from tests.integrations.trl_common import assert_equal, settings, sum_of_ids, texts
from tests.support import vllm_stand_in
from tests.support.breadth import slow
from tests.support.models import assert_same

pytestmark = pytest.mark.usefixtures("trl_models")

STEPS = 2


def train(folder, kind, backend="ddp", cp=1, address=None, **changes):
    """With a server at `address`, or else with colocated engines, whose prompts and weights are in the outcome."""
    vllm_stand_in.install(address)
    vllm = {"use_vllm": True, "vllm_mode": "server" if address else "colocate", "vllm_server_base_url": address}
    arguments = settings(folder, backend, cp, max_steps=STEPS, learning_rate=0.01, **vllm, **changes)
    data, model = texts(16, prompt=range(10, 20)), str(folder.parent / "policy")
    if kind == "distillation":
        args = DistillationConfig(**arguments)
        trainer = DistillationTrainer(model, str(folder.parent / "teacher"), args, data, data.take(4))
    else:
        config, trainer_class = {"grpo": (GRPOConfig, GRPOTrainer), "rloo": (RLOOConfig, RLOOTrainer)}[kind]
        trainer = trainer_class(model, sum_of_ids, config(num_generations=2, **arguments), data, data.take(2))
    trainer.train()
    trainer.evaluate()
    if address:
        return outcome(trainer)
    engine, engines = trainer.vllm_generation.llm, [None] * dist.get_world_size()
    dist.all_gather_object(engines, (engine.prompts, engine.weights))
    return outcome(trainer) | {"engines": engines}


def with_a_server(job, world, *args):
    with vllm_stand_in.serving() as (address, posts):
        result = job(world, train, *args, address=address)
    sent = [{name: torch.tensor(x) for name, x in body.items()} for path, body in posts if path == "/weights"]
    return result | {"requests": [post for post in posts if "weights" not in post[0]], "sent": sent}


@pytest.mark.parametrize(
    ("kind", "world", "backend"),
    [
        ("rloo", 2, "ddp"),
        slow("grpo", 4, "fsdp"),
        slow("grpo", 4, "zero3"),
        slow("distillation", 4, "zero2"),
    ],
)
def test_a_server_gets_each_prompt_and_the_weights_once(job, kind, world, backend):
    result, expected = with_a_server(job, world, kind, backend, 2), with_a_server(job, world // 2, kind)
    assert_equal(result, expected)
    assert [body.get("prompt") for _, body in result["requests"]] == [b.get("prompt") for _, b in expected["requests"]]
    assert len(result["sent"]) == STEPS + 1  # the last is for the evaluation
    for weights, wanted in zip(result["sent"], expected["sent"], strict=True):
        assert_same(weights, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "world", "backend", "changes"),
    [("grpo", 4, "fsdp", {"beta": 0.1}), ("distillation", 2, "zero3", {"vllm_tensor_parallel_size": 2})],
)
def test_colocated_engines_share_out_a_rings_prompts(job, reference, kind, world, backend, changes):
    split = changes.get("vllm_tensor_parallel_size", 1)  # the ranks of one engine all get its prompts
    without_a_ring = {name: value for name, value in changes.items() if name != "vllm_tensor_parallel_size"}
    result = job(world, train, kind, backend, 2, **changes)
    expected = reference(world // 2, train, kind, **without_a_ring)
    assert_equal(result, expected)
    asked = [prompts for prompts, _ in result["engines"][::split]]
    assert sorted(chain(*asked)) == sorted(prompt for prompts, _ in expected["engines"] for prompt in prompts)
    assert len(set(map(len, asked))) == 1
    for _, weights in result["engines"]:
        assert len(weights) == len(expected["engines"][0][1])
        assert_same(dict(weights), dict(expected["engines"][0][1]))
