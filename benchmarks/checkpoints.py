"""How long a save holds up the training, and the host memory that it takes, beside torch's own writer."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM, LlamaConfig

import ringspan
from benchmarks.harness import run_ranks
from benchmarks.report import HEADER, Result
from benchmarks.resident import peak_bytes, resident_bytes, return_freed_tensors
from ringspan.nn.weights import local_part
from ringspan.training import Checkpoints
from ringspan.training.checkpoints.state import TrainingState


def measure(folder: Path, width: int, rounds: int) -> list[Result]:
    return_freed_tensors()
    config = LlamaConfig(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=4, vocab_size=16 * width)
    model = ringspan.parallelize(AutoModelForCausalLM.from_config(config), ringspan.init_mesh(cp=2))
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(16)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    state = TrainingState(model, optimizer)
    tensors = state.weights | state.moments()
    share = sum(local_part(tensor).nbytes for tensor in tensors.values())

    background, blocking = (Checkpoints(folder / name, model, optimizer, keep=1) for name in ("background", "blocking"))
    torchs_writer = dcp.HuggingFaceStorageWriter(str(folder / "torch"), save_distributed=True)
    saves: dict[str, Callable[[int], object]] = {
        "background": lambda step: background.save(step, background=True),
        "blocking": blocking.save,
        "torch's writer, with no checksums": lambda _: dcp.save(tensors, storage_writer=torchs_writer),
    }
    memory = {}
    for name, save in saves.items():  # the first save also finds its memory, which later ones in the background reuse
        before = resident_bytes()
        memory[name] = (peak_bytes(lambda save=save: (save(0), background.wait())) - before) / share
    stalls: dict[str, list[float]] = {name: [] for name in saves}
    busy: dict[str, list[float]] = {name: [] for name in saves}
    for step in range(1, rounds + 1):
        for name, save in saves.items():
            dist.barrier()
            start, used = time.perf_counter(), time.process_time()
            save(step)
            stalls[name].append(time.perf_counter() - start)
            busy[name].append(time.process_time() - used)
            background.wait()
    return [
        Result(f"Seconds that a step waits for a save of {share / 2**20:.0f} MiB per rank", _medians(stalls)),
        Result("CPU seconds in that wait", _medians(busy)),
        Result("Peak host memory of a save, over the rank's share of the checkpoint", memory),
    ]


def _medians(samples: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="a folder on the disk to measure (default: the temporary one)")
    parser.add_argument("--width", type=int, default=640, help="the model's hidden size (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        print(HEADER, *run_ranks(2, measure, Path(scratch), args.width, args.rounds), sep="\n")
