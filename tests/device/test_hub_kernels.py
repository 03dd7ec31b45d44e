"""A loaded model on a GPU, where transformers swaps in hub kernels, against its torch code in one process."""

import warnings
from functools import partial
from types import MethodType

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import ringspan
from ringspan.sharded import ShardedTensor
from ringspan_patches.verify import compare
from tests.device.common import on_device, on_host
from tests.model.test_batches import each_alone
from tests.model.test_hybrids import hybrid
from tests.support import devices, hub_kernels
from tests.support.breadth import slow
from tests.support.media import media_batch, media_model
from tests.support.models import (
    assert_same,
    gradients,
    packed_batch,
    padded_batch,
    plain_batch,
    saved_and_loaded,
    step,
    switch_modes,
    tiny_model,
)
from tests.support.prefixes import GROUP, shared_batch

pytest.importorskip("transformers", "5.27")  # before, hub kernels had to be asked for
pytest.importorskip("kernels", "0.19")
pytestmark = pytest.mark.skipif(devices.chosen() == "cpu", reason="transformers has hub kernels only for GPUs")

IN_LLAMA = {"RMSNorm", "activation", "RoPE"}


def compared(build, batch, reference=None, mesh=None, tolerance=1e-5, **options):
    """Assert that the ring is exact and takes no slower path. It returns the kernels' calls in one step."""
    expected = step(build(), reference or batch)
    with hub_kernels.at_hand(), warnings.catch_warnings():
        warnings.filterwarnings("error", module="ringspan")
        model = build()
        model.use_kernels = True
        model = ringspan.parallelize(model, ringspan.init_mesh(**mesh or {"cp": 2}), **options)
        batch = batch if callable(batch) else on_device(batch)
        for _ in range(2):  # the first one has the trial runs. Each switches to evaluation and back.
            hub_kernels.calls.clear()
            assert_same({name: x.cpu() for name, x in step(model, batch).items()}, expected, tolerance)
    return dict(hub_kernels.calls)


BATCHES = {
    "packed": lambda: packed_batch([30, 5, 29]),
    "padded": lambda: padded_batch([40, 7, 23], "left"),
    "shared prefixes": lambda: shared_batch(GROUP),
    "fewer tokens than ranks": lambda: plain_batch(1, 2),
}


def text_model(kind, batch, **settings):
    return compared(partial(tiny_model, kind), BATCHES[batch](), **settings)


@pytest.mark.parametrize(
    ("kind", "batch", "options"),
    [
        ("llama", "packed", {}),
        ("qwen3", "shared prefixes", {"data_parallel": "ddp"}),
        slow("llama", "padded", {"head_parallel": 2}),
        slow("mixtral", "packed", {}),
    ],
)
def test_a_loaded_model_is_exact(ranks, device, kind, batch, options):
    for calls in ranks(2, text_model, kind, batch, **options):
        assert calls.keys() >= IN_LLAMA


def checkpointed(kind):
    model = tiny_model(kind)
    model.gradient_checkpointing_enable()
    return model


def test_the_kernels_run_in_tiles(ranks, device):
    options = {"tile_tokens": 8, "tile_kv_heads": 1, "offload": True}
    for calls in ranks(2, compared, partial(checkpointed, "qwen3"), plain_batch(1, 64), **options):
        assert {shape[1] for shape in calls["RMSNorm"] + calls["activation"]} == {8}


@pytest.mark.parametrize("kind", ["qwen3", slow("olmo2")])  # OLMo has norms right after its split layers
def test_tensor_parallelism(ranks, device, kind):
    for calls in ranks(4, text_model, kind, "packed", mesh={"cp": 2, "tp": 2}, tile_tokens=16):
        assert {shape[-1] for shape in calls["activation"]} == {24}


@pytest.mark.slow
def test_ranks_without_tokens(ranks, device):
    ranks(4, text_model, "llama", "fewer tokens than ranks", mesh={"cp": 4})


def one_sided_router():
    """All tokens go to the first two of four experts."""
    model = tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.zero_()
    return model


def test_experts_that_get_no_token(ranks, device):
    ranks(2, compared, one_sided_router, plain_batch(1, 24), expert_parallel=2)


@pytest.mark.slow
def test_images(ranks, device):
    batch = media_batch(media_model("llava"), images=(1, 2))
    for calls in ranks(2, compared, partial(media_model, "llava"), batch):
        assert calls.keys() >= IN_LLAMA


def pipelined():
    batch = plain_batch(2, 24)
    expected = step(tiny_model(), batch)["loss"]
    with hub_kernels.at_hand():
        model = tiny_model()
        model.use_kernels = True
        pipeline = ringspan.pipeline(model, ringspan.init_mesh(cp=2, pp=2), 2)
        pipeline.eval()
        pipeline.train()
        loss = pipeline.step(on_device(batch))
    assert hub_kernels.calls.keys() >= IN_LLAMA and float(loss) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.slow
def test_each_stage_of_a_pipeline_gets_the_kernels(ranks, device):
    ranks(4, pipelined)


# Recurrent layers


def hybrid_model(kind, docs, checkpointing):
    def build():
        model = hybrid(kind)
        if checkpointing:
            model.gradient_checkpointing_enable()
        return model

    batch = packed_batch(docs)
    marked = batch | {"cu_seq_lens_q": torch.tensor([0, *docs]).cumsum(0)}
    # In fp32, a delta net's gradient for A_log is off by 4e-5 in one process too.
    return compared(build, marked, each_alone(batch, docs), tolerance=2e-4, tile_tokens=16)


@pytest.mark.parametrize(
    ("kind", "kernel", "docs", "checkpointing"),
    [
        ("qwen3_5_text", "delta rule", [150, 3, 9], True),
        ("bamba", "Mamba-2", [5, 3, 4], False),
        slow("qwen3_5_text", "delta rule", [5, 3, 4], False),
        slow("bamba", "Mamba-2", [150, 3, 9], True),
    ],
)
def test_recurrent_layers_run_on_the_shard(ranks, device, kind, kernel, docs, checkpointing):
    for calls in ranks(2, hybrid_model, kind, docs, checkpointing):
        assert {"convolution", kernel} <= calls.keys()
        assert len(calls[kernel]) == 1 or max(docs) > 100, "short documents trade heads, and go in one call"


def swapped_in_late():
    """As on a GB10, where the hub has the whole delta net. Here it comes after the trial runs."""
    batch = plain_batch(1, 24)
    expected = step(hybrid("qwen3_5_text"), batch)
    with hub_kernels.at_hand():
        model = ringspan.parallelize(hybrid("qwen3_5_text"), ringspan.init_mesh(cp=2))
        model(**on_device(batch)).loss.backward()
        model.set_use_kernels(True, kernel_config=hub_kernels.whole_delta_net())
        with pytest.warns(UserWarning, match="gathered sequence"):
            result = step(model, on_device(batch))
    assert hub_kernels.calls["whole delta net"]
    assert_same({name: x.cpu() for name, x in result.items()}, expected, 2e-4)


def test_a_kernel_for_a_whole_recurrent_layer_gets_the_whole_sequence(ranks, device):
    ranks(2, swapped_in_late)


# Sharded outputs, which have no memory


def masked_lm():
    return tiny_model("bert", transformers.AutoModelForMaskedLM, hidden_dropout_prob=0, attention_probs_dropout_prob=0)


def loss_on_logits(model):
    ids = plain_batch(2, 20)["input_ids"].to(model.device)
    logits = model(input_ids=ids).logits
    assert isinstance(logits, ShardedTensor) == logits.is_cuda
    return cross_entropy(logits.flatten(0, 1), ids.flatten(), label_smoothing=0.1)


def logit_lens(model, tokens=slice(None)):
    """A loss on an early layer, through the final norm."""
    ids = plain_batch(2, 20)["input_ids"].to(model.device)
    outputs = model(input_ids=ids, labels=ids, output_hidden_states=True)
    return outputs.loss + model.model.norm(outputs.hidden_states[1][:, tokens])[..., :3].sin().mean()


@pytest.mark.parametrize(
    ("build", "loss", "data_parallel"),
    [
        (masked_lm, loss_on_logits, "fsdp"),
        (tiny_model, logit_lens, "ddp"),
        slow(tiny_model, partial(logit_lens, tokens=slice(3)), "ddp"),
    ],
)
def test_sharded_outputs_reach_the_kernels_as_local_tokens(ranks, device, build, loss, data_parallel):
    for calls in ranks(2, compared, build, loss, data_parallel=data_parallel, outputs="sharded"):
        assert all(shape[:-1].numel() < 40 for shape in calls["activation"] + calls.get("RMSNorm", []))


def classifier():
    heads = {"num_labels": 3, "pad_token_id": 0, "cls_token_id": 1, "sep_token_id": 2, "classifier_pooling": "mean"}
    return tiny_model("modernbert", transformers.AutoModelForTokenClassification, **heads)


@pytest.mark.slow
def test_a_classifiers_head_stays_on_the_shard(ranks, device):
    batch = plain_batch(1, 40)
    for calls in ranks(2, compared, classifier, batch | {"labels": batch["labels"] % 3}):
        assert all(shape[:-1].numel() == 20 for shape in calls["activation"])


# What is not the hub's


def centred(norm, x):
    return norm.weight * (x - x.mean(1, keepdim=True))


def replaced_after_the_swap():
    with hub_kernels.at_hand():
        model = tiny_model()
        model.use_kernels = True
        model = switch_modes(ringspan.parallelize(model, ringspan.init_mesh(cp=2), tile_tokens=4))
        batch, norm = on_device(plain_batch()), model.model.norm
        model(**batch).loss.backward()
        norm.forward = MethodType(centred, norm)
        model.zero_grad()
        (loss := model(**batch).loss).backward()  # with no switch of modes, which would put the hub's forward back
        result = {"loss": loss.detach()} | gradients(model)
    plain = tiny_model()
    plain.model.norm.forward = MethodType(centred, plain.model.norm)
    assert_same(on_host(result), step(plain, plain_batch()))


def test_a_forward_that_replaces_a_hub_kernel_is_not_trusted(ranks, device):
    ranks(2, replaced_after_the_swap)


def test_verify_can_retry_in_float64(device, monkeypatch):
    monkeypatch.setattr("ringspan_patches.verify.function.TOLERANCE", 1e-9)
    monkeypatch.setattr(compare, "NEAR_MISS", 1e6)
    with hub_kernels.at_hand():
        model = saved_and_loaded(tiny_model()).to(device).train()
        outcome = ringspan.verify(model, on_device(plain_batch()))
    assert outcome.exact and outcome.precision == "fp64" and hub_kernels.calls.keys() >= IN_LLAMA
