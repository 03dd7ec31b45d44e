"""Outputs at padded positions, against the untouched model with sdpa."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import (
    CONFIG_MAPPING,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

import ringspan
from ringspan import UnsupportedError
from tests.model.test_families import NO_DROPOUT
from tests.model.test_hybrids import HYBRIDS, MINIMAX
from tests.model.test_position_bias import biased
from tests.parallel.test_pipeline import assert_step
from tests.parallel.training import on_mesh
from tests.support.breadth import slow
from tests.support.indexed import indexed, needs_indexers
from tests.support.latent import latent_model
from tests.support.media import media_batch, media_model
from tests.support.models import assert_exact, assert_same, on_ring, padded_batch, shards_of, step, tiny_model
from tests.support.prefixes import GROUP, shared_batch

LEFT, RIGHT = (padded_batch([11, 30, 23], side) for side in ("left", "right"))
INSIDE = RIGHT | {"attention_mask": RIGHT["attention_mask"].index_fill(1, torch.arange(4, 8), 0)}
BATCHES = {"left": LEFT, "right": RIGHT, "inside": INSIDE}


def with_sdpa(kind="llama", *auto, **changes):
    """A query that sees only padding gets zeros from sdpa, and the mean of all values from eager attention."""
    return tiny_model(kind, *auto, attention="sdpa", **changes)


def unlabelled(batch):
    return {name: x for name, x in batch.items() if name != "labels"}


def unmasked_loss(batch):
    def loss(model):
        outputs = model(**unlabelled(batch))[0]
        return (outputs * torch.linspace(0, 1, outputs.shape[1])[:, None]).logsumexp(-1).square().mean()

    return loss


def tokens_computed(model, call, **options):
    def count(sharded):
        shards = shards_of(sharded)
        call(sharded)
        return [shard.count for shard in shards]

    return [sum(each) for each in zip(*on_ring(model, 2, count, **options), strict=True)]


@pytest.mark.parametrize(("side", "outputs"), [("left", "auto"), ("inside", "sharded"), slow("right", "auto")])
def test_a_loss_that_ignores_the_mask(side, outputs):
    assert_exact(with_sdpa(), unmasked_loss(BATCHES[side]), 3, outputs=outputs)


def test_mean_pooling_without_gradients():
    @torch.no_grad()
    def pooled(model):
        return model(**unlabelled(LEFT)).last_hidden_state.mean(1)

    model = with_sdpa("llama", AutoModel).eval()
    torch.testing.assert_close(on_ring(model, 2, pooled), [pooled(model)] * 2)


MODELS = {
    "softcap": lambda: tiny_model("gemma2", attn_logit_softcapping=1.5),
    "window": lambda: with_sdpa("mistral", sliding_window=7),
    "sinks": lambda: tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=2),
    "positions from the mask": lambda: with_sdpa("opt", ffn_dim=48, word_embed_proj_dim=32, dropout=0.0),
    "positions from the IDs": lambda: with_sdpa("roberta", AutoModelForMaskedLM, **NO_DROPOUT),
    "latent": latent_model,
    "lightning": lambda: with_sdpa("minimax", **MINIMAX),
    "indexer": lambda: indexed("deepseek_v32"),
    "position bias": lambda: biased("inkling_text"),
    **{kind: lambda kind=kind: tiny_model(kind, **HYBRIDS[kind]) for kind in HYBRIDS},
}
QUICK = "softcap", "lfm2"


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in MODELS])
def test_each_kind_of_layer(name):
    if (name in ("indexer", "position bias") and needs_indexers.args[0]) or (
        name in HYBRIDS and name not in CONFIG_MAPPING
    ):
        pytest.skip("This version of transformers has no such model.")
    assert_exact(MODELS[name](), unmasked_loss(INSIDE), 2)


def test_rows_that_begin_alike():
    with pytest.warns(ringspan.PerformanceWarning, match="its padding is computed too"):
        assert_exact(with_sdpa(), unmasked_loss(shared_batch(GROUP)), 2)


@pytest.mark.slow
def test_compiled_layers():
    def loss(model):
        for layer in model.model.layers if hasattr(model, "_ringspan") else ():
            layer.compile(backend="eager")
        return unmasked_loss(LEFT)(model)

    assert_exact(with_sdpa(), loss, 1)


@pytest.mark.parametrize(("training", "skip_padding"), [(True, False), (True, True), slow(False, False)])
def test_labels_that_are_predicted_from_padding(training, skip_padding):
    assert_exact(with_sdpa().train(training), LEFT | {"labels": LEFT["input_ids"]}, 2, skip_padding=skip_padding)


@pytest.mark.parametrize(
    ("kind", "auto", "batch"),
    [
        ("llama", AutoModelForSequenceClassification, RIGHT | {"labels": torch.tensor([0, 1, 1])}),
        slow("bert", AutoModelForSequenceClassification, LEFT | {"labels": torch.tensor([0, 1, 1])}),
        slow("bert", AutoModelForTokenClassification, RIGHT | {"labels": torch.arange(90).view(3, 30) % 2}),
        slow(
            "bert",
            AutoModelForQuestionAnswering,
            unlabelled(RIGHT) | dict.fromkeys(["start_positions", "end_positions"], torch.arange(3)),
        ),
    ],
)
def test_stock_heads_that_read_padding(kind, auto, batch):
    assert_exact(with_sdpa(kind, auto, pad_token_id=1, **NO_DROPOUT | {"classifier_dropout": 0.0}), batch, 2)


def test_padding_is_skipped_where_nobody_gets_outputs_there():
    def calls(model):
        model(**LEFT)
        ringspan.token_logprobs(model, **unlabelled(LEFT))
        model(**LEFT, output_hidden_states=True)
        model(**unlabelled(LEFT))

    assert tokens_computed(tiny_model(), calls) == [64, 64, 90, 90]
    assert tokens_computed(tiny_model(), calls, skip_padding=True) == [64] * 4
    classifier = tiny_model(auto=AutoModelForSequenceClassification)
    assert tokens_computed(classifier, lambda model: model(**unlabelled(LEFT))) == [64]


@pytest.mark.parametrize("labelled", [False, True])
def test_with_skip_padding_a_loss_must_leave_it_out(labelled):
    def logits(model):
        return model(**LEFT if labelled else unlabelled(LEFT)).logits

    def masked(model):
        return cross_entropy(logits(model)[:, :-1].mT, LEFT["labels"][:, 1:])

    assert_exact(tiny_model(), masked, 2, skip_padding=True)
    with pytest.raises(UnsupportedError, match=r"depends on outputs at padding .* skip_padding=False"):
        on_ring(tiny_model(), 2, lambda model: step(model, lambda _: logits(model).exp().mean()), skip_padding=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llava", "qwen3_vl", "gemma3"])
def test_beside_images(kind):
    model = media_model(kind)
    batch = media_batch(model, images=(1, 2, 3))
    batch["attention_mask"] = torch.ones_like(batch["input_ids"]) * batch.get("attention_mask", 1)
    batch["attention_mask"][0, -2:] = 0
    assert_exact(model, unmasked_loss(batch), 2)


def check_tensor_parallel():
    model, _ = on_mesh(with_sdpa(), {"cp": 2, "tp": 2})
    assert_same(step(model, unmasked_loss(LEFT)), step(with_sdpa(), unmasked_loss(LEFT)))


def check_pipeline():
    batch = padded_batch([30, 30, 11, 23], "left")  # only the second micro-batch has padding
    pipe, _ = on_mesh(with_sdpa(), {"pp": 2, "cp": 2}, microbatches=2)
    for each in batch | {"labels": batch["input_ids"]}, batch:
        assert_step(pipe, [each], step(with_sdpa(), each))


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_tensor_parallel, check_pipeline])
def test_on_other_axes(ranks, check):
    ranks(4, check)
