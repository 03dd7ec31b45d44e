"""CPU time of an ms-swift step, in turns with the same model and batch in a bare loop, with and without the ring.

.venv-swift/bin/python -m benchmarks.trainers.swift
"""

import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tests.conftest
import tests.trainers.swift.conftest  # noqa: F401  (both keep the libraries offline)

# isort: split
import torch
from swift.pipelines import sft_main
from swift.trainers import Seq2SeqTrainer
from transformers import AutoModelForCausalLM

import ringspan
from tests.trainers.swift import jobs

STEPS, WARM_UP, TOKENS = 14, 3, 1536


def time_steps(cp: int | str | None, words: list[str]) -> dict[str, float]:
    """ms-swift's time is all that passes between two bare steps, so it includes loading and logging."""
    times: dict[str, list[float]] = {"swift": [], "bare": []}
    plain_step, bare, optimizer, last = Seq2SeqTrainer.training_step, None, None, 0.0

    def step(trainer: Any, model: Any, inputs: dict[str, Any], *args: Any) -> Any:
        nonlocal bare, optimizer, last
        if bare is None:
            bare = AutoModelForCausalLM.from_pretrained(words[words.index("--model") + 1]).train()
            if cp == 2:
                bare = ringspan.parallelize(bare, ringspan.init_mesh(cp=2), data_parallel="ddp")
            else:
                bare = torch.nn.parallel.DistributedDataParallel(ringspan.balance(bare) if cp else bare)
            optimizer = torch.optim.SGD(bare.parameters(), lr=1e-4)
        start = time.process_time()
        bare(input_ids=inputs["input_ids"], labels=inputs["labels"], use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times["swift"].append(start - last)
        times["bare"].append((last := time.process_time()) - start)
        return plain_step(trainer, model, inputs, *args)

    with patch.object(Seq2SeqTrainer, "training_step", step):
        sft_main(words)
    return {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}


def main() -> None:
    case = {"tuner_type": "full", "gradient_checkpointing": False, "learning_rate": 1e-4, "max_steps": STEPS}
    case |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    case |= {"val_dataset": None, "eval_steps": None, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jobs.write_inputs(folder, hidden_size=256, intermediate_size=768, num_hidden_layers=4, initializer_range=0.02)
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "abc" * (TOKENS // 3)}]
        (folder / "train.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 2 * STEPS)
        for cp in None, 2, "dynamic":
            runs = jobs.launch(folder, 2, cp, {"step": case}, partial(time_steps, cp))
            swift, bare = (statistics.mean(jobs.seen_by(runs, "step", i)[k] for i in (0, 1)) for k in ("swift", "bare"))
            print(f"cp={cp}: ms-swift {swift * 1e3:.0f} ms, bare {bare * 1e3:.0f} ms, {swift / bare - 1:+.1%}")


if __name__ == "__main__":
    main()
