"""Worker processes that play the ranks of a world, test after test, on the run's device."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from tests import simulated
from tests.support import devices, nccl_rules

# Workers are forked from a server that has done the slow imports once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


class Ranks:
    def __init__(self):
        self._workers = []

    def __call__(self, world, function, *args, timeout=240, nccl_safe=True, **kwargs):
        """Each rank's result. Unless a test plants a fault, the messages must be right under NCCL's rules too."""
        while len(self._workers) < world:
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        pipes = [pipe for _, pipe in self._workers[:world]]
        with tempfile.TemporaryDirectory() as folder:
            for rank, pipe in enumerate(pipes):
                pipe.send_bytes(pickle.dumps((rank, world, f"{folder}/store", function, args, kwargs)))
            try:
                results, logs = zip(*_collect(pipes, timeout), strict=True)
            except BaseException:
                self.close()
                raise
        if nccl_safe:
            nccl_rules.replay(logs)
        return list(results)

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


def _collect(pipes, timeout):
    answers, deadline = {}, time.monotonic() + timeout
    while waiting := [pipe for pipe in pipes if pipe not in answers]:
        ready = wait(waiting, deadline - time.monotonic())
        assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hung"
        for pipe in ready:
            failure, answers[pipe] = pickle.loads(pipe.recv_bytes())
            assert failure is None, f"rank {pipes.index(pipe)} failed:\n{failure}"
    return [answers[pipe] for pipe in pipes]


def _serve(pipe):
    recorder = nccl_rules.Recorder()
    while True:
        try:
            rank, world, store, function, args, kwargs = pickle.loads(pipe.recv_bytes())
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
            dist.init_process_group(devices.take_a_seat(rank), f"file://{store}", timedelta(seconds=200), world, rank)
            recorder.log.clear()
            answer = pickle.dumps((None, (function(*args, **kwargs), recorder.log)))
            if devices.chosen() != "cpu":
                torch.cuda.synchronize()  # an error may have left work in flight, on memory that the next test gets
            assert not (races := simulated.take_races()), "\n".join(races)
            dist.barrier(device_ids=None if devices.chosen() == "cpu" else [devices.current().index])
            dist.destroy_process_group()
            _clear_sharding_prop_cache()  # or an equal mesh of the next world would stand for this one's groups
        except EOFError:
            return
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(answer)
        gc.collect()  # ends the groups that only cycles keep
