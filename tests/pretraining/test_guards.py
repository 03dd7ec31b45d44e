"""A run guards itself: its output, its held-out documents, its checkpoints and its export."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
import torch

from examples import pretrain
from ringspan import training
from ringspan.files import storage
from ringspan.training import Documents
from ringspan.training.pretraining import lease
from ringspan.training.pretraining.lease import Lease, OutputInUse
from tests.pretraining.runs import CONFIG, exported, logged, run, small_run, status
from tests.support.breadth import slow
from tests.support.models import assert_same
from tests.support.s3 import connect
from tests.training.test_checkpoints import flip_last_byte


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    return [*small_run(tmp_path_factory.mktemp("model")), "steps=4"]


@pytest.fixture(scope="module")
def finished(ranks, arguments, tmp_path_factory):
    ranks(1, run, arguments, output := tmp_path_factory.mktemp("finished"))
    assert status(output) == "finished" and not list(output.glob("lease/*"))
    return output


# The lease


@pytest.fixture(params=["disk", slow("bucket")])
def output(request, tmp_path, monkeypatch):
    """Each `Lease` on it stands for a job on another machine."""
    monkeypatch.setattr(lease, "EXPIRY", 0.8)
    monkeypatch.setattr(lease, "RENEWAL", 0.05)
    monkeypatch.setattr(lease, "_has_ended", lambda _: False)
    return tmp_path if request.param == "disk" else storage.locate(request.getfixturevalue("s3").new_bucket(tmp_path))


def test_a_live_owner_is_named_and_a_silent_one_is_replaced(output):
    (first := Lease(output)).acquire()
    time.sleep(lease.EXPIRY)
    with pytest.raises(OutputInUse, match=f"in use by process {os.getpid()} on {os.uname().nodename}"):
        Lease(output).acquire()
    first.require()
    with first._writing:  # as if it were frozen
        (second := Lease(output)).acquire()
    with pytest.raises(OutputInUse, match="no longer owns"):
        first.require()
    second.require()
    for each in first, second:
        each.release()
    assert not storage.files_under(output)


def test_of_jobs_that_start_at_once_one_owns_the_output(output):
    def start(each):
        with suppress(OutputInUse):
            each.acquire()
            return each

    with ThreadPoolExecutor(4) as pool:
        (owner,) = filter(None, pool.map(start, [Lease(output) for _ in range(4)]))
    owner.release()


def lose_the_output(arguments, output):
    def train(stage, progress, preemption):
        shutil.rmtree(output / "lease", ignore_errors=True)
        pretrain.train(stage, progress, preemption)

    settings = training.read_settings(pretrain.Settings, CONFIG, [*arguments, f"output={output}"])
    with mock.patch.object(lease, "EXPIRY", 0), pytest.raises(OutputInUse, match="no longer owns"):
        training.pretrain(settings, train)


def test_a_job_that_has_lost_the_output_saves_nothing(ranks, arguments, tmp_path):
    ranks(2, lose_the_output, arguments, tmp_path)
    assert status(tmp_path) == "running" and not (tmp_path / "checkpoints").exists()


# Damage


def test_a_damaged_checkpoint_is_set_aside_and_the_run_goes_on(ranks, arguments, finished, tmp_path):
    output = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(output / "model")
    flip_last_byte(max(output.glob("checkpoints/*/*.safetensors")))
    (printed,) = ranks(1, run, arguments, output)
    assert "step 4 is set aside as" in printed and "resuming after step 2" in printed
    assert (output / "checkpoints/step-00000004.damaged-1").exists()
    assert_same(exported(output), exported(finished), 0)


def cut_short_without_a_manifest(file):
    file.with_name("manifest.json").unlink()
    os.truncate(file, 5000)


@pytest.mark.parametrize("damage", [flip_last_byte, slow(os.remove), slow(cut_short_without_a_manifest)])
def test_a_damaged_export_is_written_again(ranks, arguments, finished, tmp_path, damage):
    output = shutil.copytree(finished, tmp_path / "run")
    damage(output / "model/model.safetensors")
    printed, _ = ranks(2, run, arguments, output)
    assert "is not what was exported" in printed and "model.safetensors" in printed
    assert_same(exported(output), exported(finished), 0)


# Held-out documents


def documents(numbers):
    """Each has a token of its own, and they have only three lengths."""
    return [[number] * (40 + number % 3) + [0] for number in numbers]


def targets_of_each_stage(arguments, output, *changes):
    seen = []

    def train(stage, progress, preemption):
        batches, next_batch = [], stage.next_batch
        stage.next_batch = lambda: batches.append(next_batch()) or batches[-1]
        pretrain.train(stage, progress, preemption)
        seen.append(set(torch.cat([batch["labels"] for batch in batches]).unique().tolist()) - {0, -100})

    small = "validation_tokens=96", "rows=8", "steps=2", "trackers=[]", f"output={output}"
    training.pretrain(training.read_settings(pretrain.Settings, CONFIG, [*arguments, *small, *changes]), train)
    return seen


def refuse(message, *arguments):
    with pytest.raises(ValueError, match=message):
        targets_of_each_stage(*arguments)


def test_held_out_documents_are_never_trained_on(ranks, arguments, tmp_path):
    data, output = Documents.write(tmp_path / "data", documents(range(1, 21))).folder, tmp_path / "run"
    ((first,),) = ranks(1, targets_of_each_stage, arguments, output, f"data={data}")
    assert first == set(range(1, 19))  # 18 is cut in two

    shutil.rmtree(data)
    Documents.write(data, documents([*range(20, 0, -1), *range(21, 31)]))
    ranks(1, refuse, "The data has changed.*held out", arguments, output, f"data={data}", "stages=[{}, {}]")
    assert status(output) == "failed"

    moved = data.rename(tmp_path / "grown")
    seen = ranks(2, targets_of_each_stage, arguments, output, f"data={data}", f"stages=[{{}}, {{data: {moved}}}]")
    assert set.union(*(stage for (stage,) in seen)) == {*range(1, 19), *range(21, 29)}


@pytest.mark.slow
def test_no_stage_trains_on_what_a_later_one_holds_out(ranks, arguments, tmp_path):
    everything = Documents.write(tmp_path / "all", documents(range(1, 21))).folder
    some = Documents.write(tmp_path / "some", documents(range(1, 11))).folder
    stages = f"stages=[{{data: {everything}}}, {{data: {some}}}]"
    ((first, _),) = ranks(1, targets_of_each_stage, arguments, tmp_path / "run", stages)
    assert first == set(range(1, 19)) - {9, 10}


# Object storage


def run_on_a_new_machine(environment, disk, *arguments):
    """Each rank has a disk of its own."""
    connect(environment, disk / os.environ["RANK"])
    return run(*arguments)


def test_a_run_in_a_bucket_resumes_on_new_machines(ranks, s3, arguments, finished, tmp_path):
    bucket = storage.locate(s3.new_bucket(tmp_path / "cache"))
    model, data = (storage.locate(argument.partition("=")[2]) for argument in arguments[:2])
    for name in storage.files_under(model):
        storage.upload(model / name, bucket / "source" / name)
    inputs, output = [*arguments, f"model={bucket / 'source'}", f"data={bucket / 'source' / data.name}"], bucket / "run"
    ranks(1, run_on_a_new_machine, s3.environment, tmp_path / "first", inputs, output)
    for lost in "checkpoints/step-00000004/manifest.json", "model/manifest.json":
        storage.delete(output / lost)
    printed, _ = ranks(2, run_on_a_new_machine, s3.environment, tmp_path / "second", inputs, output, "cp=2")
    assert "resuming after step 2" in printed
    copy = storage.local_copy(output)
    assert status(copy) == "finished" and json.loads((copy / "model/manifest.json").read_text())["step"] == 4
    assert_same(exported(copy), exported(finished), 1e-3)  # Adam magnifies the other mesh's rounding
    torch.testing.assert_close(logged(copy), logged(finished), rtol=1e-5, atol=0)
