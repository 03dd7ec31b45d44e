"""Every kind of batch, and what callers get back."""

import copy
import warnings

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

from ringspan import declare
from ringspan.attention.executor import Executor
from tests.support.breadth import slow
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


def each_alone(batch, docs):
    """The packed batch's loss, from its documents one at a time."""

    def loss(model):
        count = (batch["labels"] != -100).sum()
        parts = [ids for ids in batch["input_ids"].split(docs, dim=1) if ids.shape[1] > 1]
        return sum(model(input_ids=ids, labels=ids, num_items_in_batch=count).loss for ids in parts)

    return loss


@pytest.mark.parametrize("cp", [slow(2), 3, slow(4)])
def test_every_short_length(cp):
    model, batches = tiny_model(num_hidden_layers=1), [plain_batch(1, length) for length in range(2, 34)]
    results = on_ring(model, cp, lambda sharded: [step(sharded, batch) for batch in batches])
    for batch, ranks in zip(batches, zip(*results, strict=True), strict=True):
        assert_same(mean(ranks), step(model, batch))


@pytest.mark.parametrize("docs", [[12, 5, 20, 3, 9], [1, 2, 9, 52], [137, 41, 89, 3]])
@pytest.mark.parametrize("kind", ["llama", slow("gpt2")])
@pytest.mark.parametrize("marker", ["position_ids", "cu_seq_lens"])
def test_packed_documents_equal_each_alone(docs, kind, marker):
    batch = packed_batch(docs)
    del batch["use_cache"]
    if marker == "cu_seq_lens":
        del batch["position_ids"]
        edges = torch.tensor([0, *docs]).cumsum(0).int()
        batch |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": max(docs), "max_length_k": max(docs)}
    assert_exact(tiny_model(kind).eval(), batch, 4, reference=each_alone(batch, docs))


def test_editing_one_document_changes_no_other():
    batch = packed_batch([12, 25, 9])
    edited = batch | {"input_ids": batch["input_ids"].index_fill(1, torch.arange(12, 37), 5)}
    before, after = on_ring(tiny_model().eval(), 3, lambda model: [model(**b).logits for b in (batch, edited)])[0]
    assert (before != after).any(-1)[0].tolist() == [False] * 12 + [True] * 25 + [False] * 9


@pytest.mark.parametrize("side", ["left", slow("right")])
@pytest.mark.parametrize("kind", ["llama", "opt"])
def test_padding_is_left_out_of_the_work(side, kind):
    model, batch = tiny_model(kind, ffn_dim=48, word_embed_proj_dim=32, dropout=0.0), padded_batch([11, 40, 64], side)
    assert_exact(model, batch, 4)

    def tokens_embedded(sharded):
        seen = []
        sharded.get_input_embeddings().register_forward_hook(declare(lambda _, args, out: seen.append(args[0].numel())))
        sharded(**batch)
        return seen[-1]

    assert sum(on_ring(model, 4, tokens_embedded)) == 11 + 40 + 64


def test_padding_inside_a_row_counts_towards_a_window():
    batch = padded_batch([30], "right")
    batch["attention_mask"][0, 8:12] = 0
    batch["labels"][0, 8:13] = -100
    assert_exact(tiny_model("mistral", sliding_window=7), batch, 3)


@pytest.mark.parametrize("use_cache", [True, False])
def test_positions_with_a_gap(use_cache):
    """transformers splits the row there only when it keeps no cache."""
    positions = torch.cat([torch.arange(5, 20), torch.arange(100, 125)])[None]
    assert_exact(tiny_model(), plain_batch(2) | {"position_ids": positions, "use_cache": use_cache}, 3)


def test_resets_beside_a_mask_warn_and_follow_the_plain_model():
    with pytest.warns(UserWarning, match="then see each other"):
        assert_exact(tiny_model(), packed_batch([9, 20]) | {"attention_mask": torch.ones(1, 29)}, 2)


@pytest.mark.parametrize("own_shift", [False, True])
@pytest.mark.parametrize("targets", [list(range(8, 64, 8)), [61, 62, 63]])
def test_targets_at_chunk_edges_or_on_one_rank(targets, own_shift):
    batch = plain_batch(1, 64)
    batch["labels"] = torch.full((1, 64), -100).index_copy(1, torch.tensor(targets), batch["labels"][:, targets])
    if own_shift:
        batch |= {"shift_labels": batch["labels"].roll(-1), "labels": batch["input_ids"]}
    assert_exact(tiny_model(), batch, 4)


def test_no_target_gives_zero_gradients():
    batch = plain_batch(1, 64) | {"labels": torch.full((1, 64), -100)}
    for result in on_ring(tiny_model(), 4, lambda model: step(model, batch)):
        assert len(result) == 1 + len(list(tiny_model().parameters()))
        assert all((value == 0).all() for value in result.values())


def test_num_items_in_batch():
    assert_exact(tiny_model(), plain_batch() | {"num_items_in_batch": torch.tensor(123)}, 2)


def test_inputs_embeds_get_their_gradient():
    batch = plain_batch(3, 13)

    def loss(model):
        return model(inputs_embeds=2 * model.get_input_embeddings()(batch["input_ids"]), labels=batch["labels"]).loss

    assert_exact(tiny_model(), loss, 2)


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModel])
def test_outputs_are_whole_ordered_and_differentiable(auto):
    ids = plain_batch(3, 17)["input_ids"]

    def loss(model):
        outputs = model(ids, output_hidden_states=True)
        ramp = torch.linspace(0, 1, 3 * 17).view(3, 17, 1)
        return sum((ramp * x).square().mean() for x in (outputs[0], *outputs.hidden_states))

    assert_exact(tiny_model(auto=auto), loss, 2)


def test_output_logits_asks_for_them_at_once_or_leaves_them_out():
    batch, plain = plain_batch(), tiny_model()

    def outputs(model):
        assert len(model(**batch, return_dict=False)) == len(plain(**batch, return_dict=False))
        assert type(model(**batch, output_logits=True).logits) is torch.Tensor
        assert model.eval()(**batch, output_logits=False).logits is None
        return model(**batch).logits, model(batch["input_ids"], logits_to_keep=3).logits

    whole, last = on_ring(plain, 2, outputs)[1]
    torch.testing.assert_close(whole, plain(**batch).logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(last, whole[:, -3:])


def test_other_models_copies_and_decoding_are_unaffected():
    batch, plain = plain_batch(), tiny_model()
    expected = step(plain, batch)

    def play(model):
        step(model, batch)
        sibling = type(model)(model.config)
        sibling.load_state_dict(model.state_dict())
        assert_same(step(sibling, batch), expected)
        with torch.no_grad():
            cache = model(batch["input_ids"][:, :-1], use_cache=True).past_key_values
            last = model(batch["input_ids"][:, -1:], past_key_values=cache).logits
            torch.testing.assert_close(last, plain(**batch).logits[:, -1:], atol=1e-4, rtol=0)
        twin = copy.deepcopy(model)
        torch.nn.init.zeros_(model.lm_head.weight)
        return step(twin, batch)

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        assert_same(mean(on_ring(plain, 2, play)), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("keep", "forwards"), [(True, 1), (False, 2)])
def test_ring_forwards_under_checkpointing(monkeypatch, reentrant, keep, forwards):
    calls, forward = [], Executor.forward
    monkeypatch.setattr(Executor, "forward", lambda *args: calls.append(1) or forward(*args))
    model, first, second = tiny_model(), plain_batch(1, 30), packed_batch([9, 14])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(model, lambda model: model(**first).loss + 2 * model(**second).loss, 2, keep_attention=keep)
    assert len(calls) == forwards * 2 * 2 * 2  # ranks, layers, batches
