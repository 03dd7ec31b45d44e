"""`parallelize` on real gloo ranks, against the untouched model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ringspan
from ringspan import RingError, UnsupportedError
from tests.support.breadth import cases, slow
from tests.support.models import (
    assert_same,
    averaged_over_world,
    mean,
    packed_batch,
    padded_batch,
    plain_batch,
    step,
    tiny_model,
    whole,
)


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def check_steps(cp, data_parallel, kind="llama", lora=False, reentrant=None, **options):
    mesh = ringspan.init_mesh(cp=cp)
    plain = tiny_model(kind, tie_word_embeddings=not lora)
    plain = with_lora(plain) if lora else plain
    model = copy.deepcopy(plain)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ringspan.parallelize(model, mesh, data_parallel, **options)
    assert list(model.state_dict()) == list(plain.state_dict())
    for make in (
        lambda seed: plain_batch(3, 21 + seed, seed),
        lambda seed: packed_batch([17, 1, 9 + seed], seed),
        lambda seed: padded_batch([5, 19], "left", seed),
        # A ring of four has a rank with no token. In one row of three, random adapters' gradients nearly cancel.
        lambda seed: plain_batch(4 if lora else 1, 3, seed),
    ):
        batches = [make(replica) for replica in range(mesh["dp"].size())]
        result = step(model, batches[mesh.get_local_rank("dp")])
        expected = [step(plain, batch) for batch in batches]
        loss = {"loss": result.pop("loss")}
        result = averaged_over_world(result) if data_parallel is None else result
        assert_same(result | loss, mean(expected) | {"loss": expected[mesh.get_local_rank("dp")]["loss"]})


@pytest.mark.parametrize("data_parallel", ["fsdp", "ddp", None])
@pytest.mark.parametrize(("world", "cp"), [slow(2, 2), slow(3, 3), slow(4, 4), (4, 2)])
def test_loss_and_gradients(ranks, world, cp, data_parallel):
    ranks(world, check_steps, cp, data_parallel)


@pytest.mark.parametrize("kind", [slow("qwen2"), "qwen3", slow("mistral")])
def test_families(ranks, kind):
    ranks(2, check_steps, 2, "fsdp", kind)


@pytest.mark.parametrize(
    ("data_parallel", "reentrant", "lora"),
    cases(["fsdp", "ddp"], [False, True], [False, True], quick=[("fsdp", False, True), ("ddp", True, False)]),
)
def test_checkpointing_and_lora(ranks, data_parallel, reentrant, lora):
    ranks(2, check_steps, 2, data_parallel, lora=lora, reentrant=reentrant)


@pytest.mark.parametrize("options", [slow({"route": "neighbour", "keep_attention": False}), {"head_parallel": 2}])
def test_options(ranks, options):
    ranks(4, check_steps, 4, "fsdp", reentrant=False, **options)


def check_autocast():
    plain, batch = tiny_model(attention="sdpa"), plain_batch(1, 64)
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2))
    exact = step(plain, batch)

    def error(model):
        result = step(model, torch.autocast("cpu", torch.bfloat16)(lambda model: model(**batch).loss))
        return torch.cat([(result[name] - exact[name]).flatten() for name in exact]).norm()

    assert 0 < error(model) <= 1.5 * error(plain)


def test_autocast_is_as_accurate_as_in_one_process(ranks):
    ranks(2, check_autocast)


def check_save_and_generate(folder, data_parallel, lora):
    plain = tiny_model(tie_word_embeddings=True)
    plain = with_lora(plain) if lora else plain
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2), data_parallel)
    for each in plain, model:
        step(each, plain_batch())
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    prompt = {"input_ids": plain_batch(1, 6, dist.get_rank())["input_ids"], "max_new_tokens": 4, "min_new_tokens": 4}
    for use_cache in True, False:
        assert model.generate(**prompt, use_cache=use_cache).equal(plain.generate(**prompt, use_cache=use_cache))
    model.save_pretrained(folder / "ring")
    plain.save_pretrained(folder / "plain")


@pytest.mark.parametrize(("data_parallel", "lora"), [("fsdp", False), ("fsdp", True), ("ddp", False)])
def test_saved_files_and_generation_are_the_plain_models(ranks, tmp_path, data_parallel, lora):
    ranks(2, check_save_and_generate, tmp_path, data_parallel, lora)
    (name,) = (file.name for file in (tmp_path / "plain").glob("*.safetensors"))
    assert_same(load_file(tmp_path / "ring" / name), load_file(tmp_path / "plain" / name))
    if lora:
        PeftModel.from_pretrained(tiny_model(), tmp_path / "ring")
    else:
        assert (tmp_path / "ring/config.json").read_text() == (tmp_path / "plain/config.json").read_text()
        AutoModelForCausalLM.from_pretrained(tmp_path / "ring")


def check_bad_input():
    mesh, rank = ringspan.init_mesh(cp=2), dist.get_rank()
    model, batch = ringspan.parallelize(tiny_model(), mesh, "ddp"), plain_batch()
    swapped = batch["labels"].flip(1) if rank else batch["labels"]
    cases = [
        (plain_batch(seed=rank), RingError, "differ in input_ids"),
        (plain_batch(length=30 + rank), RingError, "differ in input_ids"),
        (batch | {"labels": swapped}, RingError, "differ in labels"),
        ({"inputs_embeds": torch.full((1, 9, 32), 1.0 + rank)}, RingError, "differ in inputs_embeds"),
        (batch | {"attention_mask": torch.ones(1, 39)}, ValueError, r"attention_mask is \[1, 39\]"),
        (batch | {"labels": batch["labels"][:, 1:]}, ValueError, "labels must be int64"),
        (batch | {"labels": batch["labels"].index_fill(1, torch.tensor(5), 97)}, ValueError, "97.*vocabulary"),
        ({"input_ids": batch["input_ids"].index_fill(1, torch.tensor(5), 97)}, ValueError, "97.*vocabulary"),
        (batch | {"position_ids": torch.arange(40)}, ValueError, "position_ids is"),
        (batch | {"cu_seq_lens_q": torch.tensor([0, 30])}, ValueError, "must rise from 0 to the batch's 40"),
        ({"input_ids": batch["input_ids"][0]}, ValueError, r"input_ids as \[batch, length\]"),
        (batch | {"output_logits": rank == 0}, RingError, "differ in their other arguments"),
        (batch | {"output_attentions": True}, UnsupportedError, "output_attentions"),
    ]
    for inputs, kind, message in cases:
        with pytest.raises(kind, match=message):
            model(**inputs)
    assert_same(step(model, batch), step(tiny_model(), batch))  # and the ring is still in order

    with pytest.raises(UnsupportedError, match="skips FSDP or DDP"):
        model.model.forward(batch["input_ids"])
    with pytest.raises(ValueError, match="already on a ring"):
        ringspan.parallelize(model, mesh)
    with pytest.raises(ValueError, match=r"must be a torch\.nn\.Module"):
        ringspan.parallelize(print, mesh)
    with pytest.raises(ValueError, match="data_parallel must be"):
        ringspan.parallelize(tiny_model(), mesh, "zero")
    with pytest.raises(UnsupportedError, match="became trainable after"):
        with_lora(model)(**batch)


def test_bad_input_stops_every_rank(ranks):
    ranks(2, check_bad_input)


def head_of_an_unseeded_rank(data_parallel, replicas):
    model = tiny_model()
    model.lm_head.weight.data += dist.get_rank()
    ringspan.parallelize(model, ringspan.init_mesh(cp=2 // replicas), data_parallel, replicas=replicas)
    return whole(model.lm_head.weight).detach()


@pytest.mark.parametrize(("data_parallel", "replicas"), [(None, 1), ("ddp", 1), ("fsdp", 2)])
def test_copies_start_from_the_same_weights(ranks, data_parallel, replicas):
    first, second = ranks(2, head_of_an_unseeded_rank, data_parallel, replicas)
    assert first.equal(second)
