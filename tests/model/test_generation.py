"""`ringspan.generate` takes `model.generate`'s arguments and gives its result, or refuses on every rank."""

import copy
import itertools

import pytest
import torch
from transformers import AutoTokenizer, DynamicCache, GenerationConfig, StoppingCriteria

import ringspan
from benchmarks import generation as benchmark
from ringspan import RingError, UnsupportedError
from ringspan.attention import decoding
from tests.model.test_generation_families import FAMILIES, MIXED
from tests.parallel.test_parallelize import with_lora
from tests.support.breadth import cases, slow
from tests.support.files import save_tiny_model
from tests.support.generation import (
    WITH_SCORES,
    assert_generates,
    assert_same_generation,
    on_each_rank,
    prompts,
    seeded,
)
from tests.support.media import media_batch, media_model
from tests.support.models import tiny_model

EMBEDDED = {"inputs_embeds": torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(0))[[0, 1, 0]]}


@pytest.mark.parametrize(
    "arguments",
    [
        MIXED | {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "eos_token_id": list(range(3, 25))},
        slow(MIXED),
        slow(prompts(1)),
        slow({"inputs": prompts(12, 5)["input_ids"]}),  # the loop finds the padding by its ID
        slow(prompts(12, 5) | {"do_sample": True, "num_return_sequences": 3}),
        slow(prompts(12) | {"guidance_scale": 1.5}),
        slow(MIXED | {"use_cache": False}),
        slow(MIXED | {"generation_config": GenerationConfig(use_cache=False, do_sample=True, temperature=0.7)}),
        slow(EMBEDDED),
    ],
)
def test_arguments(arguments):
    assert_generates(tiny_model().eval(), 3, **arguments)


def test_stop_strings(tmp_path):
    model, tokenizer = tiny_model(vocab_size=257), AutoTokenizer.from_pretrained(save_tiny_model(tmp_path))
    arguments = {"stop_strings": list("abcdefghijklmnopqrstuvwxyz"), "tokenizer": tokenizer, "max_new_tokens": 60}
    assert len(assert_generates(model, 2, **prompts(9, 4), **arguments, do_sample=True, eos_token_id=None).logits) < 60


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"head_parallel": 2}, {"route": "neighbour"}, {"outputs": "sharded"}])
def test_options(options):
    assert_generates(tiny_model("mistral", sliding_window=7), 4, options, **MIXED)


def test_a_model_in_the_middle_of_training(monkeypatch):
    """Its answers also outgrow the window and the buffers several times, and its keys are read in pieces."""
    monkeypatch.setattr(decoding, "_FEWEST_KEYS", 3)
    model = tiny_model("gemma3_text", **FAMILIES["gemma3_text"], use_cache=False)
    model.gradient_checkpointing_enable()
    assert_generates(model, 2, **MIXED, max_new_tokens=24, do_sample=True)


@pytest.mark.slow
def test_a_router_that_reports_its_logits():
    assert_generates(tiny_model("mixtral", num_local_experts=4, output_router_logits=True), 2, **prompts(9))


class Collector(list):
    def put(self, tokens):
        self.append(tokens.view(len(tokens), -1))

    def end(self):
        self[:] = [torch.cat(self, dim=1)]


class StopsAfter(StoppingCriteria):
    """Like max_time, it decides differently on each rank."""

    def __init__(self, steps):
        self.left = itertools.count(steps - 1, -1)

    def __call__(self, input_ids, scores):
        return torch.full([len(input_ids)], next(self.left) <= 0)


def test_all_ranks_follow_the_first_ones_tokens_and_its_decision_to_stop():
    model, arguments = tiny_model(), {**MIXED, "do_sample": True, "max_new_tokens": 9, "eos_token_id": None}

    def play(own, rank):
        streamer, rules = Collector() if rank else None, [StopsAfter([4, 2, 7][rank])]
        return *seeded(rank, ringspan.generate, own, **arguments, streamer=streamer, stopping_criteria=rules), streamer

    alone = [seeded(rank, model.generate, **arguments, stopping_criteria=[StopsAfter(4)]) for rank in range(3)]
    for (tokens, random_state, streamer), (_, own_state) in zip(on_each_rank(model, 3, play), alone, strict=True):
        assert tokens.equal(alone[0][0]) and random_state.equal(own_state)
        assert streamer is None or streamer[0].equal(tokens)


@pytest.mark.parametrize(("kind", "dropout"), [("gpt2", {}), slow("llama", {"attention_dropout": 0.3})])
def test_with_dropout_the_ranks_agree_and_equal_rows_do_not(kind, dropout):
    def play(own, rank):
        return seeded(rank, ringspan.generate, own, **MIXED, **WITH_SCORES, max_new_tokens=3)[0]

    first, second = on_each_rank(tiny_model(kind, **dropout), 2, play)
    assert_same_generation(second, first)
    assert not first.logits[0][0].allclose(first.logits[0][3])


@pytest.mark.slow
def test_noise_that_looks_like_no_dropout_is_noticed():
    model = tiny_model()
    model.model.embed_tokens.register_forward_hook(ringspan.declare(lambda *call: call[2] + 1e-9 * torch.rand(())))
    with pytest.raises(UnsupportedError, match="draws random numbers"):
        on_each_rank(model, 2, lambda own, _: ringspan.generate(own, **MIXED, max_new_tokens=2))


REFUSED = [
    ({"num_beams": 2}, "num_beams"),
    ({"prompt_lookup_num_tokens": 2}, "assisted_generation"),
    ({"assistant_model": torch.nn.Identity()}, "assistant_model"),
    ({"past_key_values": DynamicCache()}, "past_key_values"),
    ({"cache_implementation": "static"}, "static"),
    ({"generation_config": GenerationConfig(cache_implementation="quantized")}, "quantized"),
    ({"output_attentions": True}, "output_attentions"),
    ({"output_hidden_states": True}, "output_hidden_states"),
    ({"prefill_chunk_size": 4}, "prefill_chunk_size"),
    ({"custom_generate": print}, "custom_generate"),
    ({"attention_mask": MIXED["attention_mask"].flip(1)}, "Pad on the left"),
    ({"attention_mask": torch.ones(4, 5, dtype=torch.long)}, "but the tokens are"),
]


def test_errors_come_on_every_rank_and_leave_the_ring_usable():
    model, arguments = tiny_model(), MIXED | {"max_new_tokens": 2}

    def play(own, rank):
        for wrong, name in REFUSED:
            with pytest.raises(UnsupportedError, match=name):
                ringspan.generate(own, **arguments | wrong)
        for different, name in [
            ({"max_new_tokens": 2 + rank}, "max_new_tokens"),
            ({"input_ids": MIXED["input_ids"].roll(rank, 0)}, "input_ids"),
            ({"num_beams": 2} if rank else {}, "which arguments"),
            ({"generation_config": GenerationConfig(min_new_tokens=rank)}, "generation_config"),
        ]:
            with pytest.raises(RingError, match=f"differ in {name}"):
                ringspan.generate(own, **arguments | different)
        with pytest.raises(UnsupportedError, match="Pad on the left"):  # only the loop finds this padding
            ringspan.generate(own, MIXED["input_ids"].flip(1), max_new_tokens=2)
        together = ringspan.generate(own, **arguments)
        return own.generate(**arguments) if rank else together  # and one rank may still generate alone

    assert all(tokens.equal(model.generate(**arguments)) for tokens in on_each_rank(model, 2, play))
    with pytest.raises(ValueError, match="parallelize"):
        ringspan.generate(model, **arguments)


@pytest.mark.slow
def test_an_adapter_for_each_row_is_refused():
    def play(own, _):
        with pytest.raises(UnsupportedError, match="adapter_names"):
            ringspan.generate(own, **prompts(9, 4), adapter_names=["default", "__base__"])

    on_each_rank(with_lora(tiny_model()).eval(), 2, play)


@pytest.mark.parametrize(("kind", "samples"), cases(["gemma3_text", "deepseek_v3"], [1, 4], quick=[("gemma3_text", 4)]))
def test_a_rank_has_its_share_of_the_cache_and_the_prefill(kind, samples):
    """Samples of one prompt cost little more than that prompt alone."""
    window = {"sliding_window": 64} if kind == "gemma3_text" else {}
    model, cp = tiny_model(kind, attention="sdpa", **FAMILIES[kind] | window).eval(), 2
    arguments = prompts(300) | {"do_sample": True, "eos_token_id": None}
    plain = benchmark.cost(model, model.generate, 5, arguments)
    busiest = benchmark.busiest_rank(model, cp, 5, arguments | {"num_return_sequences": samples})
    assert 0 < busiest.cache_bytes <= 1.3 / cp * plain.cache_bytes
    assert 0 < busiest.prefill_flops <= 1.3 / cp * plain.prefill_flops


@pytest.mark.slow
def test_a_windows_cache_stays_small_as_the_answer_grows():
    model, arguments = tiny_model("mistral", sliding_window=64).eval(), prompts(100) | {"eos_token_id": None}
    plain = benchmark.cost(model, model.generate, 120, arguments)
    assert benchmark.busiest_rank(model, 4, 120, arguments).cache_bytes <= 1.3 / 4 * plain.cache_bytes


@pytest.mark.parametrize(
    ("family", "samples"), cases(["llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4"], [1, 2], quick=[("llava", 1)])
)
def test_prompts_with_images(family, samples, recwarn):
    model = media_model(family).eval()
    batch = media_batch(model, images=[1, 3, 2], rows=2)
    order = batch["attention_mask"].argsort(dim=1, stable=True)  # the padding goes to the front
    batch = {name: x.gather(1, order) if x.shape == order.shape else x for name, x in batch.items() if name != "labels"}
    text_only = {"suppress_tokens": list(range(110, 128)), "pad_token_id": 0}
    assert_generates(model, 2, **copy.deepcopy(batch), **text_only, do_sample=True, num_return_sequences=samples)
    assert any("every rank runs the encoders" in str(each.message) for each in recwarn) == (samples > 1)
