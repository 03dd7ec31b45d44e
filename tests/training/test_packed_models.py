"""A stream's batches in models. Each document must count as if it ran alone, and padding not at all."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from ringspan.training import Documents, PackedStream
from tests.model.test_hybrids import HYBRIDS
from tests.parallel.test_experts import FAMILIES
from tests.parallel.test_router_loss import ROUTED
from tests.parallel.training import backward, on_mesh
from tests.support.breadth import slow
from tests.support.models import VOCABULARY, assert_same, gradients, mean, step, tiny_model
from tests.training.streams import Replica, pieces_of, read_steps

LENGTH = 24
CONFIGS = HYBRIDS | {"llama": {}, "mixtral": FAMILIES["mixtral"] | ROUTED}


@pytest.fixture
def chat(tmp_path):
    """Five rows, most with padding. One document is longer than a row, and one has no target."""
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(3, VOCABULARY, [size], generator=generator) for size in (31, 15, 14, 13, 12, 1, 5, 2, 4)]
    masks = [(torch.arange(len(each)) % 5 > 1).tolist() for each in ids]
    return Documents.write(tmp_path / "chat", [each.tolist() for each in ids], masks=masks)


def each_alone(batch):
    """The batch's loss, from its documents. Experts are balanced over them all, so there each gets a row."""
    ids, labels, count = pieces_of(batch), pieces_of(batch, "labels"), batch["num_items_in_batch"]

    def loss(model):
        if not getattr(model.config, "output_router_logits", False):
            alone = zip(ids, labels, strict=True)
            return sum(model(input_ids=x[None], labels=y[None], num_items_in_batch=count).loss for x, y in alone)
        rows = pad_sequence(ids, batch_first=True)
        targets = pad_sequence(labels, batch_first=True, padding_value=-100)
        return model(input_ids=rows, attention_mask=(rows != 0).long(), labels=targets, num_items_in_batch=count).loss

    return loss


def check_documents_alone(documents, kind, sizes, settings, packing="whole"):
    plain = tiny_model(kind, **CONFIGS[kind])
    model, mesh = on_mesh(copy.deepcopy(plain), sizes, **settings)
    (batches,), _ = read_steps(documents, 1, 4, LENGTH, mesh["dp"].size(), packing=packing)
    assert packing == "cut" or any(batch["is_padding"].any() for batch in batches)
    results = [step(plain, each_alone(batch)) for batch in batches]
    expected = mean(results) | {"loss": results[mesh.get_local_rank("dp")]["loss"]}

    loss = backward(model, next(PackedStream(documents, mesh, 4, LENGTH, packing=packing)))
    result = {"loss": loss} | gradients(model.model if hasattr(model, "step") else model)
    assert_same(result, {name: expected[name] for name in result} if "pp" in sizes else expected, 1e-4)


@pytest.mark.parametrize(
    ("world", "kind", "sizes", "settings"),
    [
        (2, "qwen3_5_text", {"cp": 2}, {}),
        (2, "qwen3_5_text", {"cp": 2}, {"microbatches": 2}),
        (2, "mixtral", {"cp": 2}, {"microbatches": 2}),
        (2, "mixtral", {}, {}),
        slow(1, "qwen3_5_text", {}, {}),
        slow(4, "qwen3_5_text", {"cp": 2}, {"microbatches": 2}),
        slow(4, "qwen3_5_text", {"pp": 2, "cp": 2}, {"microbatches": 4}),
        slow(4, "mixtral", {"pp": 2, "cp": 2}, {"microbatches": 2, "expert_parallel": 2}),
        slow(2, "mixtral", {"cp": 2}, {}),
        slow(4, "llama", {"tp": 2, "cp": 2}, {}),
        *(slow(2, kind, {"cp": 2}, {"microbatches": 2}) for kind in ("qwen3_next", "bamba", "lfm2", "jamba")),
    ],
)
def test_each_document_equals_itself_run_alone(ranks, chat, world, kind, sizes, settings):
    ranks(world, check_documents_alone, chat, kind, sizes, settings)


@pytest.mark.parametrize(
    ("world", "kind", "sizes", "settings"),
    [
        (2, "qwen3_5_text", {"cp": 2}, {}),
        slow(1, "qwen3_5_text", {}, {}),
        slow(2, "mixtral", {"cp": 2}, {}),
        slow(4, "qwen3_5_text", {"pp": 2, "cp": 2}, {"microbatches": 4}),
        *(slow(2, kind, {"cp": 2}, {"microbatches": 2}) for kind in ("qwen3_next", "bamba", "lfm2", "jamba")),
    ],
)
def test_with_cut_rows_too(ranks, chat, world, kind, sizes, settings):
    ranks(world, check_documents_alone, chat, kind, sizes, settings, "cut")


@pytest.mark.parametrize("packing", ["cut", "whole"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_plain_model_keeps_the_documents_apart(chat, attention, packing):
    model, batch = tiny_model(attention=attention), next(PackedStream(chat, Replica(), 4, LENGTH, packing=packing))
    assert_same(step(model, batch | {"use_cache": False}), step(model, each_alone(batch)))


@pytest.mark.parametrize("packing", ["cut", "whole"])
def test_a_step_without_targets_is_zero_in_a_plain_model(tmp_path, packing):
    documents = Documents.write(tmp_path / "prompts", [[5] * 9], masks=[[False] * 9])
    result = step(tiny_model(), next(PackedStream(documents, Replica(), 1, 8, packing=packing)))
    assert not any(value.any() for value in result.values())


def check_validation(documents, kind, sizes, settings):
    """The second batch has one row with tokens, so that a micro-batch or a whole replica is all padding."""
    plain = tiny_model(kind, **CONFIGS[kind] | ({"router_aux_loss_coef": 0.0} if kind == "mixtral" else {})).eval()
    model, mesh = on_mesh(copy.deepcopy(plain), sizes, **settings)
    batches = list(PackedStream(documents, mesh, 4, LENGTH, packing="whole").once())
    assert len(batches) == 2
    for batch in batches:
        with torch.no_grad():
            loss = model.step(batch) if hasattr(model, "step") else model(**batch).loss
            expected = each_alone(batch)(plain) if pieces_of(batch) else 0
        assert loss.item() == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("world", "kind", "sizes", "settings"),
    [
        (2, "llama", {}, {"microbatches": 2}),
        slow(4, "qwen3_5_text", {"cp": 2}, {}),
        slow(4, "qwen3_5_text", {"pp": 2, "cp": 2}, {"microbatches": 4}),
        slow(4, "mixtral", {"cp": 2}, {"microbatches": 2, "expert_parallel": 2}),
    ],
)
def test_validation_with_rows_of_nothing_but_padding(ranks, chat, world, kind, sizes, settings):
    ranks(world, check_validation, chat, kind, sizes, settings)


def check_two_masks(documents):
    model, mesh = on_mesh(tiny_model(), {})
    batch = next(PackedStream(documents, mesh, 1, LENGTH, packing="whole"))
    with pytest.raises(ValueError, match="is_padding takes the place of attention_mask"):
        model(**batch, attention_mask=torch.ones_like(batch["input_ids"]))


def test_two_padding_masks_are_refused(ranks, chat):
    ranks(1, check_two_masks, chat)
