"""expert_parallel, against the untouched model in one process."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModel
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import ringspan
from ringspan import UnsupportedError
from ringspan.nn.weights import local_part
from ringspan.training import Checkpoints
from tests.parallel.test_axes import LATENT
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
from tests.support.models import assert_same, gradients, mean, plain_batch, step, tiny_model
from tests.sweep import checks

SIZES = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": SIZES,
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16},
    "gpt_oss": SIZES | {"sliding_window": 5},  # biases
    "deepseek_v3": LATENT  # shared experts, and a dense layer
    | {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "llama4_text": SIZES | {"intermediate_size_mlp": 48, "attn_temperature_tuning": False},  # no routing is passed
}
ON_EXPERTS = {
    "lora_alpha": 32,
    "target_modules": ["o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


@pytest.mark.parametrize(
    ("world", "sizes", "kind", "settings"),
    [
        (2, {"cp": 2}, "qwen3_moe", {"reentrant": False}),
        slow(4, {"cp": 2}, "mixtral", {"expert_parallel": 4, "tile_tokens": 16, "reentrant": False}),
        slow(4, {"cp": 2}, "mixtral", {}),
        slow(4, {"cp": 2}, "qwen3_moe", {"replicas": 2, "reentrant": True}),
        slow(4, {"cp": 2, "tp": 2}, "mixtral", {"tile_tokens": 16}),
        slow(4, {"cp": 2, "pp": 2}, "deepseek_v3", {"reentrant": False}),
        slow(4, {"pp": 2}, "gpt_oss", {"tile_tokens": 7}),
        slow(2, {"cp": 2}, "llama4_text", {}),
        slow(2, {}, "llama4_text", {"tile_tokens": 16, "reentrant": True}),
        slow(2, {"cp": 2}, "deepseek_v3", {"offload": True, "reentrant": False, "head_parallel": 2}),
        slow(2, {"cp": 2}, "mixtral", {"lora": {"target_modules": ["q_proj", "v_proj", "o_proj"]}}),
        slow(4, {"cp": 2}, "mixtral", {"lora": ON_EXPERTS, "reentrant": False}),
        slow(4, {"cp": 2}, "gpt_oss", {"lora": ON_EXPERTS, "expert_parallel": 4, "tile_tokens": 16}),
        slow(4, {"pp": 2}, "qwen3_moe", {"lora": ON_EXPERTS}),
    ],
)
def test_training_equals_one_process(ranks, world, sizes, kind, settings):
    ranks(world, check_training, sizes, kind, FAMILIES[kind], **{"expert_parallel": 2} | settings)


def moe(kind="mixtral", **changes):
    return tiny_model(kind, **FAMILIES[kind] | changes)


def assert_same_step(model, plain, mesh, batches):
    """`batches` has one for each replica."""
    results, mine = [step(plain, batch) for batch in batches], mesh.get_local_rank("dp")
    assert_same(step(model, batches[mine]), mean(results) | {"loss": results[mine]["loss"]})


def check_uneven_work(implementation, **options):
    plain = moe("gpt_oss", output_router_logits=True, router_aux_loss_coef=1.0)
    plain.set_experts_implementation(implementation)
    plain.model.layers[0].mlp.router.bias.data[2:] = -30  # no token goes to the second rank
    model, mesh = on_mesh(copy.deepcopy(plain), {}, expert_parallel=2, **options)
    assert_same_step(model, plain, mesh, [plain_batch(2, 30), plain_batch(1, 2)])
    assert not gradients(model)["model.layers.0.mlp.experts.down_proj"][2:].any()
    with torch.no_grad():
        batch = plain_batch(1, 9 + 20 * dist.get_rank())
        result, expected = (each.eval()(**batch) for each in (model, plain))
        assert_same(*({"loss": each.loss, "aux": each.aux_loss} for each in (result, expected)))


@pytest.mark.parametrize(
    ("implementation", "options"), [("grouped_mm", {"tile_tokens": 8}), slow("eager", {}), slow("batched_mm", {})]
)
def test_a_rank_with_no_token_and_the_auxiliary_loss(ranks, implementation, options):
    ranks(2, check_uneven_work, implementation, **options)


def largest_call(hooked_rank):
    """The most rows, and the most experts, that the first layer's experts work with at once."""
    plain, seen, silu = moe(num_hidden_layers=1), [], torch.nn.functional.silu
    model, _ = on_mesh(copy.deepcopy(plain), {"cp": 2}, expert_parallel=2, tile_tokens=10)
    experts = model.model.layers[0].mlp.experts
    if dist.get_rank() == hooked_rank:
        experts.act_fn.register_forward_hook(ringspan.declare(lambda *_: None))
    step(model, plain_batch())  # the probe's rows are not to be counted
    recording = ringspan.declare(lambda x: seen.append((len(x), len(experts.down_proj))) or silu(x))
    with patch("torch.nn.functional.silu", recording):
        result = step(model, plain_batch(1, 200))
    assert_same(result, step(plain, plain_batch(1, 200)))
    assert len(local_part(experts.down_proj)) == 2
    return torch.tensor(seen).amax(0).tolist()


@pytest.mark.slow
def test_tiles_bound_the_rows_unless_any_rank_has_a_hook(ranks):
    for rows, experts in ranks(2, largest_call, None):
        assert rows <= 2 * 10 * 2 and experts == 2  # ranks x tokens x choices
    assert all(rows > 100 for rows, _ in ranks(2, largest_call, 1))


def check_generation(kind, **options):
    plain = moe(kind)
    model, mesh = on_mesh(copy.deepcopy(plain), {"cp": 2}, **options)
    replica = mesh.get_local_rank("dp")
    assert_replica_generates(model, plain, replica, 2)
    assert_same_step(model, plain, mesh, [plain_batch(seed=each) for each in range(mesh["dp"].size())])
    arguments = {"input_ids": plain_batch(1, 5 + dist.get_rank())["input_ids"], "max_new_tokens": 2 + replica}
    assert model.generate(**arguments).equal(plain.generate(**arguments, synced_gpus=False))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("mixtral", {"tile_tokens": 4}), ("llama4_text", {})])
def test_generation(ranks, kind, options):
    ranks(4, check_generation, kind, expert_parallel=4, **options)


def check_switched_adapters():
    plain = with_lora(moe("gpt_oss"), **ON_EXPERTS)
    plain.add_adapter("other", LoraConfig(r=2, init_lora_weights=False, **ON_EXPERTS))
    plain.base_model.set_adapter(["default", "other"])
    model, mesh = on_mesh(copy.deepcopy(plain), {"cp": 2}, expert_parallel=2, tile_tokens=8)
    assert_same_step(model, plain, mesh, [plain_batch()])
    with torch.no_grad(), model.disable_adapter(), plain.disable_adapter():
        assert_same(*({"loss": each(**plain_batch()).loss} for each in (model, plain)))


@pytest.mark.slow
def test_two_adapters_on_the_experts_and_none(ranks):
    ranks(2, check_switched_adapters)


def train_on_from_files(folder, kind, sizes, done, changes, **settings):
    """From the plain files or the last checkpoint, to the next checkpoint and an export."""
    plain = moe(kind, **changes)
    model, _ = on_mesh(empty_like(plain), sizes, weights=folder / "plain", **settings)
    assert_part_of(model, plain.state_dict(), tolerance=0)
    # GPUs take these kernels, which get the experts and the other weights in one list.
    kernel = {"foreach": True} if done % 2 else {"fused": True}
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3, **kernel) for each in (plain, model)]
    checkpoints = Checkpoints(folder / "run", model, optimizers[1])
    assert checkpoints.load() == done
    for each, optimizer, steps in zip((plain, model), optimizers, (range(done + 1), [done]), strict=True):
        for number in steps:
            backward(each, packed_rows(4, number))
            optimizer.step()
            optimizer.zero_grad()
    assert_part_of(model, plain.state_dict())
    checkpoints.save(done + 1)
    model.save_pretrained(folder / "exported")
    assert_same(type(plain).from_pretrained(folder / "exported").state_dict(), plain.state_dict())


# Each is (world, sizes, expert_parallel).
MANY_MESHES = [(4, {"cp": 2}, 2), (2, {"cp": 2}, 1), (4, {"pp": 2}, 2), (4, {"tp": 2}, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "meshes"),
    [
        ("mixtral", {"num_local_experts": 2}, [(4, {"cp": 2}, 2), (2, {"cp": 2}, 2)]),  # FSDP cuts through experts
        ("mixtral", {}, [*MANY_MESHES, (4, {}, 4)]),
        ("gpt_oss", {"num_local_experts": 6}, MANY_MESHES[:2]),
        ("qwen3_moe", {"num_experts": 4}, [(6, {"cp": 2}, 2), (2, {}, 2)]),  # no axis divides by three
    ],
)
def test_files_and_checkpoints_serve_every_size(ranks, tmp_path, kind, changes, meshes):
    moe(kind, **changes).save_pretrained(tmp_path / "plain")
    for done, (world, sizes, size) in enumerate(meshes):
        ranks(world, train_on_from_files, tmp_path, kind, sizes, done, changes, expert_parallel=size)
    assert (
        load_file(tmp_path / "exported/model.safetensors").keys()
        == load_file(tmp_path / "plain/model.safetensors").keys()
    )


def drawn_weights(size):
    blank = empty_like(moe())
    torch.manual_seed(dist.get_rank())
    return weights_of(on_mesh(blank, {"cp": 2}, expert_parallel=size)[0])


@pytest.mark.slow
def test_random_experts_do_not_depend_on_the_size(ranks):
    assert_same(ranks(4, drawn_weights, 2)[3], ranks(2, drawn_weights, 1)[0], tolerance=0)


def check_bf16():
    """The same rounding may tip a router, so every token takes all experts."""
    plain, errors = moe(num_experts_per_tok=4), []
    exact = step(plain, plain_batch())
    for size in 1, 2:
        model, _ = on_mesh(copy.deepcopy(plain), {"cp": 2}, expert_parallel=size, compute_dtype=torch.bfloat16)
        result = step(model, plain_batch())
        errors.append(torch.cat([(result[name] - exact[name]).flatten() for name in exact]).norm())
    assert 0.1 < errors[1] / errors[0] < 1.5


@pytest.mark.slow
def test_bf16_compute(ranks):
    ranks(2, check_bf16)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["aria_text", "dbrx", "ergo", "longcat_flash", "nemotron_h"])
def test_stacks_of_other_forms(ranks, kind):
    if kind not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    assert ranks(2, checks.check_split_experts, kind)[0] == ("exact", "")


def check_a_norm_that_all_experts_share():
    sizes = {"moe_intermediate_size": 16, "moe_hidden_size": 16}
    plain = tiny_model("muse_spark_text", AutoModel, **SIZES | sizes).double()  # it magnifies fp32's rounding
    plain.set_experts_implementation("eager")
    model, mesh = on_mesh(copy.deepcopy(plain), {"cp": 2}, expert_parallel=2, tile_tokens=8)

    def loss(seed, model):
        return model(input_ids=plain_batch(seed=seed)["input_ids"]).last_hidden_state.sin().mean()

    assert_same_step(model, plain, mesh, [partial(loss, replica) for replica in range(2)])


@pytest.mark.slow
@pytest.mark.skipif("muse_spark_text" not in CONFIG_MAPPING, reason="this version of transformers lacks it")
def test_a_norm_that_all_experts_share(ranks):
    ranks(4, check_a_norm_that_all_experts_share)


class ShiftedExperts(MixtralExperts):
    def forward(self, x, choices, scores):
        return super().forward(x, choices, scores) + 1


def check_refusals():
    mesh, own_code, fused = ringspan.init_mesh(cp=2), moe(), moe()
    fused.model.layers[0].mlp._kernel_repo = "a repository"
    own_code.model.layers[1].mlp.experts = ShiftedExperts(own_code.config)
    cases = [
        (tiny_model(), {}, UnsupportedError, "LlamaForCausalLM has none"),
        (moe(num_local_experts=3), {}, ValueError, "does not divide the 3 experts"),
        (moe(), {"expert_parallel": 4}, ValueError, "does not divide the 2 ranks"),
        (moe(), {"data_parallel": "ddp"}, UnsupportedError, 'needs data_parallel="fsdp"'),
        (fused, {}, UnsupportedError, "A hub kernel runs the entire block"),
        (own_code, {}, UnsupportedError, "layers.1.mlp.experts runs code .* in its ShiftedExperts"),
    ]
    for model, settings, error, message in cases:
        with pytest.raises(error, match=message):
            ringspan.parallelize(model, mesh, **{"expert_parallel": 2} | settings)
    model = ringspan.parallelize(moe(), mesh, expert_parallel=2)
    model.model.layers[1].mlp.experts = MixtralExperts(model.config)
    with torch.no_grad(), pytest.raises(UnsupportedError, match="was replaced after expert_parallel"):
        model(**plain_batch())


def test_refusals(ranks):
    ranks(2, check_refusals)
