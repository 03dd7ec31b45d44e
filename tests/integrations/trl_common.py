"""Models, data and comparisons for the tests of TRL's trainers."""

import random

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DynamicCache
from trl.chat_template_utils import qwen3_chat_template
from trl.trainer import distillation_trainer, utils

from ringspan_patches.features.generation.cache import RingCache
from tests.integrations.common import assert_same_outcome, outcome, trainer_arguments, watch_tokens
from tests.support.files import TEXTS, save_tiny_model
from tests.support.models import tiny_model


def save_models(folder):
    """Beside the folders of the jobs."""
    experts = {"num_local_experts": 4, "router_aux_loss_coef": 1.0}
    for name, model in {
        "policy": tiny_model(vocab_size=257),
        "tied": tiny_model(vocab_size=257, tie_word_embeddings=True),
        "teacher": tiny_model(vocab_size=257, hidden_size=48),
        "experts": tiny_model("mixtral", vocab_size=257, **experts),
        "judge": tiny_model(auto=AutoModelForSequenceClassification, vocab_size=257, num_labels=1),
        "chat": tiny_model(vocab_size=259, max_position_embeddings=2048),
    }.items():
        model.save_pretrained(save_tiny_model(folder / name))
    tokenizer = AutoTokenizer.from_pretrained(folder / "chat", chat_template=qwen3_chat_template)
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "</s>"})
    tokenizer.save_pretrained(folder / "chat")


def texts(count, seed=0, **lengths):
    """Columns of ASCII text, one token to a letter. A length is a number or a range."""
    chance, source = random.Random(seed), "".join(filter(str.isalpha, TEXTS[0] + TEXTS[1]))

    def text(length):
        start = chance.randrange(len(source) - 100)
        return source[start : start + (length if isinstance(length, int) else chance.choice(length))]

    return Dataset.from_dict({name: [text(length) for _ in range(count)] for name, length in lengths.items()})


def watch_scoring(kernel):
    """A list that gets the number of tokens in each call of one of TRL's tiled heads."""
    score, scored = kernel.apply, []
    kernel.apply = lambda hidden, *rest: scored.append(len(hidden)) or score(hidden, *rest)
    return scored


def watch_caches():
    """A set that gets the name of each kind of K/V cache that this process uses from now on."""
    kinds = set()

    def watched(update):
        return lambda cache, *args, **kwargs: kinds.add(type(cache).__name__) or update(cache, *args, **kwargs)

    for kind in RingCache, DynamicCache:
        kind.update = watched(kind.update)
    return kinds


def run(trainer):
    """The outcome, with the most tokens that a layer of each model, or the head, saw in the last step."""
    models = trainer.model, getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()
    watched = [watch_tokens(model) for model in models if model]
    watched += map(watch_scoring, (utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction))
    caches = watch_caches()
    trainer.train()
    tokens = [seen[-1] for seen in watched if seen]
    trainer.evaluate()
    return outcome(trainer) | {"tokens": tokens, "caches": caches}


def assert_equal(result, expected, ignore=()):
    assert_same_outcome(result, expected, ignore=("total_flos", *ignore))


def assert_sharded_and_equal(result, expected, ignore=()):
    assert_equal(result, expected, ignore)
    assert result["caches"] == ({"RingCache"} if expected["caches"] else set())
    assert all(part <= 0.55 * whole for part, whole in zip(result["tokens"], expected["tokens"], strict=True))


def settings(folder, backend, cp, **changes):
    arguments = trainer_arguments(folder, backend, cp, model_init_kwargs={"dtype": "float32"}, **changes)
    return arguments | {"per_device_eval_batch_size": arguments["per_device_train_batch_size"]}


def online_settings(folder, backend, cp, **changes):
    """Completions end early at random, so they have unequal lengths."""
    sampling = {"max_completion_length": 6, "generation_kwargs": {"sequence_bias": {(0,): 4.0}}}
    return settings(folder, backend, cp, **{"max_steps": 3, "learning_rate": 0.01} | sampling | changes)


def sum_of_ids(completion_ids, **_):
    """A reward."""
    return [sum(ids) / 500 for ids in completion_ids]
