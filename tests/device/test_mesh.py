"""The mesh's other axes, and what surrounds a training step: the optimizer, files, generation and the meter."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import ringspan
from ringspan.training import Checkpoints, Meter, clip_grad_norm
from tests import simulated
from tests.device.common import assert_as_exact, on_device, on_host, waits_of
from tests.parallel.training import backward, on_mesh, packed_rows, weights_of
from tests.support import devices
from tests.support.generation import WITH_SCORES, assert_same_generation, prompts
from tests.support.models import assert_same, gradients, plain_batch, step, tiny_model

MIXTRAL = {"kind": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2}
MESHES = {  # on four ranks: the sizes, the arguments, the model, and the waits in ringspan's own code
    "FSDP2 over dp x cp": ({"cp": 2}, {}, {}, 1),
    "HSDP": ({"cp": 2}, {"replicas": 2}, {}, 1),
    "a ring of four": ({"cp": 4}, {}, {}, 1),
    "tp": ({"cp": 2, "tp": 2}, {}, {}, 1),
    "pp": ({"cp": 2, "pp": 2}, {"microbatches": 2}, {"tie_word_embeddings": True}, 3),  # two are torch's schedule's
    "experts": ({"cp": 2}, {"expert_parallel": 2}, MIXTRAL, 3),  # each layer reads how many tokens will arrive
}


def check_mesh(name, dtype):
    sizes, arguments, config, most_waits = MESHES[name]
    batch = packed_rows(4, 0)
    exact = step(tiny_model(**config), batch)
    plain = step(tiny_model(**config).to(devices.current(), dtype), batch := on_device(batch))
    model, _ = on_mesh(tiny_model(**config), sizes, compute_dtype=dtype, **arguments)
    result = {"loss": backward(model, batch)} | gradients(model.model if hasattr(model, "step") else model)
    assert_as_exact(result, *({name: each[name] for name in result} for each in (plain, exact)))
    if dtype == torch.bfloat16 and simulated.is_running():
        waits = waits_of(lambda: backward(model, batch)).ours
        assert len(waits) <= most_waits, "\n".join(waits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("name", MESHES)
def test_each_axis_is_exact_and_makes_no_new_wait(device, ranks, name, dtype):
    ranks(4, check_mesh, name, dtype)


def check_training(folder, data_parallel):
    """The batch stays on the CPU, and the weights come from files."""
    plain, mesh = tiny_model(), ringspan.init_mesh(cp=2)

    def start():
        model = ringspan.parallelize(tiny_model(), mesh, data_parallel)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        return model, optimizer, Checkpoints(folder / "checkpoints", model, optimizer=optimizer)

    def train(model, optimizer, steps, clip):
        for number in steps:
            model(**packed_rows(2, number)).loss.backward()
            clip(model)
            optimizer.step()
            optimizer.zero_grad()

    model, optimizer, checkpoints = start()
    meter = Meter()
    train(model, optimizer, [0, 1], lambda model: clip_grad_norm(model, 1.0))
    checkpoints.save(2, background=True)
    train(model, optimizer, [2], lambda model: clip_grad_norm(model, 1.0))  # while that is being written
    assert meter.read().tokens_per_second > 0
    checkpoints.wait()

    model, optimizer, checkpoints = start()
    train(model, optimizer, range(checkpoints.load(), 4), lambda model: clip_grad_norm(model, 1.0))
    model.save_pretrained(folder / "export")

    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5, momentum=0.5)
    train(plain, optimizer, range(4), lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
    assert_same(on_host(weights_of(model)), plain.state_dict())
    assert_same(AutoModelForCausalLM.from_pretrained(folder / "export").state_dict(), plain.state_dict())


@pytest.mark.parametrize("data_parallel", ["fsdp", "ddp"])
def test_training_resumes_and_exports(device, ranks, tmp_path, data_parallel):
    ranks(2, check_training, tmp_path, data_parallel)


def check_loading(folder):
    config = tiny_model().config
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    model = ringspan.parallelize(empty, ringspan.init_mesh(cp=2), weights=folder)
    assert_same(on_host(step(model, plain_batch())), step(tiny_model(), plain_batch()))


def test_an_empty_model_loads_shard_by_shard(device, ranks, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    ranks(2, check_loading, tmp_path)


def check_generation():
    plain = tiny_model().to(devices.current()).eval()
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2))
    arguments = {**on_device(prompts(14, 3)), **WITH_SCORES, "max_new_tokens": 5}
    assert_same_generation(ringspan.generate(model, **arguments), plain.generate(**arguments, synced_gpus=False))


def test_generation(device, ranks):
    ranks(2, check_generation)


def test_verify_takes_a_model_on_the_device(device):
    ringspan.verify(tiny_model().to(device), on_device(plain_batch(2)))
