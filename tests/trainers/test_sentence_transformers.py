"""sentence-transformers after `enable`, against the same script without it."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import ringspan
from tests.integrations.common import assert_same_outcome, outcome, trainer_arguments, weights
from tests.integrations.conftest import job, reference  # noqa: F401
from tests.integrations.trl_common import texts
from tests.support.breadth import slow
from tests.support.files import save_tiny_model
from tests.support.models import TINY, assert_same, tiny_model
from tests.support.watching import tokens_in_linear_layers

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BOTH_WAYS = {"directions": ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")}
LOSSES = {
    "gathered": ("MultipleNegativesRankingLoss", {"gather_across_devices": True} | BOTH_WAYS),
    "cached": ("CachedMultipleNegativesRankingLoss", {"gather_across_devices": True, "mini_batch_size": 1}),
}


def saved(folder, kind, auto, **changes):
    folder /= f"model{dist.get_rank()}"
    model = tiny_model(kind, auto, vocab_size=257, **NO_DROPOUT if kind == "bert" else {}, **changes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: False)  # or only rank 0 would write
        model.save_pretrained(save_tiny_model(folder))
        AutoTokenizer.from_pretrained(folder, pad_token="</s>").save_pretrained(folder)
    return str(folder)


def settings(folder, backend, cp):
    if cp != 1:
        ringspan.enable(cp=cp)
    replicas = dist.get_world_size() // (1 if cp == "dynamic" else cp)
    sizes = {f"per_device_{name}_batch_size": 4 // replicas for name in ("train", "eval")}
    arguments = trainer_arguments(folder, backend, 1, learning_rate=0.01, gradient_accumulation_steps=1, **sizes)
    return arguments | {"save_strategy": "epoch", "eval_strategy": "epoch"}


def check_what_is_saved(trainer, trained):
    folder = Path(trainer.args.output_dir)
    trainer.save_model(folder / "by the trainer")
    names = ["by the trainer"]
    if trainer.is_fsdp_enabled and trainer.accelerator.num_processes < dist.get_world_size():
        names.append("by the model")
        trainer.model.save_pretrained(str(folder / names[-1]))
    dist.barrier()
    kind = next(each for each in type(trainer.model).__mro__ if each.__module__.startswith("sentence_transformers"))
    for name in names:
        assert_same(weights(kind(str(folder / name), device="cpu")), trained)


def run(trainer):
    trainer.train()
    result, batch = outcome(trainer), next(iter(trainer.get_train_dataloader()))
    check_what_is_saved(trainer, result["weights"])
    with tokens_in_linear_layers(TINY["intermediate_size"]) as tokens:
        trainer.training_step(trainer.model_wrapped, batch)
    dist.all_reduce(most := torch.tensor(sum(tokens)), dist.ReduceOp.MAX)
    return result | {"tokens": int(most)}


def embed(folder, backend="ddp", cp=1, loss="gathered", kind="bert"):
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer import evaluation, losses

    path = saved(folder, kind, AutoModel)
    args, model = Arguments(**settings(folder, backend, cp)), SentenceTransformer(path, device="cpu")
    if dist.get_world_size() == 1:  # as without a process group
        args.dataloader_drop_last = False
    data, held_out = texts(14, anchor=range(5, 20), positive=range(20, 100)), texts(7, 1, a=9, b=range(5, 30))
    evaluator = evaluation.EmbeddingSimilarityEvaluator(held_out["a"][:], held_out["b"][:], list(range(7)))
    name, options = LOSSES[loss]
    criterion = getattr(losses, name)(model, **options)
    return run(SentenceTransformerTrainer(model, args, data, data.take(4), criterion, evaluator))


def rerank(folder, backend="ddp", cp=1, kind="bert"):
    from sentence_transformers.cross_encoder import (
        CrossEncoder,
        CrossEncoderTrainer,
        CrossEncoderTrainingArguments,
        evaluation,
        losses,
    )

    path = saved(folder, kind, AutoModelForSequenceClassification, num_labels=1)
    for_plain_ddp = {"ddp_find_unused_parameters": False} if cp in (1, "dynamic") else {}
    args = CrossEncoderTrainingArguments(**settings(folder, backend, cp), **for_plain_ddp)
    model = CrossEncoder(path, device="cpu")
    data = texts(12, query=range(5, 20), document=range(20, 100)).add_column("label", [0.0, 1.0, 1.0] * 4)
    pairs = list(zip(data["query"], data["document"], strict=True))
    evaluator = evaluation.CrossEncoderCorrelationEvaluator(pairs, list(range(12)))
    return run(CrossEncoderTrainer(model, args, data, data.take(4), losses.BinaryCrossEntropyLoss(model), evaluator))


@pytest.mark.parametrize(
    ("script", "world", "backend", "cp", "changes"),
    [
        (embed, 2, "ddp", 2, {}),
        slow(embed, 4, "ddp", 2, {}),
        slow(embed, 4, "ddp", 2, {"loss": "cached"}),
        slow(embed, 4, "fsdp", 2, {"kind": "qwen3"}),
        slow(embed, 2, "ddp", "dynamic", {}),
        slow(embed, 2, "ddp", "dynamic", {"loss": "cached", "kind": "qwen3"}),
        slow(embed, 2, "fsdp", "dynamic", {"kind": "qwen3"}),
        slow(rerank, 2, "fsdp", 2, {}),
        slow(rerank, 4, "ddp", 2, {}),
        slow(rerank, 2, "ddp", "dynamic", {}),
    ],
)
def test_training_and_evaluators(job, reference, script, world, backend, cp, changes):  # noqa: F811
    result = job(world, script, backend, cp, **changes)
    expected = reference(world if cp == "dynamic" else world // cp, script, **changes)
    assert_same_outcome(result, expected, ["total_flos"])
    assert result["tokens"] < (1 if cp == "dynamic" else 0.6) * expected["tokens"]


def save_after_parallelize(folder, data_parallel):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(saved(folder, "bert", AutoModel), device="cpu")
    expected = {name: weight.clone() for name, weight in weights(model).items()}
    ringspan.parallelize(model, ringspan.init_mesh(cp=2), data_parallel).save_pretrained(str(folder / "out"))
    dist.barrier()
    assert_same(weights(SentenceTransformer(str(folder / "out"), device="cpu")), expected)


@pytest.mark.slow
@pytest.mark.parametrize("data_parallel", ["fsdp", "ddp"])
def test_a_model_from_parallelize_saves(job, data_parallel):  # noqa: F811
    job(2, save_after_parallelize, data_parallel)
