"""Progress and its trackers. W&B is a stand-in, or the real one offline."""

import errno
import io
import os
import sys
import threading
import warnings
from contextlib import contextmanager, nullcontext, redirect_stdout
from unittest.mock import MagicMock, patch

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary.writer.record_writer import RecordWriter

from ringspan.training import Progress
from ringspan.training.monitoring import trackers
from tests.support.files import run_python

BOTH = "tensorboard", "wandb"


def report(progress, steps, loss=1.0):
    for step in steps:
        progress.step(step, torch.tensor(loss + dist.get_rank()), 10, lr=torch.tensor(0.5))


def logged(folder, tag):
    events = EventAccumulator(str(folder), purge_orphaned_data=True).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


@contextmanager
def modules(**stand_ins):
    """Unlike `patch.dict`, it keeps the modules that are imported meanwhile."""
    with pytest.MonkeyPatch.context() as patches:
        for name, module in stand_ins.items():
            patches.setitem(sys.modules, name, module)
        yield


@contextmanager
def mock_wandb():
    import accelerate.tracking  # noqa: F401 (it looks for the real package when it is imported)

    with modules(wandb=(wandb := MagicMock())):
        yield wandb


@contextmanager
def watching():
    """Yields the printed lines, and the warnings."""
    with redirect_stdout(io.StringIO()) as output, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield output, caught


def log_and_resume(folder):
    with mock_wandb() as wandb:
        first = Progress(9, folder, trackers=BOTH, project="long", config={"lr": 0.5})
        report(first, [1, 2])
        first.validation(2, torch.tensor(3.0), **{"position/0": 4.0})
        first.close()
        report(resumed := Progress(9, folder, 1, trackers=BOTH), [2], loss=5.0)
        resumed.close()
        Progress(9, folder, trackers="wandb").close()
    assert not PartialState._shared_state
    rows = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    return [call.kwargs for call in wandb.init.call_args_list], rows, wandb.config.update.call_count


def test_both_trackers_get_every_number_and_a_resumed_run_keeps_its_id(ranks, tmp_path):
    (starts, rows, configs), on_rank_1 = ranks(2, log_and_resume, tmp_path)
    assert on_rank_1 == ([], [], 0) and configs == 3
    assert [start["project"] for start in starts] == ["long", "ringspan", "ringspan"]
    assert starts[0]["id"] == starts[1]["id"] != starts[2]["id"] and starts[1]["resume"] == "allow"
    assert [(row["step"], row.get("loss")) for row in rows] == [(1, 1.5), (2, 1.5), (2, None), (2, 5.5)]
    assert rows[2] == {"step": 2, "validation_loss": 3.0, "position/0": 4.0}
    assert all(path.is_file() for path in tmp_path.iterdir())  # a folder would be another run
    assert logged(tmp_path, "lr")[0] == (1, 0.5) and logged(tmp_path, "loss")[-1] == (2, 5.5)


def test_tensorboard_is_told_to_hide_what_follows_the_checkpoint(ranks, tmp_path):
    ranks(1, resume, tmp_path)
    (file,) = tmp_path.iterdir()
    events = LegacyEventFileLoader(str(file)).Load()
    assert [event.step for event in events if event.HasField("session_log")] == [5]


def resume(folder):
    report(Progress(9, folder, 4), [5])  # a released program does not close it


def fail_in_the_middle(folder, kind):
    with watching() as (output, caught), mock_wandb() as wandb, patch.object(sys, "stderr", io.StringIO()) as errors:
        if kind == "start":
            wandb.init.side_effect = ConnectionError("no network")
        progress, run = Progress(40, folder, trackers=BOTH), wandb.init.return_value
        report(progress, [1])
        if kind == "network":
            run.log.side_effect = ConnectionError("no network")
        full = OSError(errno.ENOSPC, "No space left on device")
        with patch.object(RecordWriter, "write", side_effect=full) if kind == "disk" else nullcontext():
            report(progress, range(2, 41))  # more events than the writer's queue holds
            progress.close()
    return output.getvalue().count("\n"), [str(each.message) for each in caught], run.log.call_count, errors.getvalue()


@pytest.mark.parametrize(
    ("kind", "message", "to_tensorboard", "to_wandb"),
    [
        ("disk", "tensorboard failed, and the training goes on without it. OSError: [Errno 28]", 1, 40),
        ("network", "wandb failed, and the training goes on without it. ConnectionError", 40, 2),
        ("start", "wandb failed", 40, 0),
    ],
)
def test_a_tracker_that_fails_gives_one_warning(ranks, tmp_path, kind, message, to_tensorboard, to_wandb):
    (lines, (warning,), calls, errors), on_rank_1 = ranks(2, fail_in_the_middle, tmp_path, kind)
    assert message in warning and not errors and on_rank_1 == (0, [], 0, "")
    assert (lines, len(logged(tmp_path, "loss")), calls) == (40, to_tensorboard, to_wandb)


def check_stalling(recovers):
    answers = threading.Event()
    short = patch.multiple(trackers, PATIENCE=0.01, PATIENCE_AT_THE_END=60 if recovers else 0.01)
    with watching() as (_, caught), mock_wandb() as wandb, short:
        (log := wandb.init.return_value.log).side_effect = lambda *_, **__: answers.wait()
        report(progress := Progress(5, trackers=["wandb"]), range(1, 6))
        if recovers:
            answers.set()
        progress.close()
        assert ["did not finish" in str(each.message) for each in caught] == ([] if recovers else [True])
        assert log.call_count == 5 if recovers else log.call_count <= 1
        answers.set()


@pytest.mark.parametrize("recovers", [True, False])
def test_a_tracker_that_does_not_answer_holds_nothing_up(ranks, recovers):
    ranks(1, check_stalling, recovers)


def check_bad_trackers(folder):
    with pytest.raises(ValueError, match="no tracker 'wnadb'"):
        Progress(1, folder, trackers=["tensorboard", "wnadb"])
    for name, module in ("wandb", "wandb"), ("tensorboard", "torch.utils.tensorboard"):
        with mock_wandb(), modules(**{module: None}), pytest.raises(ImportError, match=f"to {name} needs `pip"):
            Progress(1, folder, trackers=[name])


def test_an_unknown_or_missing_tracker_stops_every_rank(ranks, tmp_path):
    ranks(2, check_bad_trackers, tmp_path)


def check_lost_output(kind):
    reader, writer = os.pipe()
    os.close(reader)
    with watching() as (_, caught), open("/dev/full" if kind == "full" else writer, "w") as lost, redirect_stdout(lost):
        report(Progress(3), [1, 2, 3])
        print("the script's own last line", flush=True)
    assert ["Standard output" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("kind", ["full", "pipe"])
def test_standard_output_may_be_lost(ranks, kind):
    ranks(1, check_lost_output, kind)


OFFLINE_RUN = """
import sys, torch, torch.distributed as dist
from ringspan.training import Progress
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for done in 0, 1:
    progress = Progress(2, sys.argv[1], done, trackers=["wandb"], config={"seq_len": 12345})
    progress.step(done + 1, torch.tensor(0.625), 10)
    progress.close()
"""


@pytest.mark.slow
def test_the_real_wandb_offline(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    code, output = run_python("-c", OFFLINE_RUN, tmp_path / "logs")
    assert code == 0 and "Logging to wandb" not in output, output
    files = list((tmp_path / "logs/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(tmp_path / 'logs/wandb-run-id').read_text()}.wandb"}
    assert all(b"12345" in file.read_bytes() and b"0.625" in file.read_bytes() for file in files)
