"""A remedy fits the way that the ring was started, and works when it is followed."""

import re

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import Trainer, TrainingArguments

import ringspan
from ringspan import RingError, remedies
from ringspan.cli.arguments import parse_setting
from ringspan.remedies import Start
from ringspan_patches.integrations import ring
from tests.integrations.common import collate, samples, trainer_arguments, zero_config
from tests.integrations.test_accelerate import make_accelerator
from tests.support.breadth import slow
from tests.support.models import plain_batch, tiny_model

ROWS = samples(8, length=20)


def by_world_rank():
    return DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS), collate_fn=collate)


def remedy_for_different_batches(run):
    with pytest.raises(RingError, match="differ in") as raised:
        run()
    assert "mesh" not in str(raised.value)
    return str(raised.value)


def check_the_sampler(message, model):
    """The message's own code shares every row out once, and passes the ranks' comparison."""
    code = re.search(r"DistributedSampler\(data.*? // \d+\)", message)[0]
    sampler = eval(code, {"DistributedSampler": DistributedSampler, "data": ROWS, "torch": torch})
    for batch in DataLoader(ROWS, 2, sampler=sampler, collate_fn=collate):
        with torch.no_grad():
            model(**batch)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, list(sampler))
    assert sorted(row for rows in everyone[::2] for row in rows) == list(range(len(ROWS)))


def check_deepspeed(folder):
    ringspan.enable()
    model, config = tiny_model(), zero_config(1, train_micro_batch_size_per_gpu=2)
    config["context_parallel"] = {"size": 2, "outputs": "sharded"}
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters()),
        config=config,
        training_data=ROWS,
        collate_fn=collate,
    )
    message = remedy_for_different_batches(lambda: engine(**next(iter(by_world_rank()))))
    assert "deepspeed.initialize(training_data=...)" in message and "accelerator" not in message
    check_the_sampler(message, engine)
    loader.num_local_io_workers = 0  # DeepSpeed's own workers are slow to start, and would outlive the test
    assert engine(**next(iter(loader))).loss.isfinite()

    logits = engine(**plain_batch(), output_logits=True).logits
    with pytest.raises(ringspan.UnsupportedError, match='set "outputs": "whole" in the DeepSpeed config'):
        logits.data_ptr()


def check_accelerate(folder, backend):
    accelerator, model = make_accelerator(backend, 2), tiny_model()
    loader = DataLoader(ROWS, 2, shuffle=True, collate_fn=collate)
    model, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    message = remedy_for_different_batches(lambda: model(**next(iter(by_world_rank()))))
    assert "accelerator.prepare" in message and "deepspeed" not in message
    check_the_sampler(message, model)
    assert model(**next(iter(loader))).loss.isfinite()


class OwnLoader(Trainer):
    follows_the_remedy = False

    def get_train_dataloader(self):
        if not self.follows_the_remedy:
            return by_world_rank()
        loader = DataLoader(ROWS, 2, collate_fn=lambda rows: collate(rows) | {"output_logits": True})
        return self.accelerator.prepare(loader)

    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.square().mean()


def check_trainer(folder, backend):
    ringspan.enable()
    ring.obey_the_command_line({}, checkpointing=False)

    def train(follows_the_remedy):
        arguments = TrainingArguments(**trainer_arguments(folder, backend, 2, batch=2, max_steps=1))
        trainer = OwnLoader(tiny_model(), arguments, train_dataset=ROWS)
        trainer.follows_the_remedy = follows_the_remedy
        return trainer.train()

    message = remedy_for_different_batches(lambda: train(False))
    assert "self.accelerator.prepare(loader)" in message
    assert "no DistributedSampler" in message  # a prepared loader that keeps one gives only a part of the data
    assert remedies.option("outputs", "whole") == "`ringspan run --set outputs=whole`"
    assert remedies.keyword("output_logits=True").startswith("Let the data collator add")
    assert train(True).training_loss > 0


@pytest.mark.parametrize(
    ("world", "check", "arguments"),
    [
        (2, check_deepspeed, ()),
        slow(4, check_deepspeed, ()),
        slow(4, check_accelerate, ("ddp",)),
        slow(2, check_accelerate, ("zero2",)),
        slow(2, check_trainer, ("ddp",)),
        slow(2, check_trainer, ("zero2",)),
    ],
)
def test_ranks_with_different_batches_get_a_remedy_that_works(job, world, check, arguments):
    job(world, check, *arguments)


def check_the_mesh(folder):
    assert "init_mesh" in remedies.longer_timeout()  # `ring_attention` ignores a timeout of its own
    model = ringspan.parallelize(tiny_model(), ringspan.init_mesh(cp=2))
    with pytest.raises(RingError, match="by the mesh's dp rank"):
        model(**plain_batch(seed=dist.get_rank()))
    assert "parallelize" in remedies.longer_timeout()


@pytest.mark.slow
def test_a_mesh_is_named_where_there_is_one(job):
    job(2, check_the_mesh)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (Start(), "share_prefixes=False"),
        (Start("mesh"), "share_prefixes=False"),
        (Start("accelerate"), "ringspan.enable(share_prefixes=False)"),
        (Start("trainer", by_ringspan_run=True), "`ringspan run --set share_prefixes=false`"),
        # To set it in a second place would be an error.
        (Start("trainer", by_ringspan_run=True, in_the_script=["share_prefixes"]), "ringspan.enable(share_prefixes="),
        (Start("deepspeed", by_ringspan_run=True, in_deepspeeds_config=["share_prefixes"]), '"share_prefixes": false'),
    ],
)
def test_an_option_is_spelt_for_the_place_where_it_can_be_set(monkeypatch, start, words):
    monkeypatch.setattr(remedies, "_start", start)
    assert remedies.option("share_prefixes", False).startswith(words)


@pytest.mark.parametrize("setting", [("outputs", "whole"), ("share_prefixes", False), ("tile_tokens", 0)])
def test_ringspan_run_reads_what_a_remedy_writes(monkeypatch, setting):
    monkeypatch.setattr(remedies, "_start", Start("accelerate", by_ringspan_run=True))
    assert parse_setting(remedies.option(*setting).strip("`").split()[-1]) == setting
