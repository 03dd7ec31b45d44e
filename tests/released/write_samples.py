"""How samples/ was made. Its files stand for those on users' disks, so never write them again with newer code.

With version 0.1.0 installed: torchrun --nproc-per-node 2 tests/released/write_samples.py FOLDER
"""

import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ringspan
from ringspan.training import Checkpoints, Documents, PackedStream

DOCUMENTS = [[5, 6, 7], [70_000], [0, 1, 2, 3, 2**31 - 1], [8, 9]]
STEPS, SEED = 2, 7


def small_model():
    """Five rows split unevenly over two ranks, and the head is tied to the embedding."""
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    model[1].weight = model[0].weight
    with torch.no_grad():
        model[0].weight.copy_(torch.arange(10).view(5, 2) / 8)
        model[1].bias.copy_(torch.arange(5) / -4)
    return model


def optimizer_and_schedule(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)


def train(model, optimizer, schedule):
    for _ in range(STEPS):
        model(torch.arange(5)).square().mean().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def main(folder):
    mesh = ringspan.init_mesh(cp=2)
    if dist.get_rank() == 0:
        Documents.write(folder / "tokens", DOCUMENTS)
    dist.barrier()
    stream = PackedStream(Documents.open(folder / "tokens"), mesh, rows=1, length=4, seed=SEED)
    next(stream)

    model = fully_shard(small_model(), mesh=mesh["cp"])
    optimizer, schedule = optimizer_and_schedule(model)
    train(model, optimizer, schedule)
    torch.manual_seed(SEED + dist.get_rank())
    random.seed(SEED + dist.get_rank())
    Checkpoints(folder / "checkpoints", model, optimizer, schedule=schedule, data=stream).save(STEPS)
    print("the next rows are", [next(stream)["input_ids"][0].tolist() for _ in range(3)])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
