"""The router's auxiliary loss over micro-batches and stages, against the whole batch in one process."""

import copy
from functools import partial
from types import MethodType
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import MixtralForCausalLM
from transformers.models.mixtral import modeling_mixtral

import ringspan
from ringspan import UnsupportedError
from ringspan.sharded import ShardedTensor
from ringspan_patches.parallel.pipeline import router_loss
from tests.parallel.test_experts import FAMILIES, ON_EXPERTS
from tests.parallel.test_pipeline import assert_step, assert_uneven_step
from tests.parallel.training import check_training, on_mesh, packed_rows
from tests.support.breadth import slow
from tests.support.liger import fused_loss_in_torch
from tests.support.models import assert_same, mean, padded_batch, plain_batch, step, tiny_model

ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}


def routed(kind="mixtral", **changes):
    return tiny_model(kind, **FAMILIES[kind] | ROUTED | changes)


@pytest.mark.parametrize(
    ("world", "sizes", "kind", "settings"),
    [
        (4, {"pp": 2, "cp": 2}, "mixtral", {"expert_parallel": 2, "microbatches": 2}),
        slow(2, {"cp": 2}, "mixtral", {"microbatches": 4, "reentrant": False, "offload": True}),
        slow(4, {"pp": 2}, "qwen3_moe", {"expert_parallel": 2, "tile_tokens": 7, "reentrant": False}),
        slow(4, {"pp": 2, "tp": 2}, "mixtral", {}),
        slow(4, {"pp": 2, "cp": 2}, "qwen3_moe", {"outputs": "whole"}),
        slow(4, {"pp": 2, "cp": 2}, "mixtral", {"outputs": "sharded", "lora": ON_EXPERTS}),
        slow(2, {"pp": 2}, "deepseek_v3", {}),  # it has router logits, and no loss on them
    ],
)
def test_training_equals_one_process(ranks, world, sizes, kind, settings):
    ranks(world, check_training, sizes, kind, FAMILIES[kind] | ROUTED, **settings)


def check_batches(sizes, **changes):
    plain = routed("qwen3_moe", tie_word_embeddings=True, **changes)
    pipe, _ = on_mesh(copy.deepcopy(plain), sizes, microbatches=2)

    assert_uneven_step(pipe, plain, [[1, 9], [30]])

    lopsided = plain_batch(2, 16) | {"use_cache": True}
    lopsided["input_ids"][0] = 5  # so the micro-batches choose different experts
    once = step(plain, lopsided)
    assert_step(pipe, [lopsided, lopsided], {name: 2 * value for name, value in once.items()})

    switched_off = lopsided | {"output_router_logits": False}
    assert_step(pipe, [switched_off], step(plain, switched_off))

    padded = padded_batch([3, 17], "right")
    with torch.no_grad():
        assert_same({"loss": pipe.eval().step(padded)}, {"loss": plain.eval()(**padded).loss})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "sizes", "changes"),
    [
        (2, {"cp": 2}, {}),
        (2, {"pp": 2}, {"mlp_only_layers": [0]}),  # a stage with no router
        (4, {"pp": 2, "cp": 2}, {"mlp_only_layers": [1]}),
    ],
)
def test_uneven_microbatches_accumulation_and_evaluation(ranks, world, sizes, changes):
    ranks(world, check_batches, sizes, **changes)


def check_replicas_that_differ():
    plain = routed()
    batches = [packed_rows(2, replica) | {"output_router_logits": replica == 1} for replica in range(2)]
    results = [step(plain, batch) for batch in batches]
    pipe, _ = on_mesh(copy.deepcopy(plain), {}, microbatches=2)
    assert_step(pipe, [batches[dist.get_rank()]], mean(results) | {"loss": results[dist.get_rank()]["loss"]})


def test_only_one_replica_has_the_loss(ranks):
    ranks(2, check_replicas_that_differ)


def check_both_passes(sizes, **options):
    model = routed(attention_dropout=0.3, router_jitter_noise=0.3)
    routers = [layer.mlp.gate for layer in model.model.layers]

    def count_tokens(router, args, _):
        router.seen += len(args[0])

    for router in routers:
        router.register_buffer("seen", torch.zeros(()), persistent=False)
        router.register_forward_hook(ringspan.declare(count_tokens))
    pipe, mesh = on_mesh(model, sizes, microbatches=2, **options)
    pipe.step(plain_batch(2, 20))
    assert sum(router.seen for router in routers) == 2 * 2 * 20 / mesh.size()  # layers x rows x length

    def probabilities_of_both_passes():
        with patch.object(router_loss, "probability_sums", side_effect=router_loss.probability_sums) as spy:
            pipe.step(plain_batch(2, 20))
        calls = [call.args for call in spy.call_args_list[-4:]]  # two micro-batches, twice
        assert all(isinstance(logits[0], ShardedTensor) for logits, *_ in calls)
        return torch.stack([router_loss.probability_sums(*arguments) for arguments in calls]).chunk(2)

    counted, weighed = probabilities_of_both_passes()
    assert torch.allclose(counted, weighed)
    assert not torch.allclose(counted, probabilities_of_both_passes()[0])  # the next step has noise of its own


@pytest.mark.parametrize(
    ("world", "sizes", "options"), [(2, {"cp": 2}, {}), slow(4, {"pp": 2, "cp": 2}, {"tile_tokens": 4})]
)
def test_counting_draws_the_same_noise_leaves_no_trace_and_gathers_no_logits(ranks, world, sizes, options):
    ranks(world, check_both_passes, sizes, **options)


def check_reentrant_checkpoints():
    """They give the router logits no gradient, in one process too."""
    plain, batch = routed(), packed_rows(4, 0)
    plain.gradient_checkpointing_enable({"use_reentrant": True})
    assert_step(on_mesh(copy.deepcopy(plain), {"pp": 2})[0], [batch], step(plain, batch))


@pytest.mark.slow
def test_reentrant_checkpoints(ranks):
    ranks(2, check_reentrant_checkpoints)


def check_liger(sizes):
    from liger_kernel.transformers.model.mixtral import lce_forward

    model, batch = routed(), packed_rows(4, 0)
    model.forward = MethodType(lce_forward, model)
    with fused_loss_in_torch():
        assert_step(on_mesh(model, sizes, microbatches=2)[0], [batch], step(routed(), batch))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"cp": 2}, {"pp": 2}])
def test_ligers_forward(ranks, sizes):
    pytest.importorskip("liger_kernel")
    ranks(2, check_liger, sizes)


class WithZLoss(MixtralForCausalLM):
    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        outputs.loss = outputs.loss + torch.cat(outputs.router_logits).logsumexp(-1).square().mean()
        return outputs


def check_refusals():
    batch, subclassed, hooked, hooked_inside = packed_rows(4, 0), routed(), routed(), routed()
    subclassed.__class__ = WithZLoss
    if dist.get_rank() == 1:
        hooked.register_forward_hook(lambda *_: None)
        hooked_inside.model.register_forward_hook(lambda *_: None)
    cases = [(subclassed, {"cp": 2}), (hooked_inside, {"pp": 2})]
    for model, sizes in cases + [(copy.deepcopy(hooked), sizes) for sizes in ({"cp": 2}, {"pp": 2}, {})]:
        with pytest.raises(UnsupportedError, match="router logits of only one micro-batch"):
            on_mesh(model, sizes, microbatches=2)[0].step(batch)

    wrapped = routed(output_router_logits=False)
    wrapped.forward = partial(wrapped.forward, output_router_logits=True)
    with pytest.raises(UnsupportedError, match="auxiliary loss that the step did not expect"):
        on_mesh(wrapped, {"cp": 2}, microbatches=2)[0].step(batch)

    pipe, _ = on_mesh(routed(), {"pp": 2})
    usual = modeling_mixtral.load_balancing_loss_func
    patched = patch.object(modeling_mixtral, "load_balancing_loss_func", lambda *args: usual(*args) ** 2)
    with patched, pytest.raises(UnsupportedError, match="auxiliary loss that ringspan cannot split"):
        pipe.step(batch)
    assert_step(pipe, [batch], step(routed(), batch))
    assert modeling_mixtral.load_balancing_loss_func is usual


def test_other_uses_of_router_logits_stop_every_rank(ranks):
    ranks(2, check_refusals)
