"""ms-swift with a two-line plugin, against the same jobs without it."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.trainers.swift import jobs

pytestmark = pytest.mark.timeout(900)

PACKED = {"padding_free": True, "packing": True, "max_length": 512, "per_device_train_batch_size": 1}
CASES = {
    "lora": {},
    "resumed": {"resume_from_checkpoint": "{runs}/lora/checkpoint-2"},
    "default_batch": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": None, "max_steps": 1},
    "stream": {"streaming": True, "dataloader_num_workers": 1},
    "own_loss": {"tuner_type": "full", "enable_dft_loss": True, "enable_channel_loss": True},
    "packed": PACKED,
    "hooked": {"model_type": "deepseek"},  # its loader puts a hook on each MLP
    "images": {
        "model": "{runs}/../llava",
        "model_type": "llava1_5_hf",
        "template": "embedding_llava",
        "tuner_type": "full",
        "freeze_vit": False,
        "freeze_aligner": False,
        "ddp_find_unused_parameters": True,
    },
    "dpo": {"rlhf_type": "dpo", "learning_rate": 0.002},
    "dpo_full": {"rlhf_type": "dpo", "learning_rate": 0.0005, "tuner_type": "full", "padding_free": True},
}
REFUSED = {
    "orpo": ({"rlhf_type": "orpo"}, "ORPOTrainer cannot run on a ring of fixed size"),
    "generation": ({"predict_with_generate": True, "eval_metric": "acc"}, "--predict_with_generate generates"),
    "ulysses": ({"sequence_parallel_size": 2}, "Leave --sequence_parallel_size out"),
}
ON_FOUR = "lora", "resumed", "stream", "dpo"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swift")
    jobs.write_inputs(folder)
    jobs.write_llava(folder)
    return folder


@cache
def runs_of(folder, world, cp):
    cases = {name: CASES[name] for name in (ON_FOUR if world == 4 else CASES)}
    if (world, cp) == (2, 2):
        cases |= {name: case for name, (case, _) in REFUSED.items()}
    return jobs.launch(folder, world, cp, cases)


def assert_equal_results(output, reference):
    (logged, weights), (expected, expected_weights) = jobs.results(output), jobs.results(reference)
    # In the first step the policy is the reference, so both rewards are 0 and rounding decides which is larger.
    expected.pop((1, "rewards/accuracies"), None)
    assert {name for _, name in expected} >= {"loss", "eval_loss"}
    assert {key: logged.get(key) for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(weights, expected_weights, rtol=1e-4, atol=1e-5)


def compare(folder, name, world, cp, replicas):
    """Return the tokens that the busiest rank's layers saw in each call, added up, with and without the ring."""
    busiest = []
    for ranks, size in (world, cp), (replicas, None):
        seen = [jobs.seen_by(runs_of(folder, ranks, size), name, rank) for rank in range(ranks)]
        assert not seen[0]["error"], seen[0]["error"]
        assert not any(each["sharded_in_layers"] for each in seen)  # the fast path
        busiest.append(sum(map(max, zip(*(each["tokens"] for each in seen), strict=True))))
    assert_equal_results(runs_of(folder, world, cp) / name, runs_of(folder, replicas, None) / name)
    return busiest


@pytest.mark.parametrize("name", CASES)
def test_a_ring_equals_one_process(folder, name):
    tokens, without = compare(folder, name, 2, 2, replicas=1)
    assert not jobs.seen_by(runs_of(folder, 2, 2), name)["whole_logits"]
    assert tokens < 0.7 * without


@pytest.mark.parametrize("name", CASES)
def test_dynamic_equals_data_parallelism(folder, name):
    tokens, without = compare(folder, name, 2, "dynamic", replicas=2)
    assert tokens < without


@pytest.mark.parametrize("name", ON_FOUR)
def test_two_rings_equal_two_processes(folder, name):
    tokens, without = compare(folder, name, 4, 2, replicas=2)
    assert tokens < 0.7 * without


def test_the_accuracy_is_logged(folder):
    logged, _ = jobs.results(runs_of(folder, 2, 2) / "lora")
    assert logged[3, "token_acc"] > 0 and logged[3, "eval_token_acc"] > 0


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(folder, name):
    error = jobs.seen_by(runs_of(folder, 2, 2), name)["error"]
    assert "UnsupportedError" in error and REFUSED[name][1] in error, error


@pytest.mark.parametrize("way", ["plugin", "run"])
def test_the_command_line(folder, way):
    programs = Path(sys.executable).parent
    words = [programs / "swift", "sft", *jobs.arguments(folder, folder / way, ddp_backend="gloo")]
    if way == "plugin":
        words += ["--external_plugins", jobs.plugin(folder, 2)]
    else:
        words = [programs / "ringspan", "run", "--set", "cp=2", *words]
    launch = {"NPROC_PER_NODE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    subprocess.run(words, env=os.environ | launch, check=True, timeout=600)
    assert_equal_results(folder / way, runs_of(folder, 1, None) / "lora")
