"""The option `memory` beside full activation checkpointing, where half of the batches would fit without any."""

import copy
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.memory import llama
from benchmarks.report import Result
from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Transport
from ringspan.options import Options
from ringspan.planner.auto.feature import AutoMemory
from ringspan_patches.attach import attach, enable_activation_checkpointing

_LENGTHS = {"evenly spread": (256, 640, 384, 768, 512, 896), "with a long tail": (256, 640, 384, 1024, 512, 1536)}
_BUDGET = 0.195  # GiB, in which 512 tokens need no checkpointing


def auto_memory(quick: bool) -> list[Result]:
    return [result for kind in _LENGTHS for result in _on_lengths(kind, quick)]


def _on_lengths(kind: str, quick: bool) -> list[Result]:
    torch.manual_seed(0)
    layers, lengths, turns = (2, _LENGTHS[kind][:1], 1) if quick else (8, _LENGTHS[kind], 3)
    plain = AutoModelForCausalLM.from_config(llama(1024, 256, 704, layers, 4, 2)).train()
    batches = [torch.randint(1024, (1, length)) for length in lengths]

    def measure(transport: Transport) -> list[Result]:
        models = {"ringspan": copy.deepcopy(plain), "full checkpointing": copy.deepcopy(plain)}
        chooser = attach(models["ringspan"], transport, Options(memory=_BUDGET)).find(AutoMemory)
        enable_activation_checkpointing(models["full checkpointing"])
        attach(models["full checkpointing"], transport, Options())
        seconds = {name: [[] for _ in batches] for name in models}
        checkpointed = {}
        for model in models.values():  # the first step probes the model
            _timed_step(model, batches[0])
        for _ in range(turns):
            for number, ids in enumerate(batches):
                for name, model in models.items():
                    seconds[name][number].append(_timed_step(model, ids))
                checkpointed[number] = chooser.rung.checkpointed
        totals = {name: sum(map(statistics.median, times)) for name, times in seconds.items()}
        without = sum(not count for count in checkpointed.values()) / len(batches)
        return [
            Result(f"CPU seconds within a memory budget, for lengths {kind}", totals),
            Result("Share of those batches that need no checkpointing", {"ringspan": without}),
        ]

    return play_ring(1, measure)[0]


def _timed_step(model: torch.nn.Module, ids: torch.Tensor) -> float:
    model.zero_grad()
    start = time.process_time()
    model(input_ids=ids, labels=ids).loss.backward()
    return time.process_time() - start
