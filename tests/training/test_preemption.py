"""Signals that ask a run to stop: on live ranks, and through real launchers."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from unittest import mock

import pytest
import torch.distributed as dist

from ringspan.training import Preemption
from ringspan.training.checkpoints import newest_record
from tests.parallel.training import on_mesh
from tests.support.files import ROOT, free_port, run_python
from tests.support.models import tiny_model
from tests.training.test_checkpoints import start

SIGNALS = SIGTERM, SIGUSR1, SIGUSR2, SIGINT


def signal_one_rank(folder):
    model, _ = on_mesh(tiny_model(), {"cp": 2})
    train, checkpoints = start(folder, model)
    for step, number in enumerate(SIGNALS, 1):

        def send(*_, number=number, target=step % 2):
            if dist.get_rank() == target:
                os.kill(os.getpid(), number)

        with Preemption() as preemption:
            assert not preemption.requested()
            if number == SIGUSR1:  # in the middle of a save, whose every chunk repeats it
                with mock.patch("os.fsync", send):
                    checkpoints.save(0)
            else:
                with model.model.layers[1].register_forward_hook(send):
                    train(step)
            assert preemption.requested()
        assert preemption.requested()
    assert checkpoints.load(0) == 0


def test_a_signal_to_one_rank_reaches_all(ranks, tmp_path):
    ranks(2, signal_one_rank, tmp_path)


def signal_after_a_failure():
    with contextlib.suppress(ZeroDivisionError), Preemption() as preemption:
        preemption.requested()
        if dist.get_rank() == 0:
            raise ZeroDivisionError
        dist.barrier()
        with pytest.raises(SystemExit, match="another rank has failed"):
            signal.raise_signal(SIGTERM)
    if dist.get_rank() == 0:
        dist.barrier()
    dist.barrier()
    with Preemption() as restarted:
        for _ in range(2):
            signal.raise_signal(SIGTERM)
            assert restarted.requested()


def test_after_a_failure_sigterm_is_no_preemption_until_the_job_restarts(ranks):
    ranks(2, signal_after_a_failure)


def ask_beside_a_backend_for_gpus():
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"), Preemption() as preemption:
        answers = [preemption.requested()]
        if dist.get_rank() == 1:
            signal.raise_signal(SIGTERM)
        return [*answers, preemption.requested()]


def test_the_hosts_get_a_group_of_their_own_where_there_is_only_nccl(ranks):
    assert ranks(2, ask_beside_a_backend_for_gpus) == [[False, True]] * 2


@pytest.mark.parametrize("second", [SIGINT, SIGTERM])
def test_a_second_ctrl_c_stops_at_once_and_the_handlers_return(second, capfd):
    before = [signal.getsignal(number) for number in SIGNALS]
    with pytest.raises(KeyboardInterrupt), Preemption() as preemption:
        signal.raise_signal(SIGINT)
        was_requested = preemption.requested()
        signal.raise_signal(second)
    assert was_requested and "Ctrl-C again" in capfd.readouterr().err
    assert [signal.getsignal(number) for number in SIGNALS] == before


def test_wrong_uses_are_refused():
    with pytest.raises(ValueError, match="No signal is being caught"):
        Preemption().requested()
    with ThreadPoolExecutor() as pool, pytest.raises(ValueError, match="main thread"):
        pool.submit(Preemption().__enter__).result()


def end_a_forked_helper():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    with Preemption():
        helper = context.Process(target=lambda: (started.set(), threading.Event().wait(60)))
        helper.start()
        started.wait()
        helper.terminate()
        helper.join()
    return helper.exitcode


def test_a_forked_helper_can_still_be_ended(ranks):
    assert ranks(1, end_a_forked_helper) == [-SIGTERM]


TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
ACCELERATE = (
    "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
)


def running_ranks(folder):
    return [int(file.name.removeprefix("pid-")) for file in folder.glob("pid-*")]


@contextlib.contextmanager
def training(command, folder, environment):
    """The process of `command`, once both of its ranks are past their first background save."""
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, start_new_session=True) as process:
        try:
            while len(running_ranks(folder)) < 2 or not list(folder.glob("checkpoints/step-*[0-9]")):
                assert process.poll() is None
                time.sleep(0.1)
            yield process
        except BaseException:
            for group in process.pid, *running_ranks(folder):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGKILL)
            raise


def assert_stopped_cleanly(folder):
    last_steps = {int(file.read_text()) for file in folder.glob("pid-*")}
    step, record = newest_record(folder / "checkpoints")
    assert last_steps == {step} and record == {"preempted": True}
    assert len(list(folder.glob("ended-*"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [TORCHRUN, ACCELERATE], ids=["torchrun", "accelerate"])
@pytest.mark.parametrize(
    "number, target", [(SIGTERM, "launcher"), (SIGTERM, "all"), (SIGUSR1, "launcher"), (SIGUSR2, "one rank")]
)
def test_under_a_launcher(tmp_path, launcher, number, target):
    command = [sys.executable, *launcher.format(port=free_port()).split(), "-m", "tests.training.loop", tmp_path]
    environment = {"ACCELERATE_USE_CPU": "true", "PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGUSR1,SIGUSR2"}
    with training(command, tmp_path, environment) as process:
        ranks = running_ranks(tmp_path)
        for pid in {"launcher": [process.pid], "all": [process.pid, *ranks], "one rank": ranks[:1]}[target]:
            os.kill(pid, number)
        code = process.wait(100)
    assert_stopped_cleanly(tmp_path)
    assert (code == 0) == (target == "one rank")  # a launcher that has had a signal reports that


@pytest.mark.slow
def test_a_stalled_rank_does_not_take_its_launchers_signal_for_preemption(tmp_path):
    code, output = run_python(
        *TORCHRUN.format(port=free_port()).split(), "-m", "tests.training.loop", tmp_path, "--stall"
    )
    assert code and "got no answer" in output and "another rank has failed, so this one stops too" in output
    assert "SIGKILL" not in output
