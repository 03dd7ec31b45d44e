"""A Trainer job in Ray Train, on two workers, against one process that is given the same batches."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.breadth import slow
from tests.support.files import ROOT
from tests.support.models import assert_same, tiny_model
from tests.support.ray import fit_on_two_workers

ROWS, STEPS_OF_ONE_RING = 12, 6


def train_on_a_worker(config):
    import ray.train
    from ray.data.collate_fn import NumpyBatchCollateFn
    from ray.train.huggingface.transformers import prepare_trainer
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    import ringspan

    ringspan.enable(cp=config["cp"])

    class Collate(NumpyBatchCollateFn):
        def __call__(self, rows):
            lines = [torch.arange(3 + n, 9 + 7 * n) % 90 + 3 for n in rows["id"]]
            ids = pad_sequence(lines, batch_first=True)
            return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    class Recording(Trainer):
        def training_step(self, model, inputs, *args):
            batches.append(inputs)
            return super().training_step(model, inputs, *args)

    folder, batches, tokens = Path(config["folder"]), [], []
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    model.model.norm.register_forward_pre_hook(ringspan.declare(lambda _, x: tokens.append(x[0].shape[:2].numel())))
    settings = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    args = TrainingArguments(folder, use_cpu=True, max_steps=config["steps"], save_strategy="no", **settings)
    data = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=2, collate_fn=Collate())
    prepare_trainer(Recording(model, args, train_dataset=data)).train()
    torch.save(
        (batches, tokens[-len(batches) :], model.state_dict()),
        folder / f"{ray.train.get_context().get_world_rank()}.pt",
    )


@pytest.mark.parametrize("cp", [2, slow("dynamic")])
def test_each_ring_reads_one_shard(tmp_path, cp):
    model, replicas = tiny_model(), 1 if cp == 2 else 2
    model.save_pretrained(tmp_path / "model")
    config = {"cp": cp, "folder": str(tmp_path), "steps": STEPS_OF_ONE_RING // replicas}
    subprocess.run([sys.executable, "-m", __name__, json.dumps(config)], cwd=ROOT, check=True, timeout=500)

    batches, tokens, weights = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True)
    firsts = [first for own in batches[:replicas] for batch in own for first in batch["input_ids"][:, 0].tolist()]
    assert sorted(firsts) == list(range(6, 6 + ROWS)), "each row once"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for together, *computed in zip(zip(*batches[:replicas], strict=True), *tokens, strict=True):
        targets = sum((batch["labels"][:, 1:] != -100).sum() for batch in together)
        sum(model(**batch, num_items_in_batch=targets).loss for batch in together).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert max(computed) <= 0.65 * sum(batch["attention_mask"].sum() for batch in together)
    assert_same(weights[1], model.state_dict())


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    fit_on_two_workers(lambda: train_on_a_worker(given), {"train": ROWS}, given["folder"])
