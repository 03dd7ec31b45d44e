"""A pooled step gives each rank what plain data parallelism gives it."""

import copy
import random
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification

import ringspan
from ringspan_patches.attach import enable_activation_checkpointing
from tests.dynamic.common import assert_as_data_parallel, on_pool
from tests.model.test_batches import each_alone
from tests.model.test_hybrids import HYBRIDS, step_in_float64
from tests.support.breadth import slow
from tests.support.latent import latent_model
from tests.support.media import media_batch, media_model
from tests.support.models import packed_batch, padded_batch, plain_batch, tiny_model
from tests.support.prefixes import distinct_tokens, shared_batch

UNEVEN = [plain_batch(1, 201, 1), padded_batch([9, 20, 13], "right", 2), packed_batch([5, 1, 17], 3)]
UNPADDED = [plain_batch(1, 150, 1), plain_batch(3, 11, 2), plain_batch(1, 7, 3)]


def losses(function, batches):
    return [partial(function, batch=batch, rank=rank) for rank, batch in enumerate(batches)]


def test_the_ranks_share_the_tokens():
    counts = [shard.count for shard in assert_as_data_parallel(tiny_model(), UNEVEN)]
    assert sum(counts) == 201 + 42 + 23
    assert max(counts) <= 1.3 * sum(counts) / 3


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 20))])
def test_random_batches(seed):
    rng = random.Random(seed)

    def batch(seed):
        lengths = [2 + int(rng.lognormvariate(2.5, 1.2)) % 200 for _ in range(rng.randint(1, 3))]
        side = rng.choice(["left", "right", None])
        return padded_batch(lengths, side, seed) if side else packed_batch(lengths, seed)

    batches = [plain_batch(1, 300), *map(batch, range(1, rng.randint(2, 6)))]
    rng.shuffle(batches)
    assert_as_data_parallel(tiny_model(), batches, machine=2)


def test_a_balanced_batch_moves_nothing():
    assert_as_data_parallel(tiny_model(), [plain_batch(2, 30, seed) for seed in range(3)], pools=False)


@pytest.mark.parametrize("scales", [(1.0, 0.0, 3.0), (0.0, 0.0, 1.0), slow((0.5, 0.5, 0.5))])
def test_each_rank_scales_its_own_loss(scales):
    def loss(model, batch, rank):
        return scales[rank] * model(**batch, num_items_in_batch=torch.tensor(10 + 7 * rank)).loss

    assert_as_data_parallel(tiny_model(), losses(loss, UNEVEN))


def test_a_rank_without_a_target():
    batches = [batch | {"num_items_in_batch": torch.tensor(50)} for batch in UNEVEN]
    batches[0]["labels"] = torch.full_like(batches[0]["labels"], -100)
    assert_as_data_parallel(tiny_model(), batches)


ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
MODELS = {
    "router loss": partial(tiny_model, "mixtral", output_router_logits=True, router_aux_loss_coef=1.0),
    "dynamic rope": partial(tiny_model, max_position_embeddings=16, rope_parameters=ROPE),
    "window": partial(tiny_model, "gemma2", sliding_window=9),
    "learned positions": partial(tiny_model, "gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
    "latent": latent_model,
    "lora": lambda: get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear", init_lora_weights=False)),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    assert_as_data_parallel(MODELS[name](), UNEVEN)


@pytest.mark.parametrize("kind", ["qwen3_5_text", *map(slow, ["bamba", "lfm2", "nemotron_h"])])
def test_hybrids(kind):
    assert_as_data_parallel(tiny_model(kind, **HYBRIDS[kind]).double(), UNPADDED, step=step_in_float64)


def test_packed_documents_stay_apart():
    documents = [[150, 3], [4, 9]]
    batches = [packed_batch(each) | {"use_cache": None} for each in documents]
    assert_as_data_parallel(tiny_model(), batches, [each_alone(*pair) for pair in zip(batches, documents, strict=True)])


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", *map(slow, ["llava", "qwen2_5_vl"])])
def test_ranks_with_and_without_images(kind):
    model = media_model(kind)
    batches = [media_batch(model, [3, 2, 3, 1]), media_batch(model, seed=1), media_batch(model, [1, 1], rows=2, seed=2)]
    assert_as_data_parallel(model, batches)


def test_logprobs_and_a_prompt_that_ranks_share():
    def loss(model, batch, rank):
        logprobs = ringspan.token_logprobs(model, **batch)
        assert type(logprobs) is torch.Tensor
        return (logprobs * torch.arange(logprobs.numel()).view_as(logprobs).cos()).sum() * (rank - 0.5)

    def reference(model, batch, rank):
        logits, labels = model(**batch).logits[:, :-1], batch["labels"][:, 1:]
        logprobs = -torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
        return (logprobs * torch.arange(logprobs.numel()).view_as(logprobs).cos()).sum() * (rank - 0.5)

    words = [["PA", "PB"], ["PC", "PD"], ["PE", "PF"]]
    batches = list(map(shared_batch, words))
    shards = assert_as_data_parallel(tiny_model(), losses(loss, batches), losses(reference, batches))
    assert sum(shard.count for shard in shards) == distinct_tokens([word for each in words for word in each])


@pytest.mark.parametrize("labels", [True, False])
def test_one_rank_reads_outputs_alone(labels):
    def loss(model, batch, rank):
        batch = batch if labels else {name: x for name, x in batch.items() if name != "labels"}
        outputs = model(**batch, output_hidden_states=True)
        total = outputs.loss if labels else outputs.logits[:, :5].square().mean()
        return total + outputs.logits.square().mean() + outputs.hidden_states[1].sin().mean() if rank == 1 else total

    assert_as_data_parallel(tiny_model(), losses(loss, UNEVEN))


def test_a_decoder_without_a_head_and_a_classifier():
    def pooled(model, batch, rank):
        return model(batch["input_ids"], batch.get("attention_mask")).last_hidden_state.mean(1).square().sum()

    assert_as_data_parallel(tiny_model(auto=AutoModel), losses(pooled, UNEVEN))
    batches = [batch | {"labels": torch.arange(len(batch["labels"])) % 2} for batch in UNEVEN[:2]]
    assert_as_data_parallel(tiny_model(auto=AutoModelForSequenceClassification), batches)


def test_vectors_as_inputs():
    def loss(model, batch, rank):
        vectors = model.get_input_embeddings()(batch["input_ids"])
        return model(inputs_embeds=vectors.detach() if rank == 1 else vectors.sin(), labels=batch["labels"]).loss

    assert_as_data_parallel(tiny_model(), losses(loss, UNPADDED))


@pytest.mark.parametrize("options", [{}, {"tile_tokens": 16}, {"memory": 1.0}])
def test_activation_checkpointing_and_memory_options(options):
    model = tiny_model()
    enable_activation_checkpointing(model)
    assert_as_data_parallel(model, UNEVEN, **options)


def test_a_hook_on_one_rank_sees_that_ranks_own_batch():
    def loss(model, batch, rank):
        seen = []
        if rank == 1:
            model.model.layers[0].register_forward_hook(lambda _, inputs, output: seen.append(output))
        return model(**batch).loss + sum(x[:, -1].square().mean() for x in seen)

    with pytest.warns(ringspan.PerformanceWarning, match="cannot balance this step: the decoder has a hook"):
        assert_as_data_parallel(tiny_model(), losses(loss, UNEVEN), pools=False)


def test_a_step_that_cannot_be_pooled_says_so():
    batches = [UNPADDED[0] | {"output_hidden_states": True}, *UNPADDED[1:]]
    with pytest.warns(ringspan.PerformanceWarning, match="different arguments"):
        assert_as_data_parallel(tiny_model(), batches, pools=False)


def test_one_rank_evaluates_and_generates_alone():
    def play(model, rank):
        with torch.no_grad():
            if rank == 1:
                return model.eval()(**UNEVEN[1]).logits, model.generate(UNEVEN[0]["input_ids"], max_new_tokens=3)

    model = tiny_model()
    torch.testing.assert_close(on_pool(model, 2, play)[1], play(copy.deepcopy(model), 1))


def test_a_weights_gradient_for_one_ranks_batch_is_refused():
    def play(model, rank):
        torch.autograd.grad(model(**UNEVEN[rank]).loss, model.model.norm.weight)

    with pytest.raises(ringspan.UnsupportedError, match="other ranks' tokens"):
        on_pool(tiny_model(), 2, play)


def test_padded_logits_that_are_first_read_without_gradients():
    def play(model, rank):
        outputs = model(**UNEVEN[rank])
        predicted = outputs.logits.argmax(-1) if rank == 1 else None
        outputs.loss.backward()
        return predicted

    model = tiny_model(attention="sdpa")
    assert on_pool(model, 2, play)[1].equal(model(**UNEVEN[1]).logits.argmax(-1))


def test_a_bad_label_raises_on_every_rank():
    def play(model, rank):
        batch = plain_batch(1, 20)
        with pytest.raises(ValueError, match="labels holds" if rank else "rank 1 has IDs outside"):
            model(**batch | {"labels": batch["labels"] + 1000 * rank})
        return model(**UNEVEN[rank]).loss

    model = tiny_model()
    torch.testing.assert_close(on_pool(model, 2, play), [model(**batch).loss for batch in UNEVEN[:2]])
