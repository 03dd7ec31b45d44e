"""What the plugin adds to a step of axolotl's packed SFT, on two CPU ranks: python -m benchmarks.trainers.axolotl

After each of the trainer's steps, a copy of the model takes the same batch in a bare loop: under `parallelize` beside
the ring, and plainly in one process. The second pair gives axolotl's own overhead. Times are the ranks' CPU time.
An argument sets `logging_steps`. Above 2, the median step is one that logs nothing.
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import mean, median
from time import process_time

from tests.trainers.axolotl import jobs  # isort: skip  (it turns telemetry off before axolotl is imported)

import torch
from transformers import AutoModelForCausalLM, TrainerCallback

import ringspan

STEPS, WARMUP = 23, 3


class Alternate(jobs.BasePlugin, TrainerCallback):
    def add_callbacks_post_trainer(self, cfg, trainer):
        self.cfg, self.times, step = cfg, [], trainer.training_step

        def keep_the_batch(model, batch, *args, **kwargs):
            self.batch = dict(batch)
            return step(model, batch, *args, **kwargs)

        trainer.training_step = keep_the_batch
        return [self]

    def on_train_begin(self, *args, **kwargs):
        self.copy = AutoModelForCausalLM.from_pretrained(self.cfg.base_model, use_cache=False).train()
        if self.cfg.ringspan_cp:
            self.copy = ringspan.parallelize(self.copy, ringspan.init_mesh(cp=2), "ddp")
        self.optimizer = torch.optim.SGD(self.copy.parameters(), lr=1e-3)
        self.since = process_time()

    def on_step_end(self, *args, **kwargs):
        middle = process_time()
        self.copy(**self.batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.times.append((middle - self.since, (end := process_time()) - middle))
        self.since = end

    def on_train_end(self, args, *_, **kwargs):
        torch.save(self.times[WARMUP:], f"{args.output_dir}/result{os.environ['RANK']}.pt")


def main(logging_steps):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = jobs.write_inputs(folder, hidden=256, layers=4, longest=300, samples=120) | jobs.sft(folder)
        settings |= {
            "sample_packing": True,
            "sequence_len": 1024,
            "micro_batch_size": 1,
            "gradient_accumulation_steps": 1,
        }
        settings |= {"max_steps": STEPS, "learning_rate": 1e-3, "test_datasets": None}
        settings["logging_steps"] = logging_steps
        extra, bare = {}, {}
        for job, ranks, cp in ("plain", 1, None), ("ring", 2, 2):
            results = jobs.run(folder / job, settings, ranks, cp, watch=Alternate)
            bare[job] = mean(median(loop for _, loop in times) for times in results)
            extra[job] = mean(median(trainer - loop for trainer, loop in times) for times in results)
            print(f"{job}: a bare step takes {bare[job] * 1e3:.1f} ms, and axolotl's {extra[job] * 1e3:+.1f} ms")
        print(f"the glue: {(extra['ring'] - extra['plain']) / bare['ring']:+.1%} of a step under parallelize")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
