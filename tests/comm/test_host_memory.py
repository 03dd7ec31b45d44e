"""Offload's arena and streams. A stand-in for the side stream makes each copy as late as a GPU is allowed to."""

import random
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ringspan.attention.executor import Executor
from ringspan.comm import host_memory
from ringspan.comm.host_memory import Arena, Parked
from tests.support.models import assert_exact, packed_batch, tiny_model


class LateStream(TorchFunctionMode):
    """It holds copies back until something waits for an event that was recorded after them."""

    def __init__(self):
        super().__init__()
        self.copies, self.done, self.log = [], 0, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.copy_:
            return function(*args, **kwargs or {})
        assert kwargs == {"non_blocking": True}
        target, source = args
        self.copies.append((target, source))
        return target

    def wait_stream(self, other):
        pass

    def event(self):
        def record(_):
            event.place = len(self.copies)
            self.log.append("start")

        def wait(_):
            self.log.append("wait")
            while self.done < event.place:
                target, source = self.copies[self.done]
                target.copy_(source)
                self.done += 1

        return (event := SimpleNamespace(record=record, wait=wait))


@pytest.fixture
def arena(monkeypatch):
    monkeypatch.setattr(host_memory, "PAGE", 256)
    monkeypatch.setattr(host_memory, "SLAB", 2048)
    arena, late = Arena(torch.device("cpu")), LateStream()
    arena._side_stream = late
    arena._streams = SimpleNamespace(
        Event=late.event, current_stream=id, stream=contextmanager(lambda _: _inside(late))
    )
    monkeypatch.setattr(host_memory, "arena_of", lambda device: arena)
    return arena


def _inside(mode):
    with mode:
        yield


def test_tensors_of_any_size_come_back_and_the_arena_stays_as_small_as_the_largest_step(arena):
    rng, largest = random.Random(0), 0
    for _ in range(30):
        tensors = [
            torch.randn(2, rng.randint(0, 400)).T.to(rng.choice([torch.float64, torch.bfloat16])) for _ in range(5)
        ]
        parked = [Parked(x) for x in tensors]
        largest = max(largest, sum(x.nbytes + 256 for x in tensors))
        del parked[1], tensors[1]  # its pages go to the next one, while its copy may still be waiting
        tensors.append(torch.randn(9))
        parked.append(Parked(tensors[-1]))
        for each in parked:
            each.let_go()
        assert all(torch.equal(each.fetch(), x) for each, x in zip(parked[::-1], tensors[::-1], strict=True))
        del parked, each
    assert arena.nbytes <= largest + 2048


def test_a_tensor_comes_back_with_its_strides(arena):
    tensor = torch.randn(2, 3, 4, 5).permute(2, 0, 3, 1)
    (parked := Parked(tensor)).let_go()
    assert torch.equal(back := parked.fetch(), tensor) and back.stride() == tensor.stride()


def test_a_model_is_exact_and_each_copy_has_a_layer_to_hide_behind(arena, monkeypatch):
    log, attend = arena._side_stream.log, Executor.forward
    monkeypatch.setattr(Executor, "forward", lambda *args: log.append("layer") or attend(*args))
    model = tiny_model(num_hidden_layers=3)
    model.gradient_checkpointing_enable()
    model.model.norm = torch.nn.Identity()  # so that only the layers' inputs are parked
    assert_exact(model, packed_batch([29, 1, 9]), cp=1, offload=True, keep_attention=False)
    forward = "start layer wait " * 3
    backward = "start wait " + "start layer wait " * 2 + "layer"  # only the top layer's own input is not hidden
    assert " ".join(log) == forward + backward


def test_the_stand_in_notices_a_missing_wait(arena, monkeypatch):
    monkeypatch.setattr(Arena, "wait_for", lambda *_: None)
    parked = Parked(ones := torch.ones(5))
    parked.let_go()
    assert not torch.equal(parked.fetch(), ones)
