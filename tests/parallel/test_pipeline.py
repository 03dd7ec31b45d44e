"""What a pipeline step takes, and what tp and pp refuse."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

import ringspan
from ringspan import RingError, UnsupportedError
from tests.parallel.training import backward, on_mesh, packed_rows, weights_of
from tests.support.models import assert_same, gradients, packed_batch, plain_batch, step, tiny_model


def assert_step(pipe, batches, expected):
    pipe.zero_grad()
    result = {"loss": sum(pipe.step(batch) for batch in batches)} | gradients(pipe.model)
    assert_same(result, {name: expected[name] for name in result})


def assert_uneven_step(pipe, plain, parts):
    """`parts` has the lengths of each micro-batch's documents. The plain model gets them all in one row."""
    joined = packed_batch([length for docs in parts for length in docs])
    sizes = [sum(docs) for docs in parts]
    pieces = {name: x.split(sizes, dim=1) for name, x in joined.items() if name != "use_cache"}
    assert_step(pipe, [[{name: x[i] for name, x in pieces.items()} for i in range(len(parts))]], step(plain, joined))


def check_batches():
    plain = tiny_model(tie_word_embeddings=True)
    pipe, _ = on_mesh(copy.deepcopy(plain), {"pp": 2, "cp": 2}, microbatches=2)
    batch = packed_rows(4, 0)
    expected = step(plain, batch)

    with torch.no_grad():
        assert_same({"loss": pipe.eval().step(batch)}, {"loss": expected["loss"]})
        cached = plain_batch(2) | {"use_cache": True}
        assert_same({"loss": pipe.step(cached)}, {"loss": plain(**cached).loss})
    assert all(weight.grad is None for weight in pipe.train().parameters())

    targets = {"num_items_in_batch": (batch["labels"] != -100).sum()}
    halves = [{name: x[rows] for name, x in batch.items() if name != "use_cache"} for rows in ([0, 1], [2, 3])]
    assert_step(pipe, [half | targets for half in halves], expected)  # gradients accumulate over steps

    edges = torch.cat([(batch["position_ids"].flatten() == 0).nonzero()[:, 0], torch.tensor([96])])
    marked = {"input_ids": batch["input_ids"], "labels": batch["labels"], "cu_seq_lens_q": edges}
    assert_step(pipe, [marked | {"return_dict": False}], expected)

    for parts in [[1, 1], [9, 30]], [[1], [2]]:  # no target in the first part; then no token for some ranks
        assert_uneven_step(pipe, plain, parts)


def test_evaluation_accumulation_and_uneven_microbatches(ranks):
    ranks(4, check_batches)


def check_one_autocast_around_all_microbatches():
    plain, batch = tiny_model(attention="sdpa"), plain_batch(2)
    pipe, _ = on_mesh(copy.deepcopy(plain), {}, microbatches=2)
    with torch.autocast("cpu", torch.bfloat16):
        expected = step(plain, batch)
        result = {"loss": pipe.step(batch)} | gradients(pipe.model)
    assert_same(result, expected, tolerance=0.05)  # bf16 gives 0.02, and a lost micro-batch 0.7


def test_autocast_loses_no_microbatch(ranks):
    ranks(2, check_one_autocast_around_all_microbatches)


def check_default_dtype():
    plain, batch = tiny_model(), plain_batch(2)
    pipe, _ = on_mesh(copy.deepcopy(plain), {"pp": 2}, microbatches=2)
    expected = step(plain, batch)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_step(pipe, [batch], expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_stages_send_the_loss_alike_under_any_default_dtype(ranks):
    ranks(2, check_default_dtype)


def train_unseeded(sizes):
    model = tiny_model("qwen3", tie_word_embeddings=True, attention_dropout=0.1)
    torch.manual_seed(dist.get_rank())
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    for layer in model.model.layers:
        layer.post_attention_layernorm = torch.nn.Sequential(layer.post_attention_layernorm, torch.nn.Dropout(0.5))
    model, _ = on_mesh(model, sizes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    backward(model, packed_rows(4, 0))
    optimizer.step()
    return weights_of(model)


@pytest.mark.slow
def test_copies_of_a_weight_stay_equal_when_ranks_are_seeded_apart(ranks):
    seen = {}
    for weights in ranks(4, train_unseeded, {"pp": 2, "tp": 2}):
        assert all(seen.setdefault(name, value).equal(value) for name, value in weights.items())
    assert seen["lm_head.weight"].equal(seen["model.embed_tokens.weight"])


def check_bad_setups():
    tp, pp = ringspan.init_mesh(tp=2), ringspan.init_mesh(pp=2)
    gpt2, odd_style = tiny_model("gpt2"), tiny_model()
    odd_style.tp_plan = odd_style.tp_plan | {"model.norm": "sequence_parallel"}
    ia3 = get_peft_model(tiny_model(), IA3Config(target_modules=["q_proj"], feedforward_modules=[]))
    on_weight = get_peft_model(tiny_model(), LoraConfig(target_modules=[], target_parameters=["q_proj.weight"]))
    cases = [
        (tiny_model(num_attention_heads=3, num_key_value_heads=3, hidden_size=24), tp, {}, "the 3 attention heads"),
        (tiny_model(num_key_value_heads=1), tp, {}, "tp=2 does not divide the 1 key/value heads"),
        (tiny_model(intermediate_size=47), tp, {}, "47 features of model.layers.0.mlp.gate_proj"),
        (gpt2, tp, {}, "GPT2LMHeadModel has no tp_plan"),
        (odd_style, tp, {}, "model.norm the style 'sequence_parallel'"),
        (tiny_model("apertus"), tp, {}, "leaves out its act_fn.alpha_p"),
        (ia3, tp, {}, "q_proj is a peft"),
        (on_weight, tp, {}, "q_proj has PEFT's ParamWrapper"),
        (tiny_model(), tp, {"data_parallel": "ddp"}, "DDP cannot hold"),
        (tiny_model(), tp, {"replicas": 2}, "divides dp=1, not 2"),
        (tiny_model(), tp, {"compute_dtype": "bf16"}, "compute_dtype must be"),
        (tiny_model(), pp, {}, "Call ringspan.pipeline"),
    ]
    for model, mesh, settings, message in cases:
        with pytest.raises(ValueError, match=message):
            ringspan.parallelize(model, mesh, **settings)
    cases = [
        (tiny_model(num_hidden_layers=1), 2, "1 layers, fewer than the pp=2 stages"),
        (tiny_model(), 1, "at least pp=2, not 1"),
        (gpt2, 2, "has no pp_plan"),
        (tiny_model(auto=AutoModelForSequenceClassification), 2, "needs a causal language model"),
    ]
    for model, microbatches, message in cases:
        with pytest.raises(ValueError, match=message):
            ringspan.pipeline(model, pp, microbatches)

    with pytest.raises(RingError, match="Tensor-parallel ranks need the same batch"):
        ringspan.parallelize(tiny_model(), tp)(**plain_batch(seed=dist.get_rank()))


def test_bad_setups_stop_every_rank(ranks):
    ranks(2, check_bad_setups)


def check_bad_steps():
    pipe, mesh = on_mesh(tiny_model(), {"pp": 2}, microbatches=2)
    batch = plain_batch(2)
    late = (torch.tensor(1), torch.tensor(5))  # in the second micro-batch
    cases = [
        (plain_batch(3), ValueError, "microbatches=2 does not divide the batch's 3 sequences"),
        ([batch], ValueError, "got 1 micro-batches"),
        ({"input_ids": batch["input_ids"]}, ValueError, "needs input_ids and labels"),
        (batch | {"labels": batch["labels"].index_put(late, torch.tensor(97))}, ValueError, "labels holds 97"),
        (batch | {"input_ids": batch["input_ids"].index_put(late, torch.tensor(97))}, ValueError, "ids holds 97"),
        (batch | {"attention_mask": torch.ones(2, 1, 40, 40)}, UnsupportedError, "4-D attention_mask"),
        (batch | {"weights": torch.ones(2, 3)}, UnsupportedError, "cannot tell how to shard"),
        (plain_batch(2, seed=dist.get_rank()), RingError, "Every stage needs the same"),
    ]
    for inputs, kind, message in cases:
        with pytest.raises(kind, match=message):
            pipe.step(inputs)
    assert_step(pipe, [batch], step(tiny_model(), batch))  # and the pipeline is still in order

    leaky = tiny_model()  # its rotary tables now depend on the embeddings, which later stages do not have
    leaky.model.rotary_emb.register_forward_hook(
        ringspan.declare(lambda _, args, out: (out[0] + args[0][..., :8], out[1]))
    )
    with pytest.raises(UnsupportedError, match="more of the earlier results than the hidden states"):
        ringspan.pipeline(leaky, mesh).step(batch)


def test_bad_steps_stop_every_rank(ranks):
    ranks(2, check_bad_steps)
