"""Checkpoints: across meshes, under damage, and when a save is cut short."""

import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ringspan.files import manifest
from ringspan.training import CheckpointError, Checkpoints
from tests.parallel.training import assert_part_of, backward, on_mesh, packed_rows
from tests.support.breadth import slow
from tests.support.models import assert_same, tiny_model


def start(folder, model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)  # a tiny eps would magnify rounding
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 3], 0.5)

    def train(step):
        loss = backward(model, packed_rows(4, step))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return {"loss": loss}

    return train, Checkpoints(folder, model, optimizer, schedule=schedule)


def take_one_more_step(folder, sizes, done, **settings):
    # Odd and tiny sizes give uneven and empty shards.
    plain = tiny_model("qwen3", tie_word_embeddings=True, vocab_size=99, intermediate_size=2)
    model = tiny_model("qwen3", tie_word_embeddings=True, vocab_size=99, intermediate_size=2)
    model = model if sizes is None else on_mesh(model, sizes, **settings)[0]
    (train_plain, _), (train, checkpoints) = start(folder, plain), start(folder, model)
    assert checkpoints.load() == done
    expected = [train_plain(step) for step in range(done + 1)]
    assert_same(train(done), expected[-1])
    assert_part_of(model, plain.state_dict())
    with torch.no_grad():  # a validation must leave no weights gathered
        model.step(packed_rows(4, 0)) if hasattr(model, "step") else model(**packed_rows(4, 0))
    checkpoints.save(done + 1)


# Each is (world, sizes, settings).
A_FEW_MESHES = [(4, {"cp": 2, "tp": 2}, {}), (2, {"pp": 2}, {}), (4, {"cp": 2}, {"replicas": 2}), (1, None, {})]
MANY_MESHES = [
    (4, {"cp": 2, "tp": 2}, {}),
    (4, {"pp": 2, "cp": 2}, {}),
    (3, {"cp": 3}, {}),
    (4, {"tp": 2}, {}),
    (4, {"cp": 2}, {"replicas": 2}),
    (1, None, {}),
]


@pytest.mark.parametrize("meshes", [A_FEW_MESHES, slow(MANY_MESHES)], ids=len)
def test_a_run_moves_from_mesh_to_mesh(ranks, tmp_path, meshes):
    for done, (world, sizes, settings) in enumerate(meshes):
        ranks(world, take_one_more_step, tmp_path / "a run", sizes, done, **settings)
    kept = sorted(path.name for path in (tmp_path / "a run").iterdir())
    assert kept == [f"step-{step:08}" for step in (len(meshes) - 1, len(meshes))]


def check_randomness(folder):
    checkpoints = Checkpoints(folder, nn.Linear(2, 2))
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    checkpoints.save(1)
    expected = torch.rand(()), random.random()
    checkpoints.load()
    assert (torch.rand(()), random.random()) == expected


def test_each_rank_gets_its_own_random_state_back(ranks, tmp_path):
    ranks(2, check_randomness, tmp_path)


def draw_after_a_change_of_mesh(folder):
    before, after = (on_mesh(tiny_model(), {"cp": cp})[0] for cp in (1, 2))
    torch.manual_seed(dist.get_rank())
    Checkpoints(folder, before).save(1)
    Checkpoints(folder, after).load()
    return float(torch.rand(()))


def test_on_another_mesh_a_ring_shares_one_random_state(ranks, tmp_path):
    a, b, c, d = ranks(4, draw_after_a_change_of_mesh, tmp_path)
    assert a == b != c == d


def save_with_dropout(folder, sizes, seeds):
    model, _ = on_mesh(tiny_model("starcoder2", residual_dropout=0.5), sizes)
    torch.manual_seed(seeds[dist.get_rank()])
    random.seed(seeds[dist.get_rank()])
    Checkpoints(folder, model).save(1)
    return float(torch.rand(())), random.random()


def draw_after_loading(folder, sizes):
    """What the generators give next, and the loss of a batch that is the same on all replicas."""
    model, _ = on_mesh(tiny_model("starcoder2", residual_dropout=0.5), sizes)
    Checkpoints(folder, model).load()
    return float(torch.rand(())), random.random(), float(backward(model, packed_rows(4, 0)))


@pytest.mark.parametrize(
    "saved_on, seeds, loaded_on, alike",
    [
        ({}, [0], {"cp": 2}, [0, 0, 2, 2]),
        slow({}, [0, 1], {}, [0, 1, 2, 3]),
        slow({"cp": 2}, [0, 0], {}, [0, 1, 2]),
        slow({}, [0, 0], {}, [0, 0, 0, 0]),  # a program that keeps its replicas alike may rely on that
        slow({"pp": 2}, [0, 1], {"cp": 2}, [0, 0]),
    ],
    ids=str,
)
def test_new_replicas_draw_their_own_dropout(ranks, tmp_path, saved_on, seeds, loaded_on, alike):
    """`alike` has, for each rank, the first rank that draws as it does."""
    unbroken = ranks(len(seeds), save_with_dropout, tmp_path, saved_on, seeds)
    draws = ranks(len(alike), draw_after_loading, tmp_path, loaded_on)
    for values in zip(*draws, strict=True):
        assert [values.index(value) for value in values] == alike
    assert draws[0][:2] == unbroken[0]


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def check_damage(folder):
    model, _ = on_mesh(tiny_model(), {"cp": 2})
    train, checkpoints = start(folder / "run", model)
    for step in 1, 2:
        train(step)
        checkpoints.save(step)
    train(3)
    before = {name: x.full_tensor() for name, x in model.state_dict().items()}
    newest = folder / "run/step-00000002"
    shard, listing = max(newest.glob("*.safetensors")), newest / "manifest.json"
    cases = [
        (lambda: flip_last_byte(shard), f"{shard.name} is damaged"),
        (lambda: os.truncate(shard, 100), f"{shard.name} is damaged"),
        (lambda: flip_last_byte(newest / "state.pt"), "state.pt is damaged"),
        (shard.unlink, f"{shard.name} is missing"),
        (lambda: shutil.copy(shard, newest / "other.safetensors"), "other.safetensors does not belong"),
        (listing.unlink, "manifest.json is missing or damaged"),
        (lambda: os.truncate(listing, 30), "manifest.json is missing or damaged"),
        (lambda: listing.write_text(json.dumps({"format": 2})), "It has format 2"),
    ]
    for damage, message in cases:
        if dist.get_rank() == 0:
            shutil.copytree(newest, folder / "sound")
            damage()
        with pytest.raises(CheckpointError, match=f"step-00000002 .*resume from step-00000001.*{message}"):
            checkpoints.load()
        assert_part_of(model, before, tolerance=0)
        if dist.get_rank() == 0:
            shutil.rmtree(newest)
            (folder / "sound").rename(newest)

    for changes, message in [
        ({"num_hidden_layers": 3}, "It lacks model/model.layers.2"),
        ({"num_hidden_layers": 1}, "It has model/model.layers.1"),
        ({"vocab_size": 99}, r"is \[97, 32\], but the model's is \[99, 32\]"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Checkpoints(folder / "run", tiny_model(**changes)).load()
    with pytest.raises(CheckpointError, match="AdamW, not SGD"):
        Checkpoints(folder / "run", model, torch.optim.SGD(model.parameters())).load()
    with pytest.raises(CheckpointError, match="no state for 'data'"):
        Checkpoints(folder / "run", model, data=model).load()
    with pytest.raises(CheckpointError, match="not older than step 2"):
        checkpoints.save(2)
    assert checkpoints.load(1) == 1


def test_damage_is_named_and_nothing_is_loaded(ranks, tmp_path):
    ranks(2, check_damage, tmp_path)


def test_no_arbitrary_pickle_is_written_or_loaded(tmp_path):
    model = nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match=r"holds a fractions\.Fraction"):
        Checkpoints(tmp_path, model, odd=SimpleNamespace(state_dict=lambda: {"x": Fraction(1, 3)})).save(1)
    Checkpoints(tmp_path, model).save(1)
    folder = tmp_path / "step-00000001"
    names = [path.name for path in folder.iterdir() if path.name != manifest.NAME]
    assert {name.rpartition(".")[2] for name in names} == {"safetensors", "pt"}
    torch.save(torch.load(folder / "state.pt") | {"x": Fraction(1, 3)}, folder / "state.pt")
    manifest.write(folder, 1, manifest.describe(folder, names))
    with pytest.raises(CheckpointError, match="Weights only load failed"):
        Checkpoints(tmp_path, model).load()


def check_full_disk(folder):
    model, _ = on_mesh(tiny_model(), {"cp": 2})
    train, checkpoints = start(folder, model)
    train(1)
    checkpoints.save(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for rank, size in (0, 10_000), (1, 50_000):  # in the small state; then in another rank's shard
        if dist.get_rank() == rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(CheckpointError, match=r"earlier checkpoints are untouched.*File too large"):
                checkpoints.save(2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert checkpoints.load() == 1
        assert [path.name for path in folder.iterdir()] == ["step-00000001"]
    checkpoints.save(2)


def test_a_write_that_finds_no_room_stops_every_rank_and_loses_nothing(ranks, tmp_path):
    ranks(2, check_full_disk, tmp_path)


def save_until(event, number, checkpoints):
    """In a child process, which gets signal `number` just before the save's `event`-th use of the file system."""
    events = itertools.count()

    def watch(name, arguments):
        on_disk = name in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir")
        if on_disk and not str(arguments[0]).endswith((".py", ".pyc")) and next(events) == event:
            signal.pthread_kill(threading.main_thread().ident, number)
            if threading.current_thread() is not threading.main_thread():
                threading.Event().wait()  # or how far the writer gets before the exit would depend on the disk's speed

    status = 1
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
        sys.addaudithook(watch)
        checkpoints.save(2)
        status = 0
    finally:
        os._exit(status)


def check_interruptions(folder, number):
    dist.destroy_process_group()  # the children cannot share it
    model, outcomes = nn.Linear(2, 2), []
    for event in itertools.count():
        checkpoints = Checkpoints(folder / str(event), model, keep=1)
        nn.init.constant_(model.weight, 1)
        checkpoints.save(1)
        nn.init.constant_(model.weight, 2)
        if not (child := os.fork()):
            save_until(event, number, checkpoints)
        finished = os.waitpid(child, 0)[1] == 0
        nn.init.constant_(model.weight, 0)
        outcomes.append(checkpoints.load())
        assert model.weight.eq(outcomes[-1]).all()
        checkpoints.save(3)
        assert [path.name for path in checkpoints.folder.iterdir()] == ["step-00000003"]
        if finished:
            break
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return outcomes


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_save_may_be_cut_short_anywhere(ranks, tmp_path, number):
    (outcomes,) = ranks(1, check_interruptions, tmp_path, number)
    assert outcomes == sorted(outcomes) and set(outcomes) == {1, 2}
    assert outcomes.count(1) > 5 and outcomes.count(2) > 2  # both the writing and the clearing up were hit
