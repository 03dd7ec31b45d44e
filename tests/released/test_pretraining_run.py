"""A run that a released version began goes on with the same rows and RoPE."""

import json
import shutil
from contextlib import chdir

import pytest

from tests.pretraining.runs import CONFIG, exported_config, logged, run
from tests.released import write_recorded_run
from tests.released.write_run import SETTINGS, save_inputs
from tests.support.breadth import slow
from tests.support.files import ROOT

SAMPLE = ROOT / "tests/released/samples/run"
RECORDED = ROOT / "tests/released/samples/recorded_run"


@pytest.fixture
def begun(tmp_path):
    return [*save_inputs(tmp_path), *SETTINGS], shutil.copytree(SAMPLE, tmp_path / "run")


@pytest.mark.parametrize("config", [CONFIG, slow(SAMPLE / "pretrain.yaml")], ids=["new config", "its own config"])
def test_it_has_the_losses_that_it_would_have_had(ranks, begun, config):
    arguments, output = begun
    expected = json.loads((SAMPLE / "losses.json").read_text())[3:]
    printed, _ = ranks(
        2, run, arguments, output, "lr=1", "validation_tokens=200", "save_every=1", "keep=3", config=config
    )
    assert "lr=0.05 holds" in printed and "no record" in printed
    assert logged(output).tolist() == pytest.approx(expected, rel=1e-5)

    for step in 5, 6:  # and again from one of today's checkpoints
        shutil.rmtree(output / f"checkpoints/step-0000000{step}")
    ranks(1, run, arguments, output, "rope_scaling={}", config=config)
    assert logged(output).tolist() == pytest.approx(expected, rel=1e-5)


def refuse_another_rope(arguments, output):
    with pytest.raises(ValueError, match="would spoil it"):
        run(arguments, output, "rope_scaling={}")


@pytest.mark.slow
def test_its_export_tells_its_rope_and_it_takes_longer_rows(ranks, begun):
    arguments, output = begun
    ranks(1, run, arguments, output, "steps=3")
    ranks(1, refuse_another_rope, arguments, output)
    ranks(1, run, arguments, output, "seq_len=128", "steps=5")
    ranks(1, run, arguments, output, "seq_len=300")  # beyond the config's length, which is now on record
    assert len(logged(output)) == 3 and exported_config(output)["max_position_embeddings"] == 300


def resume_the_recorded_run(folder):
    with chdir(folder):
        write_recorded_run.save_inputs()
        shutil.copytree(RECORDED, "run")
        printed = run([], "run", config="config.yaml")
        for step in 6, 8:
            shutil.rmtree(f"run/checkpoints/step-0000000{step}")
        return printed, run([], "run", config="config.yaml")


def test_a_run_with_a_record_of_format_1_keeps_its_batches(ranks, tmp_path):
    """Today's rules would refuse its corpus, and keep </s> as text."""
    ((printed, again),) = ranks(1, resume_the_recorded_run, tmp_path)
    assert "control_tokens=true holds" in printed and "tokens that it began with" in printed
    assert "resuming after step 4" in again and "The new" not in printed + again
    expected = json.loads((RECORDED / "losses.json").read_text())[2:]
    assert logged(tmp_path / "run").tolist() == pytest.approx(expected, rel=1e-5)
