"""Checkpoints that are written while training goes on, their records, and what they refuse to store."""

import contextlib
import copy
import math
import os
import resource
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import ringspan
from ringspan.nn.weights import local_part
from ringspan.training import CheckpointError, Checkpoints
from ringspan.training.checkpoints import drafts, newest_record, snapshot
from tests.parallel.training import assert_part_of, on_mesh, weights_of
from tests.support.breadth import slow
from tests.support.files import run_python
from tests.support.models import tiny_model
from tests.training.test_checkpoints import start


@contextlib.contextmanager
def held_disk():
    """Inside, no write gets past its first chunk."""
    released, sync = threading.Event(), os.fsync
    with mock.patch("os.fsync", lambda descriptor: released.wait() and sync(descriptor)):
        try:
            yield
        finally:
            released.set()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def train_past_a_save(folder, sizes):
    model, _ = on_mesh(tiny_model(attention_dropout=0.2, tie_word_embeddings=True), sizes)
    train, checkpoints = start(folder, model)
    train(0)
    record = {"lr": [0.01], "name": "é"}
    with mock.patch.object(snapshot, "SLAB", 1001):  # so that tensors, and even numbers, lie across slabs
        with held_disk():
            checkpoints.save(1, background=True, record=record)
            record["lr"].append(1)
            losses, weights = [train(step)["loss"] for step in (1, 2, 3)], weights_of(model)
            assert names_in(folder) == ["step-00000001.partial"]
            dist.barrier()
        assert newest_record(folder) == (1, {"lr": [0.01], "name": "é"})
    assert checkpoints.load() == 1
    assert [train(step)["loss"] for step in (1, 2, 3)] == losses
    assert all(value.equal(weights[name]) for name, value in weights_of(model).items())


@pytest.mark.parametrize("world, sizes", [(2, {"cp": 2}), slow(4, {"pp": 2}), slow(4, {"tp": 2})], ids=str)
def test_training_goes_on_and_does_not_change_what_is_written(ranks, tmp_path, world, sizes):
    ranks(world, train_past_a_save, tmp_path, sizes)


def odd_buffers():
    model = nn.Module()
    floats = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64"
    for name in f"{floats} int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool".split():
        model.register_buffer(f"odd_{name}", (torch.arange(21).view(3, 7) % 5).to(getattr(torch, name)).T)
    model.register_buffer("scalar", torch.tensor(2.5))
    model.register_buffer("empty", torch.zeros(0, 3))
    model.register_buffer("strided", torch.arange(12.0)[3::20])
    model.register_buffer("expanded", torch.ones(1).expand(4))
    return model


def test_any_dtype_and_layout_is_stored_as_safetensors_reads_it(tmp_path):
    model = odd_buffers()
    Checkpoints(tmp_path, model).save(1)
    (shard,) = tmp_path.glob("*/*.safetensors")
    stored = load_file(shard)
    for name, value in model.state_dict().items():
        found = stored[f"model/{name}"]
        assert (found.dtype, found.shape, found.tolist()) == (value.dtype, value.shape, value.tolist())


def test_the_hosts_memory_is_used_again(tmp_path):
    checkpoints = Checkpoints(tmp_path, nn.Linear(2, 2))
    checkpoints.save(1, background=True)
    with mock.patch("torch.empty", wraps=torch.empty) as empty:
        checkpoints.save(2, background=True)
    assert {call.args for call in empty.call_args_list} <= {(0,)}
    assert checkpoints.steps() == [1, 2]


def save_copies(folder):
    torch.manual_seed(0)
    Checkpoints(folder, nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))).save(1)


def test_copies_are_written_once_and_the_ranks_share_the_work(ranks, tmp_path):
    ranks(2, save_copies, tmp_path)
    assert [len(load_file(shard)) for shard in tmp_path.glob("*/*.safetensors")] == [4, 4]


def fail_in_the_background(folder):
    checkpoints = Checkpoints(folder, nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200)), keep=1)
    checkpoints.save(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    calls = checkpoints.wait, checkpoints.steps, checkpoints.load, lambda: checkpoints.save(3)
    for number, call in enumerate(calls):
        if dist.get_rank() == number % 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            checkpoints.save(2, background=True)
            with pytest.raises(CheckpointError, match=rf"step-00000002.*Rank {number % 2}.*File too large"):
                call()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert names_in(folder) == ["step-00000001"]
    checkpoints.save(2, background=True)
    assert checkpoints.steps() == [2]


def test_a_failed_write_is_raised_on_every_rank_by_the_next_call(ranks, tmp_path):
    ranks(2, fail_in_the_background, tmp_path)


def save_without_seeing_receipts(folder):
    checkpoints = Checkpoints(folder, nn.Linear(2, 2), keep=1)
    with mock.patch.object(drafts.Draft, "files_if_last", return_value=None):
        for step in 1, 2:
            checkpoints.save(step)
    assert names_in(folder) == ["step-00000002"] and checkpoints.load() == 2


def test_a_file_system_that_shows_new_files_late_still_gets_its_checkpoint(ranks, tmp_path):
    ranks(2, save_without_seeing_receipts, tmp_path)


def save_on_a_bad_disk(folder):
    ringspan.init_mesh(timeout=2)
    checkpoints, sync = Checkpoints(folder, nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40))), os.fsync
    is_bad = dist.get_rank() == 1
    slow_disk = mock.patch("os.fsync", lambda descriptor: (time.sleep(0.3 * is_bad), sync(descriptor)))
    with slow_disk, mock.patch.object(snapshot, "SLAB", 1000):  # eight chunks, which take longer than the timeout
        checkpoints.save(1)
    hung_disk = held_disk() if is_bad else contextlib.nullcontext()
    with hung_disk, pytest.raises(CheckpointError, match="Rank 1: The disk has not answered for 2 seconds"):
        checkpoints.save(2)
    assert checkpoints.load() == 1


@pytest.mark.slow
def test_a_slow_disk_is_waited_for_and_a_hung_one_is_not(ranks, tmp_path):
    ranks(2, save_on_a_bad_disk, tmp_path)


def refuse_a_diverged_model(folder):
    model, _ = on_mesh(tiny_model(), {"cp": 2})
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    weight = model.model.norm.weight
    optimizer.state[weight]["momentum_buffer"] = momentum = torch.zeros_like(weight)
    checkpoints, sound = Checkpoints(folder, model, optimizer, keep=1), weights_of(model)
    checkpoints.save(1)
    for tensor, value, background in (weight, math.nan, True), (weight, -math.inf, False), (momentum, math.nan, True):
        if dist.get_rank() == 1:
            local_part(tensor)[-1] = value
        with pytest.raises(CheckpointError, match=r"untouched\. .*model\.norm\.weight\S* is not finite"):
            checkpoints.save(2, background=background)
        assert names_in(folder) == ["step-00000001"] and checkpoints.load() == 1
        assert_part_of(model, sound, tolerance=0)
        optimizer.state[weight]["momentum_buffer"] = momentum


def test_weights_that_are_not_finite_are_never_stored(ranks, tmp_path):
    ranks(2, refuse_a_diverged_model, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_one_nan_is_found_anywhere_but_a_mask_may_be_infinite(tmp_path, dtype):
    model = nn.Module()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    for place in 0, 517, 1002:
        model.weight = nn.Parameter(torch.ones(1003).index_fill(0, torch.tensor(place), math.nan).to(dtype))
        with pytest.raises(CheckpointError, match="model/weight is not finite"):
            Checkpoints(tmp_path, model).save(1)
    model.weight = nn.Parameter(torch.full((1003,), torch.finfo(dtype).max, dtype=torch.float64).to(dtype))
    Checkpoints(tmp_path, model).save(1)


def test_records(tmp_path):
    checkpoints = Checkpoints(tmp_path / "run", nn.Linear(2, 2))
    assert newest_record(tmp_path / "run") == (0, None)
    checkpoints.save(1)
    assert newest_record(tmp_path / "run") == (1, None)
    with pytest.raises(CheckpointError, match="not JSON serializable"):
        checkpoints.save(2, record={"output": Path("run")})
    checkpoints.save(2, record={"max_norm": math.inf})
    assert newest_record(tmp_path / "run") == (2, {"max_norm": math.inf})
    (tmp_path / "run/step-00000002/record.json").write_text('{"max_norm": 1}')
    for read in checkpoints.load, lambda: newest_record(tmp_path / "run"):
        with pytest.raises(CheckpointError, match=r"resume from step-00000001.*record\.json is damaged"):
            read()


def test_the_state_of_others_is_that_of_the_call(tmp_path):
    state, loaded = {"seen": [1], "counts": torch.ones(2)}, []
    other = SimpleNamespace(state_dict=lambda: state, load_state_dict=lambda got: loaded.append(copy.deepcopy(got)))
    checkpoints = Checkpoints(tmp_path, nn.Linear(2, 2), other=other)
    with held_disk():
        checkpoints.save(1, background=True)
        state["seen"].append(2)
        state["counts"] += 1
    checkpoints.load()
    assert loaded[0]["seen"] == [1] and loaded[0]["counts"].tolist() == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["return", "raise"])
def test_the_end_of_the_program_does_not_lose_a_save(tmp_path, ending):
    """Rank 1's disk is slow. Rank 0 ends first, upon which torchrun would end rank 1."""
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    code, output = run_python(*launcher, "-m", "tests.training.loop", tmp_path, "--end-while-saving", ending)
    assert (code == 0) == (ending == "return"), output
    assert newest_record(tmp_path / "checkpoints")[0] == 1


def die_while_saving(folder):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    checkpoints = Checkpoints(folder, model, keep=1)
    checkpoints.save(1)
    with held_disk() if dist.get_rank() == 1 else contextlib.nullcontext():
        checkpoints.save(2, background=True)
        while not list(folder.glob("*/receipt-0-*.json")):
            time.sleep(0.01)
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGKILL)
    checkpoints.wait()


def test_a_rank_that_is_killed_leaves_the_last_checkpoint_whole(fresh_ranks, tmp_path):
    with pytest.raises((EOFError, AssertionError)):
        fresh_ranks(2, die_while_saving, tmp_path)
    assert names_in(tmp_path) == ["step-00000001", "step-00000002.partial"]
    checkpoints = Checkpoints(tmp_path, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), keep=1)
    assert checkpoints.load() == 1
    checkpoints.save(2)
    assert names_in(tmp_path) == ["step-00000002"]
