"""A small training loop for tests that need a real launcher. Each rank notes its progress in a file."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ringspan
from ringspan.training import Checkpoints, Preemption, clip_grad_norm


def end_while_saving(checkpoints, ending):
    if dist.get_rank() == 1:
        sync, delays = os.fsync, iter([15])  # once, for longer than rank 0 needs to exit
        os.fsync = lambda descriptor: (time.sleep(next(delays, 0)), sync(descriptor))
    checkpoints.save(1, background=True)
    if ending == "raise" and dist.get_rank() == 0:
        raise ZeroDivisionError


def train(model, checkpoints, folder, stall):
    with Preemption() as preemption:
        for step in range(checkpoints.load() + 1, 100_000):
            model(torch.ones(2)).sum().backward()
            (folder / f"pid-{os.getpid()}").write_text(str(step))
            time.sleep(3600 if stall and step == 3 and dist.get_rank() == 1 else 0.05)
            clip_grad_norm(model, 1.0)
            if preemption.requested():
                checkpoints.save(step, record={"preempted": True})
                return
            if step % 3 == 0:
                checkpoints.save(step, background=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--end-while-saving")
    parser.add_argument("--stall", action="store_true")
    args = parser.parse_args()
    ringspan.init_mesh(timeout=5 if args.stall else None)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    checkpoints = Checkpoints(args.folder / "checkpoints", model)
    if args.end_while_saving:
        end_while_saving(checkpoints, args.end_while_saving)
    else:
        train(model, checkpoints, args.folder, args.stall)
    dist.destroy_process_group()
    (args.folder / f"ended-{os.environ['RANK']}").touch()
