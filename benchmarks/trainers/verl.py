"""A GRPO step through verl's worker, with and without the ring, in the CPU time of two ranks.

    .venv-verl/bin/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.trainers.verl

The gain is that of a whole step: old log-probabilities with entropy, and then the actor's update. Then an update
through verl is timed beside a bare loop, with the ring and without. The glue, which is less than their noise, is also
timed alone: regrouping the rows, and preparing the inputs.
"""

import tests.trainers.verl  # noqa: F401  (it gives verl a CPU platform)

# isort: split
import argparse
import tempfile
import time
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import ringspan
from ringspan_patches.integrations.verl.groups import regroup
from tests.trainers.verl.job import dispatch, make_worker, rollouts, save_model

SIZES = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 768, "initializer_range": 0.02}


def bare_loop(path, rows, on_ring):
    """An update with no trainer, from the same micro-batches."""
    model = AutoModelForCausalLM.from_pretrained(path).train()
    model.gradient_checkpointing_enable()
    if on_ring:
        ringspan.parallelize(model, ringspan.init_mesh(cp=2))
    else:
        for module in *model.model.layers, model:
            fully_shard(module)
        rows = rows[dist.get_rank() * len(rows) // 2 :][: len(rows) // 2]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    inputs = {name: torch.cat([row[name] for row in rows])[None] for name in ("input_ids", "position_ids")}

    def update():
        if on_ring:
            loss = -ringspan.token_logprobs(model, **inputs).mean()
        else:
            loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return update


def update(worker, rows):
    worker.train_batch(dispatch(worker, rows, calculate_entropy=False))


def glue(worker, batch, is_pooled):
    for micro_batch in regroup(batch, worker.engine.get_data_parallel_group(), is_pooled).micro_batches:
        worker.engine.prepare_model_inputs(micro_batch)


def whole_step(worker, rows):
    worker.infer_batch(dispatch(worker, rows, compute_loss=False))
    update(worker, rows)


def measure(steps, repeats):
    """Each one's median, in turns, after one run to warm up."""
    seconds = {name: [] for name in steps}
    for _ in range(repeats + 1):
        for name, step in steps.items():
            dist.barrier()
            start = time.process_time()
            step()
            dist.all_reduce(spent := torch.tensor(time.process_time() - start))
            seconds[name].append(spent.item())
    return {name: round(median(each[1:]), 3) for name, each in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=768)
    parser.add_argument("--response", type=int, default=128, help="the longest; the shortest has half")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(paths := [save_model(folder, **SIZES) if dist.get_rank() == 0 else None])
        make = partial(make_worker, paths[0])
        rows = rollouts(2, 8, args.prompt, args.response, SIZES["vocab_size"])
        # One row at a time is the fastest for verl's engine here, since SDPA masks a packed batch densely.
        workers = {"verl": make(None, rows=1), "cp=2": make(2, rows=8), "dynamic": make("dynamic", rows=8)}
        gain = measure({name: partial(whole_step, each, rows) for name, each in workers.items()}, args.repeats)
        few = rows[:2]
        steps = {
            "verl, cp=2": partial(update, make(2, rows=16), rows),
            "parallelize": bare_loop(paths[0], rows, True),
            "verl, two rows": partial(update, workers["verl"], few),
            "FSDP2, two rows": bare_loop(paths[0], few, False),
        }
        for name in "cp=2", "dynamic":
            batch = dispatch(workers[name], rows, use_dynamic_bsz=False, micro_batch_size_per_gpu=8)
            steps[f"glue, {name}"] = partial(glue, workers[name], batch, name == "dynamic")
        cost = measure(steps, 2 * args.repeats)
    if dist.get_rank() == 0:
        print("step, s:", gain, "gain:", {name: round(gain["verl"] / gain[name], 2) for name in ("cp=2", "dynamic")})
        print("update, s:", cost)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
