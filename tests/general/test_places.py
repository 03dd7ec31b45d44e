"""The general path with each way of holding a model: spread over ranks, adapted, with images, and generating."""

import copy
import random
import warnings
from itertools import product

import pytest
import torch
import torch.distributed as dist
from peft import PromptTuningConfig, get_peft_model
from torch.nn import functional as F
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaRMSNorm

import ringspan
from ringspan import PerformanceWarning, UnsupportedError
from ringspan.sharded import ShardedTensor
from tests.general.edits import SEVERAL, edited, wrap_mlp
from tests.model.test_hybrids import hybrid
from tests.parallel.training import backward, on_mesh, with_lora
from tests.support.breadth import cases, slow
from tests.support.generation import assert_generates, prompts
from tests.support.indexed import indexed
from tests.support.latent import latent_model
from tests.support.media import media_batch, media_model
from tests.support.models import (
    assert_exact,
    assert_same,
    mean,
    on_ring,
    packed_batch,
    padded_batch,
    plain_batch,
    step,
    tiny_model,
)
from tests.sweep.checks import check_text_beside_images

pytestmark = pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")


def check_on_a_mesh(data_parallel, lora):
    plain, mesh = edited(*SEVERAL), ringspan.init_mesh(cp=2)
    plain = with_lora(plain) if lora else plain
    plain.gradient_checkpointing_enable()
    model = ringspan.parallelize(copy.deepcopy(plain), mesh, data_parallel)
    batches = [padded_batch([21, 8 + replica, 13], "left", replica) for replica in range(2)]
    expected = mean([step(plain, batch) for batch in batches])
    for _ in range(2):
        result = step(model, batches[mesh.get_local_rank("dp")])
        assert_same(result | {"loss": expected["loss"]}, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("data_parallel", "lora"), list(product(["fsdp", "ddp"], [False, True])))
def test_two_replicas(ranks, data_parallel, lora):
    ranks(4, check_on_a_mesh, data_parallel, lora)


@pytest.mark.slow
def test_a_vision_encoder_that_the_layers_attend_to(ranks):
    assert ranks(2, check_text_beside_images, "blip", "fsdp")[0][0] == "exact"


def test_a_decoder_that_returns_a_tuple():
    model = edited(*SEVERAL)
    assert_exact(model, lambda each: each.model(plain_batch()["input_ids"], return_dict=False)[0].sum(), 2)


class WithDropout(LlamaForCausalLM):
    def forward(self, input_ids, labels):
        hidden = self.model(input_ids).last_hidden_state
        return F.cross_entropy(self.lm_head(F.dropout(hidden)).flatten(0, 1), labels.flatten())


def check_a_head_that_draws():
    plain = tiny_model()
    plain.__class__ = WithDropout
    model = ringspan.parallelize(plain, ringspan.init_mesh(cp=2), "ddp")
    torch.manual_seed(dist.get_rank())
    return model(**plain_batch()).item()


def test_a_head_draws_alike_on_ranks_with_different_seeds(ranks):
    first, second = ranks(2, check_a_head_that_draws)
    assert first == second


def check_a_hook_on_rank_0():
    """The other replica has no hook at all."""
    plain, batch, seen, expected = tiny_model(), plain_batch(3, 11), [], []
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2))
    plain.model.layers[1].mlp.register_forward_hook(lambda _, args, out: expected.append((args[0], out)))
    if dist.get_rank() == 0:
        handle = model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: seen.append((args[0], out)))
    for _ in range(2):
        assert_same(step(model, batch), step(plain, batch))
    if dist.get_rank() == 0:
        assert all(type(x) is torch.Tensor for x in seen[0])
        torch.testing.assert_close(seen, expected)
        handle.remove()
    assert_same(step(model, batch), step(plain, batch))
    assert len(seen) == (2 if dist.get_rank() == 0 else 0)


def test_a_hook_on_one_rank_gets_plain_tensors(ranks):
    ranks(4, check_a_hook_on_rank_0)


def test_a_hook_on_one_rank_may_change_nothing():
    def play(model):
        if model._ringspan.transport.rank == 0:
            model.model.layers[0].register_forward_hook(lambda _, __, x: 2 * x)
        with pytest.raises(UnsupportedError, match="Register it on all ranks"):
            model(**plain_batch())

    on_ring(tiny_model(), 2, play)


def check_code_on_some_ranks(ranks_with_it):
    """Every rank raises, also in the other replica, and the job can go on."""
    plain, batch = tiny_model(), plain_batch(3, 11)
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2))
    layer, has_it = model.model.layers[1], dist.get_rank() in ranks_with_it
    mlp = layer.mlp

    def expect_a_refusal(name):
        with pytest.raises(UnsupportedError, match=f"The ranks differ.*this rank: {name if has_it else 'none'}"):
            model(**batch)

    if has_it:
        mlp.forward = lambda x: type(mlp).forward(mlp, x)
    expect_a_refusal("model.layers.1.mlp")
    vars(mlp).pop("forward", None)
    if has_it:  # one more module than the other ranks have
        wrap_mlp(model)
    expect_a_refusal("model.layers.1.mlp")
    layer.mlp = mlp
    assert_same(step(model, batch), step(plain, batch))


@pytest.mark.parametrize("ranks_with_it", [[0], [1, 3], [2, 3]], ids=["one rank", "one in each ring", "one ring"])
def test_undeclared_code_on_only_some_ranks_is_refused(ranks, ranks_with_it):
    ranks(4, check_code_on_some_ranks, ranks_with_it)


def check_draws():
    def noisy(_, x):
        return x * (0.5 + random.random()) * torch.rand(len(x), 1, 1)

    def seeded_loss(seed):
        def loss(model):
            random.seed(seed), torch.manual_seed(seed)
            return model(**plain_batch(3)).loss

        return loss

    wrap_mlp(plain := tiny_model(), noisy)
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2), "ddp")
    assert_same(step(model, seeded_loss(dist.get_rank())), step(plain, seeded_loss(0)))


def test_ranks_with_different_seeds_make_the_first_one_s_draws(ranks):
    ranks(2, check_draws)


def check_refusals(sizes):
    for edit, cause in ("a_subclassed_mlp", "code that ringspan does not know"), ("a_hook_on_the_keys", "has a hook"):
        model, _ = on_mesh(edited(edit), sizes)
        with pytest.raises(UnsupportedError, match=f"{cause}. Under tensor or pipeline"):
            backward(model, plain_batch(4))
    if "tp" in sizes:
        model = tiny_model()
        model.model.layers[0].mlp.act_fn = LlamaRMSNorm(48)
        del model.model.layers[0].mlp.act_fn.weight
        with pytest.raises(UnsupportedError, match="act_fn acts across all features"):
            on_mesh(model, sizes)


@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_undeclared_code_is_refused_under_tp_and_pp(ranks, axis):
    ranks(2, check_refusals, {axis: 2})


def test_a_trainable_vector_from_outside_gets_its_full_gradient_on_each_rank():
    def gradient(model):
        vector = torch.ones(32, requires_grad=True)
        model.model.layers[0].register_forward_pre_hook(lambda _, args: (args[0] * vector,))
        model(**plain_batch(3)).loss.backward()
        return {"vector": vector.grad}

    for result in on_ring(tiny_model(), 3, gradient):
        assert_same(result, gradient(tiny_model()))


def test_choices_that_are_recorded_in_evaluation_can_be_forced_in_training():
    def route(self, x):
        self.calls += 1
        if not self.training:
            self.choices = x.argmax(-1)
        return x * (1 + F.one_hot(self.choices, 32))

    def replayed(model):
        with torch.no_grad():
            model.eval()(**plain_batch(3))
        loss = model.train()(**plain_batch(3)).loss
        assert model.model.layers[1].mlp.calls == 2  # no trial has run it
        return loss

    wrap_mlp(model := tiny_model(), route, calls=0)
    assert_exact(model, replayed, 2)


def test_a_patched_sdpa_is_called(monkeypatch):
    sdpa = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *args, **kwargs: sdpa(3 * q, *args, **kwargs))
    assert_exact(tiny_model(attention="sdpa"), packed_batch([9, 30]), 2)


def test_a_patched_function_of_a_modelling_file_sees_the_full_sequence(monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", lambda x: x.flip(2))
    assert_exact(tiny_model(attention="sdpa"), plain_batch(3), 2)


def test_a_cache_raises_when_it_is_used():
    def play(model):
        outputs = model(plain_batch()["input_ids"])
        (cache,) = (value for name, value in outputs.items() if name != "logits")
        with pytest.raises(UnsupportedError, match="This cache is empty"):
            cache.get_seq_length()

    on_ring(edited("a_subclassed_mlp"), 2, play)


def test_prompt_tuning():
    model = get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5))
    assert_exact(model, padded_batch([21, 8, 13], "right"), 2)


WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": lambda: tiny_model(attention="sdpa"),
    "gemma3": lambda: tiny_model("gemma3_text", attention="sdpa", **WINDOWS),
    "gemma2": lambda: tiny_model("gemma2", attn_logit_softcapping=0.5, **WINDOWS),
    "gpt2": lambda: tiny_model("gpt2", attention="sdpa", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0),
    "gpt_oss": lambda: tiny_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, **WINDOWS),
    "mixtral": lambda: tiny_model("mixtral", attention="sdpa", output_router_logits=True),
    "dynamic RoPE": lambda: tiny_model(
        max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    ),
    "latent": latent_model,
    "indexer": lambda: indexed("deepseek_v32"),
    "delta net": lambda: hybrid("qwen3_5_text"),
    "mamba": lambda: hybrid("bamba"),
}
BATCHES = {"rows": plain_batch(3, 21), "left": padded_batch([21, 8, 13], "left")}


def eager_with_sdpas_padding(module, q, k, v, mask, plain=modeling_gemma2.eager_attention_forward, **settings):
    """A query that sees no key gets zeros, and not the mean of all values."""
    out, weights = plain(module, q, k, v, mask, **settings)
    return out * (mask == 0).any(-1).transpose(1, 2)[..., None], weights


@pytest.mark.parametrize(
    ("family", "hooked", "batch"),
    cases(
        FAMILIES,
        ["layers", "all"],
        BATCHES,
        quick=[("gemma3", "layers", "left"), ("mixtral", "all", "rows"), ("delta net", "layers", "rows")],
    ),
)
def test_hooks_in_each_kind_of_model(family, hooked, batch, monkeypatch):
    def centre(_, __, x):
        return (
            x - 0.1 * x.mean(1, keepdim=True)
            if isinstance(x, torch.Tensor) and x.ndim == 3 and x.is_floating_point()
            else None
        )

    model = FAMILIES[family]()
    if batch == "left" and family not in ("gemma2", "gpt_oss"):  # where the kernels differ, padding gets SDPA's values
        model.set_attn_implementation("sdpa")
    for name, module in model.base_model.named_modules():
        if name.count(".") == 1 or (hooked == "all" and name):
            module.register_forward_hook(centre)
    results = on_ring(model, 3, lambda sharded: step(sharded, BATCHES[batch]))
    if (family, hooked) == ("gemma2", "layers"):  # attention is on the ring, and transformers' SDPA has no softcap
        monkeypatch.setattr(modeling_gemma2, "eager_attention_forward", eager_with_sdpas_padding)
    assert all(result["loss"] == results[0]["loss"] for result in results)
    assert_same(mean(results), step(model, BATCHES[batch]))


def test_a_hook_for_all_modules():
    def shift(module, _, x):
        return x + x[:, :1] if type(module).__name__ == "LlamaRMSNorm" else None

    with torch.nn.modules.module.register_module_forward_hook(shift):
        assert_exact(tiny_model(attention="sdpa"), plain_batch(3), 2)


@pytest.mark.parametrize("kind", ["llava", slow("gemma3"), slow("qwen3_vl"), slow("gemma4")])
def test_images(kind):
    model = media_model(kind)
    model.get_decoder().layers[0].register_forward_hook(lambda _, __, x: x + x[:, -1:])
    assert_exact(model, media_batch(model, images=(1, 2), rows=2), 2)


def test_generation():
    assert_generates(edited("a_mean_over_tokens").eval(), 2, **prompts(14, 3), do_sample=True)


def test_a_declared_class_takes_the_fast_path_and_its_subclass_does_not():
    @ringspan.declare
    class Doubled(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            self.seen = x
            return 2 * self.inner(x)

    class Overriding(Doubled):
        def forward(self, x):
            return super().forward(x)

    def seen(model):
        model(**plain_batch(3, 20))
        return model.model.layers[0].mlp.seen

    for cls, kind, shape in (Doubled, torch.Tensor, (1, 30, 32)), (Overriding, ShardedTensor, (3, 20, 32)):
        model = tiny_model()
        model.model.layers[0].mlp = cls(model.model.layers[0].mlp)
        assert [(type(x), x.shape) for x in on_ring(model, 2, seen)] == [(kind, shape)] * 2
        assert_exact(model, plain_batch(3), 2)


@pytest.mark.parametrize("names", [SEVERAL, ("a_hook_on_the_keys", "sdpa_that_ignores_the_mask")])
@pytest.mark.parametrize("batch", [packed_batch([9, 30]), padded_batch([21, 8], "left")], ids=["packed", "padded"])
def test_usual_code_gathers_nothing(names, batch):
    warnings.simplefilter("error", PerformanceWarning)
    assert_exact(edited(*names), batch, 2)
