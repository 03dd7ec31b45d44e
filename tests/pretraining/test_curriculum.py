"""Stages: each starts from the one before, and the run can stop and go on anywhere."""

import os
import shutil
import signal
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import ringspan
from ringspan import training
from ringspan_patches.parallel.pipeline.step import Pipeline
from tests.pretraining.runs import exported, exported_config, logged, run, save_tokens, small_run
from tests.support.breadth import slow
from tests.support.files import TEXTS
from tests.support.models import assert_same

FIRST = "{steps: 3}"
SECOND = "{steps: 3, seq_len: 192, rows: 2, lr: 4e-3, warmup_steps: 1, rope_scaling: {rope_type: linear, factor: 2}}"
BOTH = f"stages=[{FIRST}, {SECOND}]"
DROPOUT = "config={attention_dropout: 0.2}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def arguments(model):
    return small_run(model)


@pytest.fixture(scope="module")
def unbroken(ranks, arguments, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    ranks(2, run, arguments, output, BOTH, DROPOUT, "stages.2.cp=2", "keep=9")
    return output


def test_each_stage_has_its_own_schedule_and_the_export_the_last_rope(unbroken):
    torch.testing.assert_close(logged(unbroken, "lr"), torch.tensor([0, 5e-3, 1e-2, 0, 4e-3, 2.2e-3]))
    assert exported_config(unbroken)["rope_parameters"]["factor"] == 2
    assert logged(unbroken)[3] < logged(unbroken)[0] - 0.2  # it has not begun anew


def run_until_signalled(step, *arguments):
    report = training.Progress.step

    def reporting(progress, number, *others, **scalars):
        report(progress, number, *others, **scalars)
        if dist.get_rank() == 1 and number == step:
            os.kill(os.getpid(), signal.SIGTERM)

    with patch.object(training.Progress, "step", reporting):
        return run(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 3, 5])
def test_a_preempted_curriculum_ends_as_an_unbroken_one(ranks, arguments, unbroken, tmp_path, step):
    changes = BOTH, DROPOUT, "stages.2.cp=2"
    printed, _ = ranks(2, run_until_signalled, step, arguments, tmp_path, *changes)
    assert "stopped by a signal" in printed and not (tmp_path / "model").exists()
    printed, _ = ranks(2, run, arguments, tmp_path, *changes)
    assert f"resuming after step {step}" in printed and "holds" not in printed
    assert logged(tmp_path).equal(logged(unbroken))
    assert_same(exported(tmp_path), exported(unbroken), 0)


def run_until_signalled_in_validation(*arguments):
    """Returns what the run prints, and how many batches it has validated."""
    score = Pipeline.token_logprobs

    def scoring(pipe, batch):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return score(pipe, batch)

    with patch.object(Pipeline, "token_logprobs", autospec=True, side_effect=scoring) as scored:
        return run(*arguments), scored.call_count


@pytest.mark.parametrize("step", [slow(1), slow(3)], ids=["inside the run", "at its last step"])
def test_a_signal_does_not_wait_for_the_validation(ranks, arguments, tmp_path, step):
    changes = "steps=3", f"validate_every={step}", "save_every=9", "validation_tokens=1500"
    printed, batches = ranks(2, run_until_signalled_in_validation, arguments, tmp_path, *changes)[0]
    assert batches == 1 and "validation loss" not in printed and "stopped by a signal" in printed
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step-{step:08}"]
    ranks(2, run, arguments, tmp_path, *changes)
    assert len(logged(tmp_path)) == 3 and exported(tmp_path)


@pytest.mark.slow
def test_a_stage_can_be_added_to_a_finished_run(ranks, arguments, unbroken, tmp_path):
    ranks(2, run, arguments, tmp_path, "steps=3", DROPOUT)
    first = exported(tmp_path)
    printed, _ = ranks(2, run, arguments, tmp_path, BOTH, DROPOUT, "stages.2.cp=2")
    assert_same(exported(tmp_path), exported(unbroken), 0)
    assert "model-earlier-1" in printed
    assert_same(exported(tmp_path, "model-earlier-1"), first, 0)


@pytest.mark.slow
def test_stages_on_any_meshes_have_the_losses_of_one_process(ranks, arguments, tmp_path):
    stages = f"stages=[{FIRST}, {SECOND}, {{steps: 2}}]"
    ranks(1, run, arguments, tmp_path / "alone", stages)
    meshes = "stages.1.cp=2", "stages.1.tp=2", "stages.2.tp=1", "stages.2.pp=2", "stages.2.microbatches=2"
    meshes += "stages.3.pp=1", "stages.3.tp=2"  # the first mesh again, whose groups have been ended
    ranks(4, run, arguments, tmp_path / "mesh", stages, *meshes, "keep=9")
    assert_same(exported(tmp_path / "mesh"), exported(tmp_path / "alone"), 1e-4)
    for step in 4, 6, 8:  # back to the boundary, and on with fewer ranks than the finished stage needs
        shutil.rmtree(tmp_path / f"mesh/checkpoints/step-0000000{step}")
    ranks(2, run, arguments, tmp_path / "mesh", stages, "stages.1.cp=4", "stages.2.cp=1")
    for name in "loss", "validation_loss", "lr":
        torch.testing.assert_close(logged(tmp_path / "mesh", name), logged(tmp_path / "alone", name), rtol=1e-5, atol=0)


def watch(*arguments):
    """The batches of a run, and what it prints. Each stage must find the last one's model and groups gone."""
    batches, earlier, rings, make = [], [], [], ringspan.pipeline

    def pipeline(model, mesh, *others, **options):
        assert not any(alive() is not None for alive in earlier)
        for ring in rings:
            with pytest.raises(ValueError, match=r"(?i)process group"):
                dist.get_backend(ring)
        pipe = make(model, mesh, *others, **options)
        earlier.extend(map(weakref.ref, [pipe, model, *pipe.parameters()]))
        rings.append(mesh.get_group("cp"))
        return pipe

    def step(pipe, batch, step=Pipeline.step):
        batches.append(batch["input_ids"])
        return step(pipe, batch)

    with patch.object(ringspan, "pipeline", pipeline, create=True), patch.object(Pipeline, "step", step):
        return run(*arguments), batches


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["whole", "cut"])
def test_a_stage_frees_the_last_one_and_reads_on_or_says_that_it_does_not(ranks, model, arguments, tmp_path, packing):
    other = save_tokens(model, f"other-{packing}", TEXTS[6:8])
    mix = f"[{{path: {model / 'tokens'}, weight: 9}}, {{path: {other}, weight: 1}}]"
    common = f"packing={packing}", "cp=2"
    (_, plain), _ = ranks(2, watch, arguments, tmp_path / "plain", "steps=2", *common)
    stages = f"stages=[{{steps: 1}}, {{lr: 1e-3}}, {{data: {mix}}}]"
    (printed, staged), _ = ranks(2, watch, arguments, tmp_path / "staged", stages, *common)
    assert torch.cat(staged[:2]).equal(torch.cat(plain))
    assert not any(row.equal(seen) for row in staged[2] for seen in staged[0])
    assert f"Documents of {model / 'tokens'} that an earlier stage has read may come again" in printed


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        slow("mixtral", ["pp=2", "microbatches=2"]),
        slow("mixtral", ["options={expert_parallel: 2}"]),
        slow("llama", ["tp=2"]),
    ],
)
def test_a_stage_is_freed_on_any_mesh(ranks, tmp_path, name, mesh):
    (_, batches), _ = ranks(2, watch, small_run(tmp_path, name), tmp_path, "stages=[{steps: 1}, {}]", *mesh)
    assert len(batches) == 2


def check_last_stages(arguments, output):
    for stage, message in [
        ("{cp: 3}", "pp x cp x tp = 1 x 3 x 1 = 3 does not divide"),
        ("{rows: 3}", "dp x microbatches = 2 x 1 must divide rows=3"),
        ("{pp: 2}", "microbatches must be a whole number of at least pp=2"),
        ("{replicas: 3}", "replicas must"),
        ("{options: {head_parallel: 2}}", "head_parallel=2 must divide cp=1"),
        ("{options: {expert_parallel: 2}}", ".*experts"),
        ("{options: {timeut: 5}}", ".*Write 'timeout'"),
        ("{rope_scaling: {rope_type: yarn}}", "rope_scaling: rope_type yarn needs factor"),
        ("{data: nothing.jsonl}", "There is no data at nothing.jsonl"),
        ("{validation_data: nothing.jsonl}", "There is no data at nothing.jsonl"),
        ("{data: [{path: a, weight: 1}, b]}", "Some sources of data have a weight"),
        ("{upsample: {8k: 2}}", "upsample maps numbers"),
        ("{packing: hole}", "packing must be one of cut, whole"),
        ("{model: other}", "model applies to the entire run"),
    ]:
        with pytest.raises(ValueError, match=f"^Stage 2: {message}"):
            run(arguments, output, f"stages=[{FIRST}, {stage}]")


@pytest.mark.slow
def test_all_stages_are_checked_before_the_first_trains(ranks, arguments, tmp_path):
    ranks(2, check_last_stages, arguments, tmp_path)
    assert not (tmp_path / "logs").exists()
