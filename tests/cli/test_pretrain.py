"""`ringspan pretrain`: its config, who starts its ranks, and how a scheduler learns the way it has ended."""

import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from examples import pretrain
from ringspan.__main__ import main as ringspan_main
from ringspan.cli import launcher
from ringspan.cli.pretrain import command
from ringspan.files import storage
from ringspan.training.pretraining import loop
from tests.pretraining.runs import CONFIG, SMALL, exported, logged, run, small_run, status
from tests.support.files import free_port
from tests.support.models import assert_same

FINISHED, FAILED, REFUSED, STOPPED = 0, 2, 3, 75  # the documented exit codes
RINGSPAN = sys.executable, "-m", "ringspan"
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    small_run(folder := tmp_path_factory.mktemp("inputs") / "model")
    return folder


@pytest.fixture
def config(inputs, tmp_path):
    """With relative paths, in a folder that is not the current one."""
    shutil.copytree(inputs, tmp_path / "my project/model")
    settings = f"model=model data=model/tokens output=run bf16=false cp=2 {SMALL}".split()
    (path := tmp_path / "my project/config.yaml").write_text("\n".join(settings).replace("=", ": "))
    return path


@pytest.fixture
def main(monkeypatch, tmp_path):
    """In this process, with ranks from the tests' server, which has done the slow imports."""
    monkeypatch.setattr(launcher, "START_METHOD", "forkserver")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: ringspan_main(["pretrain", *map(str, arguments)])


def test_it_runs_the_examples_loop_from_the_shipped_config(main, tmp_path, capsys):
    assert inspect.getsource(loop.train) == inspect.getsource(pretrain.train)
    assert main("--init", "new/config.yaml") == FINISHED
    assert (tmp_path / "new/config.yaml").read_text() == CONFIG.read_text()
    assert main("--init", "new/config.yaml") == FAILED and "exists already" in capsys.readouterr().err


def test_it_starts_its_own_ranks_from_any_folder(main, ranks, config, inputs, tmp_path):
    assert main(config, "steps=2") == FINISHED
    output = config.with_name("run")
    assert status(output) == "finished"
    arguments = f"model={inputs}", f"data={inputs / 'tokens'}", "steps=2", "cp=1"
    ranks(1, run, arguments, tmp_path / "alone", config=config)
    torch.testing.assert_close(logged(output), logged(tmp_path / "alone"), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("config={num_key_value_heads: 3}", "must divide num_attention_heads"),
        ("config={num_attention_heads: 0}", "num_attention_heads"),
        ("config={num_hidden_layers: -1}", "num_hidden_layers must be at least 1"),
        ("model=absent", "model=absent. It is not a folder in"),
    ],
)
def test_a_model_that_cannot_be_built_is_named(ranks, config, tmp_path, change, message):
    ranks(1, check_refusal, config, tmp_path / "run", change, message)


def check_refusal(config, output, change, message):
    with pytest.raises((ValueError, OSError), match=message):
        run(["cp=1", change], output, config=config)


def test_a_failure_is_told_once(main, config, capfd):
    assert main(config, "data=missing.jsonl") == FAILED
    report = json.loads(config.with_name("run").joinpath("status.json").read_text())
    assert report["state"] == "failed" and "There is no data at missing.jsonl" in report["message"]
    assert capfd.readouterr().err.count("There is no data") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("rows=1e12", "rows must be a whole number from 1 to 1,048,576"),
        ("seq_len=1e12", "seq_len must be a whole number from 2 to"),
        ("rows=1e6 seq_len=1e6", "at most 2**31 tokens"),
        ("final_lr_share=50", "final_lr_share must be a finite number from 0 to 1"),
        ("max_grad_norm=0", "must be above 0"),
        ('stages=[{},{"packing":tight}]', "Stage 2: packing must be one of"),
        ("data_format=xml", "no format 'xml'"),
        ("trackers=mlflow", "no tracker 'mlflow'"),
        ("output=nowhere://bucket", "no client for nowhere://bucket"),
        ("--ranks 3", "does not divide the world size, 3"),
        ("--ranks 1000", "asks for 1000 ranks"),
        ("microbatches=3", "must divide rows=4"),
    ],
)
def test_bad_settings_start_nothing(main, config, monkeypatch, capsys, change, message):
    monkeypatch.setattr(command, "Ranks", None)
    assert main(config, *change.split(" ")) == FAILED
    assert message in capsys.readouterr().err and not config.with_name("run").exists()


def test_a_path_that_is_both_here_and_beside_the_config_is_refused(main, config, tmp_path, capsys):
    (tmp_path / "model").mkdir()
    assert main(config) == FAILED
    assert f"line 1: model is in both {tmp_path} and {config.parent}" in capsys.readouterr().err


# With real processes


@contextmanager
def started(*words, log, **environment):
    """Whatever it has started ends with the block."""
    with log.open("w") as file:
        process = psutil.Popen(
            list(map(str, words)), stdout=file, stderr=subprocess.STDOUT, env=os.environ | environment, cwd=log.parent
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [process, *process.children(recursive=True)]:
                each.kill()
        process.wait()


def wait_for(text, log, process):
    while text not in log.read_text():
        assert process.poll() is None, log.read_text()
        time.sleep(0.05)


def ranks_of(process):
    return [child for child in process.children() if "resource_tracker" not in " ".join(child.cmdline())]


def have_ended(processes, seconds=10):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_alive, processes))


@pytest.mark.slow
@pytest.mark.parametrize("torchrun", [(), (*TORCHRUN, "--nproc-per-node", 2, "--no-python")], ids=["own", "torchrun"])
def test_a_scheduler_can_tell_how_a_run_has_ended(config, tmp_path, torchrun):
    output, log = config.with_name("run"), tmp_path / "log"
    job = *torchrun, *RINGSPAN, "pretrain", config, "steps=3000", "validate_every=3000"

    with started(*job, log=log) as process:
        wait_for("step 8/", log, process)
        with started(*RINGSPAN, "pretrain", config, log=tmp_path / "second") as second:
            assert second.wait(120) == REFUSED and status(output) == "running"
        owners = [f"in use by process {rank.pid} on {os.uname().nodename}" for rank in ranks_of(process)]
        assert any(owner in (tmp_path / "second").read_text() for owner in owners)
        ranks_of(process)[-1].terminate()
        assert process.wait(60) == (0 if torchrun else STOPPED) and status(output) == "stopped"

    with started(*job, log=log) as process:
        wait_for("tokens/s", log, process)
        ranks = ranks_of(process)
        process.kill()
        assert len(ranks) == 2 and have_ended(ranks)

    with started(*job, log=log) as process:
        wait_for("tokens/s", log, process)
        assert "resuming after" in log.read_text() and "expires" not in log.read_text()
        ranks_of(process)[-1].kill()
        assert process.wait(120) not in (FINISHED, STOPPED) and status(output) == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], ids=lambda number: number.name)
def test_the_command_passes_a_signal_on(config, tmp_path, number):
    with started(
        *RINGSPAN, "pretrain", config, "steps=3000", "save_every=3000", log=(log := tmp_path / "log")
    ) as process:
        wait_for("step 2/", log, process)
        process.send_signal(number)
        assert process.wait(60) == STOPPED and status(config.with_name("run")) == "stopped"
    assert list(config.parent.glob("run/checkpoints/step-*/manifest.json"))


@pytest.mark.slow
def test_the_tasks_of_srun_are_its_ranks(config, tmp_path):
    (scontrol := tmp_path / "scontrol").write_text(
        "#!/bin/sh\ntest $3 = 'node[1-2]' && printf '127.0.0.1\\nother\\n'\n"
    )
    scontrol.chmod(0o755)
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "node[1-2]", "SLURM_JOB_ID": "7", "SLURM_LOCALID": "0"}
    step |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": str(free_port())}
    first, second = (
        started(*RINGSPAN, "pretrain", config, log=tmp_path / f"log-{task}", SLURM_PROCID=task, **step) for task in "01"
    )
    with first as one, second as other:
        assert [one.wait(200), other.wait(200)] == [FINISHED, FINISHED]
    assert "(1, 1, 2, 1)" in (tmp_path / "log-0").read_text() and status(config.with_name("run")) == "finished"


@pytest.mark.slow
def test_a_run_in_a_bucket_outlasts_the_death_of_its_job_and_of_the_server(s3, config, tmp_path):
    output, log = storage.locate(s3.new_bucket(tmp_path)) / "run", tmp_path / "log"
    job = *RINGSPAN, "pretrain", config, "steps=40", "save_every=1", "save_in_background=false"
    with started(*job, log=log) as process:
        assert process.wait(200) == FINISHED

    with started(*job, f"output={output}", log=log, RINGSPAN_CACHE=str(tmp_path / "first")) as process:
        wait_for("step 5/", log, process)
        s3.kill()  # every step saves, so a save is in flight
        wait_for("Trying again", log, process)
        s3.start()
        wait_for("step 12/", log, process)
        for each in [process, *ranks_of(process)]:
            each.kill()
    with started(*job, f"output={output}", log=log, RINGSPAN_CACHE=str(tmp_path / "second")) as process:
        assert process.wait(200) == FINISHED and "resuming after step 1" in log.read_text()
    assert_same(exported(storage.local_copy(output)), exported(config.with_name("run")), 0)
    assert not list(Path(tmp_path).glob("s3*"))
