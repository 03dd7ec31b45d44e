"""`parallelize` on any module, on gloo ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule

import ringspan
from ringspan_patches.attach import enable_activation_checkpointing
from tests.modules.zoo import CASES, case, tokens
from tests.support.breadth import cases
from tests.support.models import assert_same, mean, step, whole, worst_error


def check_training(name, data_parallel, cp):
    """Each replica has a batch size of its own."""
    mesh = ringspan.init_mesh(cp=cp)
    plain, _ = case(name)
    losses = [case(name, batch=3 - replica)[1] for replica in range(mesh["dp"].size())]
    model = copy.deepcopy(plain)
    if "torch" not in name:
        enable_activation_checkpointing(model)
    model = ringspan.parallelize(model, mesh, data_parallel)
    assert (sum(isinstance(each, FSDPModule) for each in model.modules()) > 2) == (data_parallel == "fsdp")
    optimizers = [torch.optim.SGD(each.parameters(), 1e-3) for each in (model, plain)]
    for _ in range(2):
        results, mine = [step(plain, loss) for loss in losses], mesh.get_local_rank("dp")
        assert_same(step(model, losses[mine]), (expected := mean(results)) | {"loss": results[mine]["loss"]})
        for weight_name, weight in plain.named_parameters():
            weight.grad = expected.get(weight_name)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(
    ("name", "data_parallel", "world"),
    cases(
        [name for name in CASES if "wav2vec2" not in name],
        ["fsdp", "ddp"],
        [2, 4],
        quick=[("gpt", "fsdp", 2), ("gpt", "ddp", 2), ("t5", "fsdp", 2)],
    ),
)
def test_training(ranks, name, data_parallel, world):
    ranks(world, check_training, name, data_parallel, 2)


def check_parts_and_noise():
    torch.manual_seed(0)
    plain, _ = case("gpt")
    torch.manual_seed(dist.get_rank())
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2))
    noise = torch.randn(2, 20, 16)  # as a diffusion loop draws it: the ring must agree on it

    def loss(own):
        return own.head(own.trunk.layers[0](own.trunk.tokens(tokens(2, 20)) + noise)).square().mean()

    assert_same(step(model, loss), step(plain, loss))


def test_parts_and_noise(ranks):
    ranks(2, check_parts_and_noise)


def check_diffusers(folder):
    plain, loss = case("wan with lora")
    mesh = ringspan.init_mesh(cp=2)
    model = ringspan.parallelize(copy.deepcopy(plain), mesh, compute_dtype=torch.bfloat16)
    assert worst_error(step(model, loss), step(plain, loss)) < 0.1
    model.save_lora_adapter(folder / "ring")
    plain.save_lora_adapter(folder / f"plain{dist.get_rank()}")
    ours, theirs = (next((folder / each).iterdir()) for each in ("ring", f"plain{dist.get_rank()}"))
    assert_same(load_file(ours), load_file(theirs), 0)

    plain, _ = case("wan")
    (model := ringspan.parallelize(copy.deepcopy(plain), mesh)).save_pretrained(folder / "model")
    loaded = type(plain).from_pretrained(folder / "model")
    assert type(loaded) is type(plain)
    assert_same(loaded.state_dict(), {name: whole(x) for name, x in model.state_dict().items()}, 0)


@pytest.mark.slow
def test_diffusers_mixed_precision_and_saving(ranks, tmp_path):
    ranks(2, check_diffusers, tmp_path)


def check_t5_from_files(folder):
    plain, loss = case("t5")
    plain.save_pretrained(folder / "start")
    dist.barrier()
    with torch.device("meta"):
        blank = type(plain)(plain.config)
    model = ringspan.parallelize(blank, ringspan.init_mesh(cp=2), weights=folder / "start").train()
    assert_same(step(model, loss), step(plain, loss))
    prompts = {"input_ids": tokens(2, 30), "max_new_tokens": 3}
    assert model.eval().generate(**prompts).equal(plain.eval().generate(**prompts))
    model.save_pretrained(folder / "end")
    assert_same(type(plain).from_pretrained(folder / "end").state_dict(), plain.state_dict(), 0)


@pytest.mark.slow
def test_t5_is_loaded_generates_and_is_saved_under_fsdp(ranks, tmp_path):
    ranks(2, check_t5_from_files, tmp_path)


def check_layer_drop_and_second_derivatives():
    mesh, (plain, loss) = ringspan.init_mesh(cp=2), case("wav2vec2")
    plain.config.layerdrop = 0.99
    model = ringspan.parallelize(copy.deepcopy(plain), mesh)
    assert_same(step(model, loss), expected := step(plain, loss), 1e-4)  # CTC's rounding in fp32
    assert not any(".encoder.layers." in name for name in expected)

    model, x = ringspan.parallelize(case("torch encoder")[0], mesh), torch.randn(2, 20, 16, requires_grad=True)
    with pytest.raises(ringspan.UnsupportedError, match="create_graph=True"):
        torch.autograd.grad(model(x).square().sum(), x, create_graph=True)


def test_layer_drop_and_second_derivatives_under_fsdp(ranks):
    ranks(2, check_layer_drop_and_second_derivatives)
