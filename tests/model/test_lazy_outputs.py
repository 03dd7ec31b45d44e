"""Logits beside labels, `logits_to_keep` and the cache, against the untouched model."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import convert_to_fp32
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel

import ringspan
from ringspan import RingError, UnsupportedError
from ringspan.sharded import ShardedTensor, all_plain
from ringspan_patches.model.head import alone, deferred
from tests.model.test_padding import LEFT, tokens_computed, with_sdpa
from tests.support.breadth import slow
from tests.support.models import (
    VOCABULARY,
    assert_exact,
    assert_same,
    mean,
    on_ring,
    plain_batch,
    step,
    tiny_model,
)
from tests.support.prefixes import GROUP, shared_batch
from tests.support.watching import tokens_in_linear_layers

BATCHES = {"plain": plain_batch(3, 17), "padded": LEFT, "shared": shared_batch(GROUP)}


def with_z_loss(batch):
    def loss(model):
        result = model(**batch)
        with torch.no_grad():
            accuracy = (result.logits.argmax(-1) % 2).float().mean()
        return result.loss + accuracy + 0.1 * result.logits.logsumexp(-1).square().mean()

    return loss


@pytest.mark.parametrize(("batch", "kind"), [("plain", "auto"), ("padded", "sharded"), slow("shared", "auto")])
def test_a_loss_on_the_logits_beside_the_models_own(batch, kind):
    assert_exact(with_sdpa(), with_z_loss(BATCHES[batch]), 2, outputs=kind)


def test_only_the_head_is_trained():
    model = with_sdpa()
    model.model.requires_grad_(False)
    assert_exact(model, with_z_loss(LEFT), 2)


def test_a_batch_whose_padding_was_skipped_runs_again_once():
    def calls(model):
        model(**LEFT).loss.backward()
        for _ in range(2):
            model(**LEFT).logits.sum()

    assert tokens_computed(tiny_model(), calls) == [64, 64, 90, 90]


def test_the_second_run_has_the_first_ones_adapters():
    def logits(model):
        with model.disable_adapter():
            result = model(**LEFT)
        return result.logits.detach()

    model = get_peft_model(with_sdpa(), LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    torch.testing.assert_close(on_ring(model, 2, logits), [logits(model)] * 2)


def test_walking_over_the_outputs_computes_nothing_and_keeps_nothing(monkeypatch):
    monkeypatch.setattr(deferred.DeferredOutputs, "_begin_a_read", None)

    def walk(model):
        with torch.autocast("cpu", torch.bfloat16):
            result = convert_to_fp32(model(**LEFT))
        seen = result.logits.shape, result.logits.dtype, result.logits.requires_grad, list(result)[:2]
        loss, logits = result.loss, weakref.ref(result.logits)
        del result
        return *seen, logits(), loss.requires_grad

    gc.disable()
    try:
        expected = (3, 30, VOCABULARY), torch.float32, True, ["loss", "logits"], None, True
        assert on_ring(tiny_model(), 2, walk) == [expected] * 2
    finally:
        gc.enable()


def test_large_logits_stay_sharded(monkeypatch):
    def kind(model):
        return type(model(**plain_batch()).logits.float() * 2)

    assert on_ring(tiny_model(), 2, kind) == [torch.Tensor] * 2
    monkeypatch.setattr(alone, "LARGE_LOGITS", 0)
    assert on_ring(tiny_model(), 2, kind) == [ShardedTensor] * 2


def test_beside_a_sharded_tensor():
    def loss(model):
        sharded = model(plain_batch(seed=1)["input_ids"]).logits
        return (sharded * model(**plain_batch()).logits).mean()

    assert_exact(tiny_model(), loss, 2, outputs="sharded")


@torch.no_grad()
def by_hand(model):
    model.model.norm.weight.add_(1)


CHANGES = {
    "an optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.1, fused=True).step(),
    "by hand": by_hand,
    "through data": lambda model: model.lm_head.weight.data.mul_(1.01),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_read_after_the_weights_have_changed(change):
    def read(model):
        early, late = model(**plain_batch()), model(**plain_batch())
        early.loss.backward()
        before = early.logits.clone()
        CHANGES[change](model)
        with pytest.raises(UnsupportedError, match="have changed since their forward"):
            late.logits.argmax(-1)
        return early.logits.equal(before)

    assert on_ring(tiny_model(), 1, read) == [True]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize(
    "use",
    [
        lambda result: Reversed.apply(result.logits).sum().backward(),
        lambda result: torch.utils.checkpoint.checkpoint(torch.sum, result.logits, use_reentrant=True).backward(),
        lambda result: result.logits.retain_grad(),
        lambda result: result.logits.register_hook(lambda grad: grad),
        lambda result: torch.autograd.grad(result.loss, result.logits, allow_unused=True),
    ],
)
def test_a_gradient_that_would_be_lost_is_refused(use):
    with pytest.raises(UnsupportedError, match="Pass output_logits=True"):
        on_ring(tiny_model(), 1, lambda model: use(model(**plain_batch())))


@pytest.mark.parametrize(
    "keep", [9, torch.tensor([20, 3, 28, 29]), slow(torch.arange(30) > 24), slow(torch.tensor([25, 25, 29]))]
)
def test_logits_to_keep_with_labels(keep):
    labels = LEFT["input_ids"][:, slice(-keep, None) if isinstance(keep, int) else keep]
    batch = LEFT | {"labels": labels, "logits_to_keep": keep}
    assert_exact(with_sdpa(), with_z_loss(batch), 2)


def test_logits_to_keep_leaves_the_loss_in_tiles(monkeypatch):
    monkeypatch.setattr("ringspan.nn.loss.tile_size", lambda width: 7)
    batch = LEFT | {"labels": LEFT["labels"][:, -20:], "logits_to_keep": 20}
    assert_exact(tiny_model(), batch, 2)

    def most_tokens(model):
        with tokens_in_linear_layers(VOCABULARY) as seen:
            step(model, batch)
        return max(seen)

    assert on_ring(tiny_model(), 2, most_tokens) == [7, 7]
    with pytest.raises(ValueError, match="like the logits that logits_to_keep leaves"):
        on_ring(tiny_model(), 1, lambda model: model(**LEFT, logits_to_keep=20))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_cache_raises_when_it_is_used(with_gradients):
    ids = plain_batch()["input_ids"]

    def fields(model):
        return list(model(ids, output_hidden_states=True)), list(model(ids, use_cache=False))

    def decode(model):
        with torch.set_grad_enabled(with_gradients):
            cache = model(ids[:, :-1]).past_key_values
            with pytest.raises(UnsupportedError, match=r"This cache is empty|cache cannot be sharded"):
                model(ids[:, -1:], past_key_values=cache)
            with pytest.raises(UnsupportedError, match="This cache is empty"):
                cache.get_seq_length()
        return fields(model)

    assert on_ring(tiny_model(), 2, decode) == [fields(tiny_model())] * 2


def test_no_trial_runs_a_hook_for_all_modules():
    def tokens_in_the_head(model):
        seen = []

        def hook(module, args, output):
            seen.extend([args[0].shape[1]] if module is model.lm_head else [])

        with torch.nn.modules.module.register_module_forward_hook(hook), pytest.warns(UserWarning, match="has a hook"):
            model(**plain_batch())
        return seen

    assert on_ring(tiny_model(), 1, tokens_in_the_head) == [[40]]


# Real ranks


def check_steps(data_parallel, cp):
    """Only the first ring's batch is padded, and the logits are read before the backward, after it, or not at all."""
    plain = with_sdpa(tie_word_embeddings=True)
    mesh = ringspan.init_mesh(cp=cp)
    model = ringspan.parallelize(copy.deepcopy(plain), mesh, None if data_parallel == "own" else data_parallel)
    call = DistributedDataParallel(model, find_unused_parameters=True) if data_parallel == "own" else model
    unpadded = plain_batch(3, 30) | {"attention_mask": torch.ones(3, 30, dtype=torch.long)}
    batches = [LEFT, *[unpadded] * (dist.get_world_size() // cp - 1)]
    batch, optimizers = batches[dist.get_rank() // cp], [torch.optim.SGD(x.parameters(), 0.1) for x in (model, plain)]
    for make_loss in lambda batch: lambda model: model(**batch).loss, with_z_loss, with_z_loss:
        expected = mean([step(plain, make_loss(each)) for each in batches])
        result = step(model, lambda _: make_loss(batch)(call))  # noqa: B023
        assert_same(result | {"loss": expected["loss"]}, expected)
        for name, weight in plain.named_parameters():
            weight.grad = expected[name]
        for optimizer in optimizers:
            optimizer.step()
    result = call(**batch)
    result.loss.backward()
    torch.testing.assert_close(all_plain(result.logits + 0), plain(**batch).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("world", "data_parallel", "cp"), [(2, "fsdp", 2), slow(2, "ddp", 2), slow(2, "own", 2), slow(4, "fsdp", 2)]
)
def test_training_on_real_ranks(ranks, world, data_parallel, cp):
    ranks(world, check_steps, data_parallel, cp)


def check_a_read_on_one_rank():
    model = ringspan.parallelize(tiny_model(), ringspan.init_mesh(cp=2), "fsdp")
    patience, deferred.PATIENCE = deferred.PATIENCE, 0
    result = model(**plain_batch())
    if dist.get_rank() == 0:
        with pytest.raises(RingError, match="only some have read them"):
            print(result.logits)
    deferred.PATIENCE = patience
    result.loss.backward()  # in which the other rank has been waiting
    torch.testing.assert_close(result.logits + 0, tiny_model()(**plain_batch()).logits, atol=1e-4, rtol=0)


def test_a_read_on_one_rank_raises_and_the_ring_goes_on(ranks):
    ranks(2, check_a_read_on_one_rank)


class WithZLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.scale = model, torch.nn.Parameter(torch.ones(1))

    def forward(self, batch):
        return (with_z_loss(batch)(self.model) * self.scale).sum()


def check_other_callers(kind):
    def built():
        model = with_sdpa()
        if kind == "checkpointing":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return WithZLoss(model) if kind == "a wrapper" else model

    mesh = ringspan.init_mesh(cp=2, tp=dist.get_world_size() // 2)
    model = ringspan.parallelize(built(), mesh, "fsdp")
    call = torch.compile(model, backend="eager") if kind == "compiled" else model
    for batch in plain_batch(3, 30), LEFT:
        loss = (lambda model: model(batch)) if kind == "a wrapper" else with_z_loss(batch)  # noqa: B023
        assert_same(step(model, lambda _: loss(call)), step(built(), loss))  # noqa: B023


@pytest.mark.slow
@pytest.mark.parametrize(("world", "kind"), [(2, "a wrapper"), (2, "checkpointing"), (2, "compiled"), (4, "tp")])
def test_other_callers_under_fsdp(ranks, world, kind):
    ranks(world, check_other_callers, kind)
