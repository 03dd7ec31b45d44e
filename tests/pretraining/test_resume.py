"""A resume with other settings says which value holds, and stops where the change would spoil the model."""

import shutil

import pytest

from tests.pretraining.runs import exported, exported_config, logged, run, save_tokens, small_run
from tests.support.files import TEXTS
from tests.support.models import assert_same

YARN = "rope_scaling={rope_type: yarn, factor: 4.0}"
BEGUN = YARN, "config={rms_norm_eps: 1e-3}", "final_lr_share=1", "warmup_steps=0"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def arguments(model):
    return [*small_run(model), *BEGUN]


@pytest.fixture(scope="module")
def two_steps(ranks, arguments, tmp_path_factory):
    ranks(1, run, arguments, output := tmp_path_factory.mktemp("two steps"), "steps=2")
    return output


@pytest.fixture
def output(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "run")


def test_what_is_left_out_comes_from_the_checkpoint(ranks, arguments, output, tmp_path):
    ranks(1, run, arguments, tmp_path / "unbroken", "steps=3")
    (printed,) = ranks(1, run, arguments, output, "steps=3", "rope_scaling={}", "config={}", "lr=1", "packing=cut")
    assert "the checkpoint's {rope_type: yarn, factor: 4.0} holds" in printed
    assert "the checkpoint's {rms_norm_eps: 0.001} holds" in printed
    assert "The checkpoint's lr=0.01 holds, and lr=1.0 is ignored. To change it, add override_optimizer=true" in printed
    assert "The new steps=3 holds" in printed and "The checkpoint's packing=whole holds" in printed
    assert exported_config(output) == exported_config(tmp_path / "unbroken")
    assert_same(exported(output), exported(tmp_path / "unbroken"), 0)


@pytest.mark.slow
def test_the_optimizer_can_be_overridden_from_the_next_step_on(ranks, arguments, output):
    before = exported(output)
    (printed,) = ranks(1, run, arguments, output, "steps=3", "lr=0", "override_optimizer=true")
    assert "The new lr=0.0 holds" in printed
    (printed,) = ranks(1, run, arguments, output, "steps=4")
    assert "The checkpoint's lr=0.0 holds" in printed
    assert logged(output, "lr")[2:].tolist() == [0, 0]
    assert_same(exported(output), before, 0)


@pytest.mark.slow
def test_a_new_stage_says_that_it_takes_what_the_last_one_ignores(ranks, arguments, output):
    (printed,) = ranks(1, run, arguments, output, "lr=0.25", "stages=[{steps: 2}, {steps: 1, rows: 2}]")
    assert "stage 1: The checkpoint's lr=0.01 holds" in printed
    assert "stage 2: lr=0.25 holds from this stage on, in place of the checkpoint's 0.01." in printed
    assert printed.count("from this stage on") == 1 and logged(output, "lr")[-1] == 0.25


def check_refusals(arguments, output, other_model, other_data):
    for changes, message in [
        (["rope_scaling={rope_type: yarn, factor: 8.0}"], "has rope_parameters=.*factor: 4.0.*would spoil it"),
        (["rope_scaling={rope_theta: 5e6}", "steps=2"], "would spoil it"),
        (["config={rms_norm_eps: 1e-5}"], "has rms_norm_eps=0.001, but these settings give 1e-05"),
        ([f"model={other_model}"], "has hidden_act=silu, but these settings give gelu"),
        (["seed=1"], "The data has changed"),
        ([f"data={other_data}"], "The data has changed"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            run(arguments, output, "steps=3", *changes)


def test_a_change_that_would_spoil_the_run_stops_it(ranks, model, arguments, two_steps, output, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "config.json").write_text((model / "config.json").read_text().replace("silu", "gelu"))
    ranks(2, check_refusals, arguments, output, other, save_tokens(other, "other", TEXTS[6:9]))
    assert [path.name for path in (output / "checkpoints").iterdir()] == ["step-00000002"]
    assert exported_config(output) == exported_config(two_steps)


@pytest.mark.slow
def test_moved_files_dropout_and_rows_longer_than_the_validation_data_resume(ranks, model, arguments, output, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    changes = f"model={moved}", f"data={moved / 'tokens'}", "config={attention_dropout: 0.1}", "seq_len=1024", "rows=1"
    (printed,) = ranks(1, run, arguments, output, "steps=3", *changes)
    assert "The new seq_len=1024 holds" in printed and "The new attention_dropout=0.1 holds" in printed
    assert "Validation has 384 tokens" in printed and len(logged(output)) == 3
    config = exported_config(output)
    assert (config["max_position_embeddings"], config["rope_parameters"]["original_max_position_embeddings"]) == (
        1024,
        512,
    )


@pytest.mark.slow
def test_an_export_is_never_overwritten(ranks, arguments, two_steps, output):
    written = (output / "model/model.safetensors").stat().st_ino
    (printed,) = ranks(1, run, arguments, output, "steps=2", "lr=1")
    assert "lr=0.01 holds" in printed and "All 2 steps are done" in printed
    assert (output / "model/model.safetensors").stat().st_ino == written

    shutil.rmtree(output / "checkpoints")
    (printed,) = ranks(1, run, arguments, output, "steps=2", "seed=1")
    assert f"The earlier export is kept as {output / 'model-earlier-1'}" in printed
    assert_same(exported(output, "model-earlier-1"), exported(two_steps), 0)


@pytest.mark.slow
def test_a_run_that_died_before_its_export_needs_no_data_for_it(ranks, arguments, two_steps, output):
    (output / "model").rename(output / "model.partial")
    ranks(2, run, arguments, output, "steps=2", "data=gone.jsonl", "cp=2")
    assert_same(exported(output), exported(two_steps), 0)
