"""Modules that are no decoders under accelerate, DeepSpeed and Seq2SeqTrainer."""

import copy
from itertools import product

import deepspeed
import pytest
import torch
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

import ringspan
from ringspan.sharded import ShardedTensor
from tests.integrations.common import (
    BACKENDS,
    LEARNING_RATE,
    assert_same_outcome,
    outcome,
    trainer_arguments,
    weights,
    zero_config,
)
from tests.integrations.test_accelerate import make_accelerator
from tests.modules.zoo import case
from tests.support.breadth import cases
from tests.support.models import assert_same


def check_loop(folder, name, backend):
    plain, loss = case(name)
    model, kinds = copy.deepcopy(plain), set()
    norm = [each for each in model.modules() if isinstance(each, torch.nn.Linear)][-2]
    norm.register_forward_hook(lambda _, __, output: kinds.add(type(output)))
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    if backend.startswith("zero"):
        ringspan.enable()
        config = zero_config(int(backend[-1]), 2, train_batch_size=1)
        model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        backward, update = model.backward, model.step
    else:
        accelerator = make_accelerator(backend, 2)
        model, optimizer = accelerator.prepare(model, optimizer)
        backward, update = accelerator.backward, lambda: (optimizer.step(), optimizer.zero_grad())
    reference = torch.optim.SGD(plain.parameters(), LEARNING_RATE)
    for _ in range(2):
        backward(loss(model))
        update()
        loss(plain).backward()
        reference.step()
        reference.zero_grad()
    assert kinds == {ShardedTensor}
    assert_same(weights(model), weights(plain))


@pytest.mark.parametrize(
    ("name", "backend"), cases(["gpt", "t5", "wan with lora"], BACKENDS, quick=[("gpt", "ddp"), ("t5", "zero3")])
)
def test_a_loop(job, name, backend):
    job(2, check_loop, name, backend)


def train_and_generate(folder, name, backend, cp):
    arguments = trainer_arguments(folder, backend, cp, predict_with_generate=True, generation_max_length=5)
    arguments["per_device_eval_batch_size"] = arguments["per_device_train_batch_size"]
    model, loss = case(name, batch=4)
    rows = [{key: x[row] for key, x in loss.args[0].items()} for row in range(4)] * 4
    if name == "bart":  # label smoothing takes the labels away from the model
        rows = [row | {"decoder_input_ids": row["labels"].roll(1).clamp(min=0)} for row in rows]
    trainer = Seq2SeqTrainer(
        model,
        Seq2SeqTrainingArguments(**arguments, label_smoothing_factor=0.1 * (name == "bart")),
        train_dataset=rows,
        compute_metrics=lambda result: {"sum": float(result.predictions.sum())},
    )
    trainer.train()
    trainer.evaluate(rows[:4])
    return outcome(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"), list(product(["t5", "bart", "whisper"], ["ddp", "fsdp", "zero2", "zero3"]))
)
def test_seq2seq_trainer(job, reference, name, backend):
    expected = reference(1, train_and_generate, name, "ddp", 1)
    assert_same_outcome(job(2, train_and_generate, name, backend, 2), expected, ignore=("total_flos",))
