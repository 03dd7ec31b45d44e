"""CPU time of a step through sentence-transformers' trainer, beside the same step under `ringspan.parallelize`.

torchrun --nproc-per-node 2 -m benchmarks.trainers.sentence_transformers
"""

import tempfile
import time
from functools import partial
from typing import Any

import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import AutoTokenizer

import ringspan
from benchmarks.trainers.glue import LARGE, STEPS, TINY, StepTimes, make, medians, report, trainer_settings
from tests.support.files import save_tiny_model


def embedder(folder: str, width: int, length: int) -> tuple[Any, Dataset]:
    save_tiny_model(folder)
    AutoTokenizer.from_pretrained(folder, pad_token="</s>").save_pretrained(folder)
    (model := make(width, length)[0].model).config.save_pretrained(folder)
    save_file(model.state_dict(), f"{folder}/model.safetensors")
    texts = ["".join(map(chr, letters)) for letters in torch.randint(97, 123, (4 * STEPS, length // 2)).tolist()]
    data = Dataset.from_dict({"anchor": texts, "positive": texts[::-1]})
    return SentenceTransformer(folder, device="cpu"), data


def own_loop(cp: int, size: tuple[int, int]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        model, data = embedder(folder, *size)
    wrapped = ringspan.parallelize(model, MESH, "ddp") if cp > 1 else torch.nn.parallel.DistributedDataParallel(model)
    loss, optimizer, times = MultipleNegativesRankingLoss(model), torch.optim.SGD(model.parameters(), 1e-3), []
    loss.model = wrapped
    for batch in data.take(2 * STEPS).iter(2):
        times.append(time.process_time())
        loss([model.preprocess(texts) for texts in batch.values()], None).backward()
        optimizer.step()
        optimizer.zero_grad()
    return times


def trainer(size: tuple[int, int]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        model, data = embedder(folder, *size)
        args = SentenceTransformerTrainingArguments(folder, per_device_train_batch_size=2, **trainer_settings())
        loss, steps = MultipleNegativesRankingLoss(model, gather_across_devices=True), StepTimes()
        SentenceTransformerTrainer(model, args, data, loss=loss, callbacks=[steps]).train()
    return steps.times


if __name__ == "__main__":
    MESH = ringspan.init_mesh(cp=2)
    plain = medians([partial(own_loop, 1, TINY), partial(trainer, TINY)])
    AcceleratorState._reset_state()
    ringspan.enable(cp=2)
    report(["sentence-transformers"], plain, medians([partial(own_loop, 2, LARGE), partial(trainer, LARGE)]))
