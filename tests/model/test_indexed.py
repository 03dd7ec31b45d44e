"""Models whose queries attend to the keys that an indexer selects."""

import copy
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ringspan
from ringspan import UnsupportedError
from ringspan_patches.features.indexed.indexing import ShardIndexing
from tests.model.test_batches import each_alone
from tests.model.test_hybrids import DELTA
from tests.parallel.training import backward, on_mesh
from tests.support.breadth import cases, slow
from tests.support.indexed import BUDGET, INDEXED, indexed, needs_indexers, with_boundaries
from tests.support.models import (
    assert_exact,
    assert_same,
    gradients,
    mean,
    on_ring,
    packed_batch,
    padded_batch,
    plain_batch,
    shards_of,
    step,
)
from tests.sweep.checks import check_on_mesh, family_model

pytestmark = needs_indexers


def with_a_hole():
    batch = plain_batch(2, 40)
    batch["attention_mask"] = torch.ones_like(batch["labels"])
    batch["attention_mask"][0, 11:16], batch["labels"][0, 11:17] = 0, -100
    return batch


BATCHES = {
    "plain": plain_batch(1, 61),
    "packed": with_boundaries([9, 1, 2, 41, 6, 14]),
    "left": padded_batch([45, 3, 20], "left"),
    "right": padded_batch([20, 45], "right"),
    "hole": with_a_hole(),
    "two tokens": plain_batch(1, 2),  # fewer than the ranks
}


@pytest.mark.parametrize(("kind", "batch"), cases(INDEXED, BATCHES, quick=[("glm_moe_dsa", "left")]))
def test_loss_and_gradients_are_exact(kind, batch):
    # The one target of two tokens sees one key. K's gradient is then zero, and in fp32 nothing but rounding.
    assert_exact(indexed(kind).to(torch.float64 if batch == "two tokens" else torch.float32), BATCHES[batch], 3)


def selections(model, batch):
    """Of each indexer, [tokens, budget], sorted."""
    found = []
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.register_forward_hook(
                ringspan.declare(lambda _, __, columns: found.append(columns.flatten(0, 1).sort().values))
            )
    model(**batch)
    return found


@pytest.mark.parametrize(
    ("kind", "batch"),
    cases(["deepseek_v32", "qwen4_text"], ["long", "packed", "left", "hole"], quick=[("qwen4_text", "packed")]),
)
def test_the_selection_is_the_plain_models_ties_included(kind, batch, monkeypatch):
    model, batch = indexed(kind), BATCHES.get(batch) or with_boundaries([300, 3, 2200])  # several tiles each way
    expected = selections(copy.deepcopy(model), batch)

    def play(sharded):
        sharded(**batch)  # the probe's calls are not wanted
        shards = shards_of(sharded)
        return selections(sharded, batch), shards[0].slots

    for found, slots in on_ring(model, 2, play):
        assert all(ours.equal(whole[slots]) for ours, whole in zip(found, expected, strict=True))

    file = sys.modules[type(model).__module__]
    select = file.select_topk_indices
    monkeypatch.setattr(file, "select_topk_indices", lambda *args: select(*args, deterministic=True))
    assert not selections(model, batch)[0].equal(expected[0]), "no tie decides anything in this batch"


@pytest.mark.parametrize("kind", [slow("deepseek_v32"), slow("qwen4_text")])
def test_documents_of_several_padded_rows_stay_apart(kind):
    """transformers packs only a single row without padding, so each document is run alone, with no ties."""
    model = indexed(kind, **{"index_n_heads" if kind == "deepseek_v32" else "indexer_n_heads": 32})
    batch, docs = padded_batch([40, 33], "right"), [15, 25, 4, 29]
    batch["labels"][0, 15] = batch["labels"][1, 4] = -100
    alone = packed_batch(docs) | {
        name: batch[name][batch["attention_mask"] > 0][None] for name in ("input_ids", "labels")
    }
    assert_exact(model, batch | {"cu_seq_lens_q": torch.tensor([0, 15, 40, 44, 80])}, 3, each_alone(alone, docs))


OPTIONS = [{"head_parallel": 2}, {"head_parallel": 4}, {"route": "neighbour"}, {"tile_kv_heads": 1, "tile_tokens": 5}]


@pytest.mark.parametrize("kind", ["hy_v4", "qwen4_text"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.slow
def test_beside_the_other_options(kind, options):
    for batch in "plain", "packed":
        assert_exact(indexed(kind), BATCHES[batch], 4, **options)


@pytest.mark.parametrize(
    ("reentrant", "options"),
    [(False, {}), slow(True, {}), slow(False, {"keep_attention": False}), slow(False, {"offload": True})],
)
def test_a_recompute_reuses_the_selection(reentrant, options, monkeypatch):
    model, batch, calls, select = indexed("glm_moe_dsa"), BATCHES["packed"], [], ShardIndexing.select
    expected = step(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    monkeypatch.setattr(ShardIndexing, "select", lambda *args, **kwargs: calls.append(1) or select(*args, **kwargs))
    assert_same(mean(on_ring(model, 2, lambda sharded: step(sharded, batch), **options)), expected)
    assert len(calls) == 2 * 2 * (1 if options.get("keep_attention", True) else 2)  # ranks x indexers x runs


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek_v32", "qwen4_text"])
def test_adapters_on_the_indexer_too(kind):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    assert_exact(get_peft_model(indexed(kind), config), BATCHES["left"], 2)


@pytest.mark.slow
def test_beside_delta_nets():
    model = indexed(
        "qwen4_text", **DELTA | {"layer_types": ["linear_attention", "indexed_attention"]}, initializer_range=0.1
    )
    assert ringspan.verify(model, BATCHES["left"], cp=3)


@pytest.mark.slow
def test_a_hook_may_add_a_key_that_is_selected_already():
    model = indexed("deepseek_v32")
    model.model.layers[0].self_attn.indexer.register_forward_hook(
        ringspan.declare(lambda _, __, columns: pad(columns, (0, 1)))
    )
    assert_exact(model, BATCHES["plain"], 2)


class _LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.bytes = max(
            [self.bytes, *(x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x))]
        )
        return result


def largest_tensor(model, length):
    """In bytes, on either of two ranks."""

    def play(sharded):
        with _LargestTensor() as largest:
            step(sharded, plain_batch(1, length))
        return largest.bytes

    return max(on_ring(model, 2, play))


@pytest.mark.parametrize("kind", [slow("deepseek_v32"), slow("qwen4_text")])
def test_nothing_is_as_large_as_tokens_by_row(kind):
    assert largest_tensor(indexed(kind), 8192) < 8192 * 4096 / 4  # a mask of booleans would have a byte for each


def test_documents_that_only_positions_mark_are_refused():
    with pytest.raises(UnsupportedError, match=r"would let them see each other\. Pass cu_seq_lens_q"):
        on_ring(indexed("deepseek_v32"), 2, lambda sharded: sharded(**packed_batch([9, 20])))


@pytest.mark.slow
def test_positions_on_four_axes_mark_no_documents_either():
    batch = packed_batch([9, 20])
    batch["position_ids"] = batch["position_ids"].expand(4, 1, -1)
    with pytest.raises(UnsupportedError, match="indexer would let them see each other"):
        on_ring(indexed("qwen4_text"), 2, lambda sharded: sharded(**batch))


@pytest.mark.slow
def test_rows_that_begin_alike_run_unshared():
    batch = plain_batch(3, 400)
    batch["input_ids"][:, :380] = batch["labels"][:, :380] = batch["input_ids"][0, :380].clone()
    with pytest.warns(UserWarning, match="self_attn selects its keys"):
        assert_exact(indexed("deepseek_v32"), batch, 2)


@pytest.mark.slow
def test_generation_is_refused_on_the_ring_and_runs_whole():
    model, settings = (
        indexed("deepseek_v32").eval(),
        {"input_ids": plain_batch(1, 20)["input_ids"], "max_new_tokens": 4},
    )

    def play(sharded):
        sharded(**BATCHES["plain"])
        with pytest.raises(UnsupportedError, match=r"self_attn selects its keys.*Use model\.generate"):
            ringspan.generate(sharded, **settings)
        return sharded.generate(**settings)

    assert all(ids.equal(model.generate(**settings)) for ids in on_ring(model, 2, play))


@pytest.mark.slow
def test_an_indexer_whose_keys_mix_tokens_in_its_own_code_is_exact():
    model = indexed("deepseek_v32")

    class Smoothing(type(model.model.layers[0].self_attn.indexer)):
        def forward(self, hidden_states, **others):
            return super().forward(hidden_states + hidden_states.roll(1, 1), **others)

    model.model.layers[0].self_attn.indexer.__class__ = Smoothing
    assert_exact(model, BATCHES["plain"], 2)


@pytest.mark.slow
def test_scoring_that_cannot_run_in_tiles_is_refused(monkeypatch):
    model = indexed("deepseek_v32")
    functional = SimpleNamespace(**vars(torch.nn.functional) | {"relu": lambda scores: scores.softmax(-1)})
    monkeypatch.setattr(sys.modules[type(model).__module__], "F", functional)
    with pytest.raises(UnsupportedError, match="indexer uses softmax in scoring its keys"):
        on_ring(model, 2, lambda sharded: sharded(**BATCHES["plain"]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek_v32", "qwen4_text"])
def test_shrinking_leaves_a_budget_far_below_the_row(kind):
    model, batches = family_model(kind)
    (columns, *_) = selections(model, batches["plain"])
    assert 2 < (columns >= 0).sum(1).max() <= BUDGET + 1


def check_on_a_mesh(build, sizes, compiled=False):
    plain, batch = build(), padded_batch([31, 45], "left")
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable()
    for layer in model.model.layers if compiled else ():
        layer.compile(backend="aot_eager", dynamic=True)
    model, _ = on_mesh(model, sizes, **{"microbatches": 2} if "pp" in sizes else {})
    result = {"loss": backward(model, batch)} | gradients(model.model if "pp" in sizes else model)
    expected = step(plain, batch)
    assert_same(result, {name: expected[name] for name in result} if "pp" in sizes else expected)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "axis"), [("deepseek_v32", "tp"), ("deepseek_v32", "pp"), ("qwen4_text", "tp")])
def test_with_tensor_and_pipeline_parallelism(ranks, kind, axis):
    ranks(4, check_on_a_mesh, partial(indexed, kind), {"cp": 2, axis: 2})


@pytest.mark.slow
def test_compiled_layers(fresh_ranks):
    fresh_ranks(2, check_on_a_mesh, partial(indexed, "glm_moe_dsa"), {"cp": 2}, compiled=True)


@pytest.mark.slow
def test_tp_beside_a_delta_net_and_with_no_rotary_key(ranks):
    assert ranks(2, check_on_mesh, "glm5_next", "tp")[0] == ("exact", "")
