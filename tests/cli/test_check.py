"""`ringspan check` on the CPU: that every part runs, that its checks can fail, and that it outlives a failure."""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ringspan
from ringspan.__main__ import main
from ringspan.cli import launcher
from ringspan.cli.check import attention, launch, models, rank, recurrent, resume, speed, step
from ringspan.cli.check.job import CPU_SIZES, CheckJob, Sizes
from ringspan.cli.check.parts import PARTS, CheckPart
from ringspan.cli.check.report import RATES, Report, describe_machine
from ringspan.cli.check.results import Check, Result
from ringspan.kernels.cpu import CpuKernel
from ringspan_patches.features.recurrent.rules import DeltaRule, Mamba2
from ringspan_patches.features.recurrent.spans import Pack
from tests.kernels.conftest import hub, pretend_gpu  # noqa: F401
from tests.model.test_recurrent_kernels import install_packages
from tests.support.breadth import slow
from tests.support.files import run_python


@pytest.fixture(autouse=True)
def forked_ranks(monkeypatch):
    """From the tests' server, which has done the slow imports."""
    monkeypatch.setattr(launcher, "START_METHOD", "forkserver")


@pytest.fixture
def job(tmp_path):
    return CheckJob(gpus=0, ranks=2, sizes=CPU_SIZES, folder=tmp_path)


@pytest.fixture
def command(tmp_path):
    """`command(*arguments)` gives the exit code and the report."""

    def run(*arguments):
        code = main(["check", *arguments, "--device", "cpu", "--report", str(tmp_path / "report.json")])
        return code, json.loads((tmp_path / "report.json").read_text())

    return run


def run(checks, job, seconds=300, patience=200):
    return list(launch.run_checks(checks, job, time.monotonic() + seconds, patience, fresh=False))


def run_here(checks, job):
    return [result for check in checks for result in check.run(check.name, job)]


def statuses(report, part):
    return {result["name"]: result["status"] for result in report["parts"][part]["results"]}


# The command


def test_it_fails_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check"]) == 2
    assert "no GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "ranks_from_launcher", "message"),
    [(["rings"], "1", "The parts are"), (["--ranks", "1"], "1", "at least 2"), ([], "2", "without a launcher")],
)
def test_bad_calls(arguments, ranks_from_launcher, message, monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks_from_launcher)
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert message in capsys.readouterr().err


def test_separate_runs_add_to_one_report(command, monkeypatch):
    monkeypatch.setitem(PARTS, "broken", CheckPart("", "no_such_module:CHECKS"))
    monkeypatch.setitem(sys.modules, "accelerate", None)
    code, report = command("broken", "trainer")
    assert code == 1
    assert report["parts"]["trainer"]["results"][0]["text"] == "it needs the package accelerate"

    code, report = command("kernel-speed")
    assert code == 0
    assert list(report["parts"]) == ["trainer", "broken", "kernel-speed"]
    assert set(statuses(report, "kernel-speed").values()) == {"measured"}
    assert report["machine"]["card"] == "CPU" and report["machine"]["versions"]["torch"] == torch.__version__
    assert report["machine"]["versions"]["ringspan"] == ringspan.__version__


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_every_part_passes(command, part):
    code, report = command(part)
    assert code == 0
    assert {"ok", "measured"} & set(statuses(report, part).values())


@pytest.mark.slow
def test_as_a_user_starts_it(tmp_path):
    arguments = "ring", "--device", "cpu", "--ranks", 3, "--report", tmp_path / "report.json"
    code, output = run_python("-m", "ringspan", "check", *arguments)
    assert code == 0, output
    assert "ok       neighbour route, packed" in output and "head parallelism: it needs a multiple of 2" in output


# The report


def test_a_report_never_mixes_machines_or_replaces_another_file(tmp_path, job):
    path, machine = tmp_path / "report.json", describe_machine(0)
    Report(path, machine, replaces_all=False).add("ring", job, [], 1)
    with pytest.raises(ValueError, match="other cards"):
        Report(path, machine | {"card": "other"}, replaces_all=False)
    assert not Report(path, machine | {"card": "other"}, replaces_all=True).parts
    path.write_text("notes")
    with pytest.raises(ValueError, match="something else"):
        Report(path, machine, replaces_all=True)
    assert path.read_text() == "notes"


@pytest.mark.parametrize(("gpus", "rate"), [(2, 300.0), (1, None), (0, None)])
def test_only_ranks_with_a_gpu_each_give_the_links_rate(tmp_path, job, gpus, rate):
    result = Result("link", "measured", "", {"link_gb_per_second": 300.0, "error": float("nan")})
    Report(tmp_path / "report.json", {}, replaces_all=False).add("ring-speed", replace(job, gpus=gpus), [result], 1)
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert report["rates"] == dict.fromkeys(RATES) | {"link_gb_per_second": rate}
    assert ("not speed" in str(report["parts"]["ring-speed"]["caveat"])) == (gpus == 1)


# The ranks


def test_ranks_that_share_a_gpu_pose_as_hosts(job):
    first, second = (rank.environment(number, replace(job, gpus=1)) for number in range(2))
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    assert first["LOCAL_RANK"] == second["LOCAL_RANK"] == "0"
    alone = rank.environment(1, replace(job, gpus=2))
    assert not alone


def misbehave(name, job):
    """The last rank does what the check's name says, while the others wait for it."""
    is_last = dist.get_rank() == job.ranks - 1
    yield Result(f"{name} began", "ok", "", {"pid": os.getpid()})
    if is_last and name == "raise":
        raise ArithmeticError("on purpose")
    if is_last and name == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if is_last and name == "hang":
        time.sleep(600)
    dist.barrier()
    yield Result(name, "failed" if is_last and name == "be wrong" else "ok", "")


def test_it_goes_on_after_a_failure(job):
    checks = [Check(name, misbehave) for name in ("raise", "crash", "be wrong", "behave")]
    results = {result.name: result for result in run(checks, job)}
    assert [results[check.name].status for check in checks] == ["failed", "failed", "failed", "ok"]
    assert results["raise"].text == "rank 1 raised ArithmeticError: on purpose"
    assert "in misbehave" in results["raise"].figures["traceback"]
    assert results["crash"].text == "rank 1 died with exit code -9 (SIGKILL)"


def test_hung_ranks_are_ended(job):
    ranks = launcher.Ranks(job.ranks, job.gpus, partial(rank.prepare, job))
    try:
        results = ranks.run(partial(rank.run_check, Check("behave", misbehave), 200, job))
        began = [result for result in results if result.figures]
        with pytest.raises(launcher.RanksFailed, match="rank 0, 1 hung"):
            list(ranks.run(partial(rank.run_check, Check("hang", misbehave), 0.5, job), patience=0.5))
    finally:
        ranks.kill()
    assert [psutil.pid_exists(result.figures["pid"]) for result in began] == [False, False]


def test_what_cannot_run_is_named(job):
    checks = [Check("late", misbehave), Check("peer", misbehave, is_peer=True), Check("lacks", misbehave, ("absent",))]
    late, peer, lacks = run(checks, job, seconds=0)
    assert (late.status, peer.status, lacks.status) == ("failed", "skipped", "skipped")
    assert "time was up" in late.text and "package absent" in lacks.text


# That the checks can fail


def wrong_gradients(factor):
    backward = CpuKernel.backward
    return mock.patch.object(CpuKernel, "backward", lambda *args: [factor * grad for grad in backward(*args)])


def test_a_wrong_kernel_fails_and_no_other(job):
    with wrong_gradients(1.02):
        results = run_here(attention.PLAYED, replace(job, ranks=1))
    kernels = {status: {r.name.split()[0] for r in results if r.status == status} for status in ("ok", "failed")}
    assert kernels == {"ok": {"tiled", "gathered"}, "failed": {"cpu"}}


def with_wrong_gradients(factor, check, name, job):
    with wrong_gradients(factor):
        yield from check.run(name, job)


@pytest.mark.parametrize("factor", [1.03, slow(float("nan"))])
def test_a_model_with_wrong_gradients_fails(job, factor):
    fsdp = models.PARALLEL[0]
    results = run([fsdp, Check("wrong", partial(with_wrong_gradients, factor, fsdp))], job)
    assert [result.status for result in results] == ["ok", "ok", "failed", "failed"]
    assert "plain bf16" in results[-1].text


class PosingAsGpu(CheckJob):
    device = torch.device("cpu")


def with_recurrent_packages(number, fault, folder):
    """The results of one check on stand-ins for its packages."""
    check, job = recurrent.CHECKS[number], PosingAsGpu(2, 2, CPU_SIZES, folder)
    recurrence = check.run.__self__
    with pytest.MonkeyPatch.context() as patch:
        calls = install_packages(recurrence._model(job), patch)
        for package in recurrence.packages:
            patch.setitem(sys.modules, package, module_from_spec(ModuleSpec(package, None)))
        if fault == "boundaries":
            patch.setattr(Pack, "has_boundaries", False)
            patch.setattr(Mamba2, "takes_boundaries", lambda *_: True)  # or its own check would find the fault
        if fault == "states":
            finish = DeltaRule.finish
            patch.setattr(DeltaRule, "finish", lambda rule, state, *drafts: finish(rule, 0 * state, *drafts))
        models._mesh.cache_clear()  # of an earlier world
        results = list(check.run(check.name, job))
    assert all(calls.values())
    return [result.status for result in results]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "fault", "expected"),
    [
        (0, "states", ["ok", "failed"]),
        (0, None, ["ok", "ok"]),
        (1, None, ["ok", "ok"]),
        (2, None, ["ok", "ok"]),
        (2, "boundaries", ["failed", "ok"]),
        (3, None, ["ok"]),
    ],
)
def test_the_recurrent_kernels_are_reached_and_can_fail(ranks, tmp_path, number, fault, expected):
    """Only the long documents have states passed on, and only in the short ones do the boundaries weigh much."""
    assert ranks(2, with_recurrent_packages, number, fault, tmp_path) == [expected] * 2


def resume_without_the_optimizer(name, job):
    with mock.patch("ringspan.training.checkpoints.state.TrainingState.restore_optimizer"):
        yield from resume.check_resume(name, job)


@pytest.mark.slow
def test_a_resume_that_loses_the_optimizer_fails(job):
    state, _ = run([Check("resume", resume_without_the_optimizer)], job)
    assert state.status == "failed" and "exp_avg" in state.text


@pytest.mark.parametrize(("ring", "least", "status"), [(0.52, 0.9, "ok"), (0.6, 0.9, "failed"), (9, None, "measured")])
def test_low_efficiency_fails(ring, least, status):
    assert speed.efficiency("", {"ring": ring, "sdpa": 1.5, "kernel": 1.0}, 2, least).status == status


# What only a GPU reaches, as far as stand-ins go


@pytest.mark.slow
def test_every_gpu_kernel_gets_a_case(pretend_gpu, job):  # noqa: F811
    """But for those that run through Triton, which have no stand-in."""
    pretend_gpu(9, ["flash2", "flash3", "flash4", "flash_mla"])
    sizes = Sizes(head_dim=128, played_ranks=2)  # FlashMLA takes only a latent of 512
    results = run_here(attention.PLAYED, replace(job, ranks=1, sizes=sizes))
    left_out = {result.name: result.status for result in results if result.status != "ok"}
    assert left_out == dict.fromkeys(["fused merge", "flex kernel", "listed kernel"], "skipped")


def with_a_flash_op_on_the_cpu(measure, name, job):
    """torch's ring knows only the GPU's attention ops, so one of them gets the CPU kernel as its body."""
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")

    def forward(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, scale=scale)
        return out, lse, None, None, q.shape[2], k.shape[2], torch.empty(2), torch.empty(()), torch.empty(0)

    def backward(grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, *rng, scale=None):
        op = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return op(grad, q, k, v, out, lse, 0.0, is_causal, scale=scale)

    def scaled_dot_product_attention(q, k, v, attn_mask=None, is_causal=False, scale=None, **_):
        assert attn_mask is None and is_causal
        return aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True, scale=scale)[0]

    library.impl("_scaled_dot_product_flash_attention", forward, "CPU")
    library.impl("_scaled_dot_product_flash_attention_backward", backward, "CPU")
    with mock.patch.object(F, "scaled_dot_product_attention", scaled_dot_product_attention):
        yield from measure("flash", name, job)
    library._destroy()


@pytest.mark.slow
def test_torchs_ring_does_the_same_step(job):
    measures = speed.measure_torch_ring, step.measure_torch_ring
    peers = [Check("torch", partial(with_a_flash_op_on_the_cpu, measure)) for measure in measures]
    results = run([step.CHECKS[0], *peers], job)
    assert [result.status for result in results] == ["measured"] * 4, results
    assert results[-1].figures["first_loss"] == pytest.approx(results[0].figures["first_loss"], abs=2e-3)
