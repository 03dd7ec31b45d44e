"""LoRA with tensor parallelism, against the untouched PEFT model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from ringspan import UnsupportedError
from ringspan.nn.randomness import own_random_stream
from ringspan.training import Checkpoints
from tests.parallel.test_axes import LATENT, TIED
from tests.parallel.test_experts import ON_EXPERTS, SIZES
from tests.parallel.test_generation import assert_replica_generates
from tests.parallel.test_loading import empty_like
from tests.parallel.training import (
    assert_part_of,
    backward,
    check_training,
    on_mesh,
    packed_rows,
    weights_of,
    with_lora,
)
from tests.support.breadth import slow
from tests.support.models import assert_same, plain_batch, step, tiny_model

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EVERYWHERE = {"target_modules": [*LAYERS, "embed_tokens", "lm_head"]}
SAVED = {"target_modules": ["q_proj", "o_proj"], "modules_to_save": ["embed_tokens", "lm_head", "mlp", "q_norm"]}
DORA = {"use_dora": True}


@pytest.mark.parametrize(
    ("world", "sizes", "kind", "config", "lora", "settings"),
    [
        (2, {}, "llama", {}, EVERYWHERE, {}),
        slow(4, {"cp": 2}, "llama", TIED, EVERYWHERE, {"reentrant": False, "tile_tokens": 16}),
        slow(4, {"pp": 2}, "llama", {}, EVERYWHERE, {"reentrant": True}),
        slow(4, {"cp": 2}, "qwen3", TIED, SAVED, {"outputs": "sharded"}),
        slow(4, {"pp": 2}, "qwen3", {}, SAVED, {}),
        slow(2, {}, "llama", {"attention_bias": True}, {"lora_bias": True, "bias": "all"}, {"data_parallel": None}),
        slow(4, {"cp": 2}, "llama", {"attention_bias": True}, EVERYWHERE | DORA, {"tile_tokens": 16}),
        slow(2, {}, "phi3", {}, DORA, {}),  # its layers take and give whole features
        slow(2, {}, "deepseek_v3", LATENT, {"target_modules": r".*attn\.\w*proj\w*"}, {}),
        slow(4, {"cp": 2}, "deepseek_v3", LATENT, {"target_modules": r".*attn\.\w*proj\w*"} | DORA, {}),
        slow(4, {"cp": 2}, "mixtral", SIZES, ON_EXPERTS, {"expert_parallel": 2}),
    ],
)
def test_training_equals_one_process(ranks, world, sizes, kind, config, lora, settings):
    ranks(world, check_training, sizes | {"tp": 2}, kind, config, lora=lora, **settings)


def check_dropout(reentrant, **lora):
    """One process gets the random numbers that a ring gives to its first rank."""
    plain = with_lora(tiny_model(attention_bias=True), lora_dropout=0.3, **lora)
    model = copy.deepcopy(plain)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model, _ = on_mesh(model, {"tp": 2})
    torch.manual_seed(dist.get_rank())
    result = step(model, plain_batch(2))
    torch.manual_seed(0)
    with own_random_stream(0, torch.device("cpu")):
        assert_same(result, step(plain, plain_batch(2)))
    assert_same(step(model.eval(), plain_batch(2)), step(plain.eval(), plain_batch(2)))


@pytest.mark.slow
@pytest.mark.parametrize(("reentrant", "lora"), [(None, {}), (False, DORA)])
def test_dropout_is_that_of_one_process(ranks, reentrant, lora):
    ranks(2, check_dropout, reentrant, **lora)


def check_several_adapters(folder):
    plain = with_lora(tiny_model("qwen3"), **SAVED)
    plain.add_adapter("other", LoraConfig(r=3, target_modules=["k_proj", "o_proj"], init_lora_weights=False, **DORA))
    plain.base_model.set_adapter(["default"])
    model, _ = on_mesh(copy.deepcopy(plain), {"tp": 2, "cp": 2})
    assert_same(step(model, plain_batch()), step(plain, plain_batch()))
    for each in plain, model:
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_replica_generates(model, plain, 0, 4)
    with torch.no_grad():
        with model.disable_adapter(), plain.disable_adapter():
            assert_same(*({"loss": each(**plain_batch()).loss} for each in (model, plain)))
        for each in plain, model:
            each.set_adapter("other")
        assert_same(*({"loss": each(**plain_batch()).loss} for each in (model, plain)))
    model.save_pretrained(folder / "mesh")
    plain.save_pretrained(folder / f"plain{dist.get_rank()}")


@pytest.mark.slow
def test_adapters_are_switched_and_saved(ranks, tmp_path):
    ranks(4, check_several_adapters, tmp_path)
    for file in "adapter_model.safetensors", "other/adapter_model.safetensors":
        assert_same(load_file(tmp_path / "mesh" / file), load_file(tmp_path / "plain0" / file))


def check_two_active_adapters():
    plain = with_lora(tiny_model())
    plain.add_adapter("other", LoraConfig(r=3, init_lora_weights=False, **EVERYWHERE | DORA))
    plain.base_model.set_adapter(["default", "other"])
    assert_same(step(on_mesh(copy.deepcopy(plain), {"tp": 2})[0], plain_batch()), step(plain, plain_batch()))


@pytest.mark.slow
def test_two_adapters_train_at_once(ranks):
    ranks(2, check_two_active_adapters)


def gathered(weights):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, weights)
    return {name: x for each in everyone for name, x in each.items()}


def train_on_from_meta(folder, kind, config, lora, sizes, done, **settings):
    """Returns the weights that were loaded and drawn."""
    base = tiny_model(kind, **config)
    with torch.device("cpu" if done else "meta"):  # either way, PEFT puts new adapters where the model is
        blank = with_lora(empty_like(base), **lora)
    torch.manual_seed(dist.get_rank())  # only rank 0's counts
    model, _ = on_mesh(blank, sizes, weights=folder / "base", **settings)
    drawn, plain = gathered(weights_of(model)), with_lora(copy.deepcopy(base), **lora)
    plain.load_state_dict(drawn)
    if lora.get("init_lora_weights"):  # new adapters change nothing
        assert_same(*({"loss": each(**plain_batch()).loss} for each in (plain, base)))
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3) for each in (plain, model)]
    checkpoints = Checkpoints(folder / "run", model, optimizers[1])
    assert checkpoints.load() == done
    for each, optimizer, steps in zip((plain, model), optimizers, (range(done + 1), [done]), strict=True):
        for number in steps:
            backward(each, packed_rows(4, number))
            optimizer.step()
            optimizer.zero_grad()
    assert_part_of(model, plain.state_dict())
    checkpoints.save(done + 1)
    model.save_pretrained(folder / "adapter")
    if lora.get("init_lora_weights") != "pissa":  # whose adapter needs the changed base
        assert_same(PeftModel.from_pretrained(base, folder / "adapter").state_dict(), plain.state_dict())
    return drawn


NEW = {"init_lora_weights": True}


@pytest.mark.parametrize(
    ("kind", "config", "lora", "meshes"),
    [
        slow("qwen3", TIED, SAVED | NEW | DORA, [(2, {"tp": 2}, {})]),
        slow("llama", {}, EVERYWHERE | NEW, [(4, {"tp": 2, "cp": 2}, {}), (4, {"tp": 2, "pp": 2}, {}), (1, {}, {})]),
        slow("llama", {}, {"init_lora_weights": "pissa"}, [(2, {"tp": 2}, {})]),
        slow("mixtral", SIZES, ON_EXPERTS | NEW, [(2, {"cp": 2}, {"expert_parallel": 2}), (2, {"tp": 2}, {})]),
    ],
)
def test_from_meta_to_checkpoints_and_the_plain_adapter(ranks, tmp_path, kind, config, lora, meshes):
    tiny_model(kind, **config).save_pretrained(tmp_path / "base")
    drawn = [
        ranks(world, train_on_from_meta, tmp_path, kind, config, lora, sizes, done, **settings)[0]
        for done, (world, sizes, settings) in enumerate(meshes)
    ]
    assert all(x.std() > 0.01 for name, x in drawn[0].items() if "lora_A" in name)
    for other in drawn[1:]:
        assert_same(other, drawn[0], tolerance=0)


def check_other_adapters_on_meta(folder):
    blank = get_peft_model(empty_like(tiny_model()), IA3Config(target_modules=["q_proj"], feedforward_modules=[]))
    with pytest.raises(UnsupportedError, match="plain or with new LoRA adapters"):
        on_mesh(blank, {})
    with_lora(tiny_model()).save_pretrained(folder)
    with pytest.raises(UnsupportedError, match="has lost its values"):
        on_mesh(PeftModel.from_pretrained(empty_like(tiny_model()), folder), {})


def test_other_adapters_and_trained_ones_cannot_be_filled(ranks, tmp_path):
    ranks(1, check_other_adapters_on_meta, tmp_path)
