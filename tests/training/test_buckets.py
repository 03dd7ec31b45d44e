"""Checkpoints on a real S3 server: across meshes, through outages, and when a job is killed in a save."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM

import ringspan
from ringspan.files import storage
from ringspan.training import CheckpointError, Checkpoints
from ringspan.training.checkpoints import drafts, set_aside_damaged
from tests.support.models import tiny_model
from tests.support.s3 import connect
from tests.training.test_background import odd_buffers
from tests.training.test_checkpoints import MANY_MESHES, take_one_more_step


@pytest.fixture
def url(s3, tmp_path):
    return f"{s3.new_bucket(tmp_path)}/a run"


def connected(environment, function, *args, **kwargs):
    connect(environment, "/no disk is needed")
    return function(*args, **kwargs)


def folders_in(url):
    return sorted({name.partition("/")[0] for name in storage.files_under(storage.locate(url))})


def filled(value, size=4):
    model = nn.Sequential(nn.Linear(size, size, bias=False), nn.Linear(size, size, bias=False))
    return model.apply(lambda module: nn.init.constant_(module.weight, value) if module is not model else None)


def value_in(url, size=4):
    """The newest checkpoint's step, and what its weights are filled with."""
    step = Checkpoints(url, model := filled(0, size)).load()
    (value,) = torch.cat(list(model.parameters())).unique().tolist()
    return step, value


@pytest.mark.slow
@pytest.mark.parametrize("meshes", [[(2, {"tp": 2}, {}), (2, {"cp": 2}, {}), (1, None, {})], MANY_MESHES], ids=len)
def test_a_run_moves_from_mesh_to_mesh(ranks, s3, url, meshes):
    for done, (world, sizes, settings) in enumerate(meshes):
        ranks(world, connected, s3.environment, take_one_more_step, url, sizes, done, **settings)
    assert folders_in(url) == [f"step-{step:08}" for step in (len(meshes) - 1, len(meshes))]
    assert not any("receipt" in name for name in storage.files_under(storage.locate(url)))


def export_to(url):
    ringspan.parallelize(tiny_model(), ringspan.init_mesh(cp=2)).save_pretrained(url)


def test_a_model_is_exported_to_a_bucket(ranks, s3, url):
    ranks(2, connected, s3.environment, export_to, url)
    loaded = AutoModelForCausalLM.from_pretrained(storage.local_copy(storage.locate(url)))
    torch.testing.assert_close(loaded.state_dict(), tiny_model().state_dict(), rtol=0, atol=0)


def test_any_dtype_and_layout_comes_back(url):
    Checkpoints(url, model := odd_buffers()).save(1)
    blank = nn.Module()
    for name, value in model.named_buffers():
        blank.register_buffer(name, torch.zeros(value.shape).to(value.dtype))
    Checkpoints(url, blank).load()
    assert [each.tolist() for each in blank.buffers()] == [each.tolist() for each in model.buffers()]


def test_a_save_does_not_wait_for_a_server_that_is_down_and_outlasts_it(s3, url, monkeypatch):
    checkpoints = Checkpoints(url, filled(1), keep=1)
    checkpoints.save(1)
    monkeypatch.setattr(checkpoints.folder.fs, "retries", 1)
    s3.kill()
    checkpoints.save(2, background=True)
    s3.start()
    checkpoints.wait()
    assert folders_in(url) == ["step-00000002"]


def test_a_server_that_dies_in_an_upload_is_reported_and_loses_nothing(s3, url, monkeypatch):
    size = 1200  # a shard then has two parts of 5 MiB, the least that S3 takes, and a rest
    monkeypatch.setattr(storage, "CHUNK", 5 * 2**20)
    monkeypatch.setattr("ringspan.training.checkpoints.snapshot.SLAB", 5 * 2**20)
    Checkpoints(url, filled(1, size), keep=1).save(1)
    checkpoints = Checkpoints(url, filled(2, size), keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.folder.fs, "retries", 1)
        patch.setattr(storage, "PATIENCE", 0)
        patch.setattr(drafts.BucketDraft, "sync", lambda _, file: file.tell() > storage.CHUNK and s3.kill())
        with pytest.raises(CheckpointError, match=r"earlier checkpoints are untouched.*given up"):
            checkpoints.save(2)
    s3.start()
    assert value_in(url, size) == (1, 1)
    checkpoints.save(2)
    assert value_in(url, size) == (2, 2) and folders_in(url) == ["step-00000002"]


def die_while_saving(url):
    """Rank 0 has done its part, and rank 1 has stored its shard."""
    Checkpoints(url, filled(1), keep=1).save(1)

    def die(*_):
        while not any("receipt-0" in name for name in storage.files_under(storage.locate(url))):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
        threading.Event().wait()

    if dist.get_rank() == 1:
        mock.patch.object(drafts.Draft, "leave_receipt", die).start()
    Checkpoints(url, filled(2), keep=1).save(2)


def test_a_checkpoint_without_its_manifest_does_not_count(fresh_ranks, s3, url):
    with pytest.raises((EOFError, AssertionError)):
        fresh_ranks(2, connected, s3.environment, die_while_saving, url)
    assert folders_in(url) == ["step-00000001", "step-00000002"] and value_in(url) == (1, 1)
    Checkpoints(url, filled(3), keep=1).save(2)  # on fewer ranks, so rank 1's shard must go
    assert folders_in(url) == ["step-00000002"] and value_in(url) == (2, 3)


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_damaged_checkpoints_are_set_aside_unless_all_are(request, tmp_path, place):
    root = tmp_path if place == "disk" else storage.locate(request.getfixturevalue("url"))

    def damage(step):
        file = root / f"step-{step:08}/shard-00001-model-00001-of-00001.safetensors"
        file.write_bytes(file.read_bytes()[:-1] + b"\1")

    for again in 1, 2:
        for step in range(again, 4):
            Checkpoints(root, filled(step), keep=3).save(step)
        assert set_aside_damaged(root) == []
        damage(2), damage(3)
        newest, _ = set_aside_damaged(root)
        assert f"step 3 is set aside as {root}/step-00000003.damaged-{again}" in newest and "checksum" in newest
        assert value_in(root) == (1, 1)
    damage(1)
    with pytest.raises(CheckpointError, match="no intact checkpoint before it"):
        set_aside_damaged(root)
    assert len(folders_in(root)) == 5 and "step-00000001" in folders_in(root)
