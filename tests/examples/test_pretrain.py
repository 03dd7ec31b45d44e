"""examples/pretrain.py, with the config that it ships with."""

import dataclasses
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from examples import pretrain
from ringspan import training
from ringspan.training.pretraining.plan import plan_stages
from ringspan.training.pretraining.record import Record
from ringspan.training.pretraining.settings import stage_settings
from tests.pretraining.models import flat
from tests.pretraining.runs import CONFIG, exported, exported_config, logged, run, small_run
from tests.support.breadth import slow
from tests.support.files import ROOT
from tests.support.models import assert_same


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    return small_run(tmp_path_factory.mktemp("pre training"))


def test_the_config_lists_the_defaults():
    """But for those that a config without them must not get."""
    shipped = training.read_settings(pretrain.Settings, CONFIG)
    newer = {"packing": "whole", "export_dtype": "source", "save_in_background": True}
    assert shipped == pretrain.Settings(shipped.model, shipped.data, **newer)
    assert all(f"\n{field.name}:" in CONFIG.read_text() for field in dataclasses.fields(shipped))


def test_the_shipped_curriculum_stays_within_its_reach(tmp_path):
    flat("llama", max_position_embeddings=8192).save_pretrained(tmp_path)
    shipped = training.read_settings(
        pretrain.Settings, ROOT / "configs/pretrain_curriculum.yaml", [f"model={tmp_path}"]
    )
    for plan in plan_stages(stage_settings(shipped), 0, Record()):
        assert plan.reach[-1].endswith(f"reaches {plan.settings.seq_len:,} tokens.")
        assert plan.settings.rows % (8 // plan.settings.cp * plan.settings.microbatches) == 0


@pytest.mark.slow
def test_a_run_on_changing_meshes_has_the_losses_of_one_process(ranks, arguments, tmp_path):
    ranks(1, run, arguments, tmp_path / "alone", "keep=4")
    first, last = logged(tmp_path / "alone", "validation_loss")
    assert last < first < logged(tmp_path / "alone")[0]

    ranks(4, run, arguments, tmp_path / "mesh", "cp=2", "pp=2", "microbatches=2", "keep=4")
    for step in 6, 8:
        shutil.rmtree(tmp_path / f"mesh/checkpoints/step-0000000{step}")
    ranks(4, run, arguments, tmp_path / "mesh", "tp=2")
    for name in "loss", "validation_loss", "lr":
        torch.testing.assert_close(logged(tmp_path / "mesh", name), logged(tmp_path / "alone", name), rtol=1e-5, atol=0)


@pytest.mark.slow
def test_existing_weights_get_a_longer_context(ranks, arguments, tmp_path):
    changes = ["from_scratch=false", "rope_scaling={rope_type: yarn, factor: 2.0}", "seq_len=1024", "rows=1"]
    original = Path(arguments[0].removeprefix("model="))
    AutoTokenizer.from_pretrained(original, model_max_length=512).save_pretrained(original)
    ranks(2, run, arguments, tmp_path, *changes, "cp=2", "steps=1", "lr=0", "bf16=true")
    assert AutoTokenizer.from_pretrained(tmp_path / "model").model_max_length == 1024
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.config.max_position_embeddings == 1024
    expected = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
    assert expected.items() <= model.config.rope_parameters.items()
    assert_same(load_file(tmp_path / "model/model.safetensors"), load_file(original / "model.safetensors"), 0)


@pytest.mark.parametrize("from_scratch", [slow("true"), slow("false")])
def test_the_export_keeps_the_sources_dtype_and_generation_config(ranks, tmp_path, from_scratch):
    arguments = small_run(source := tmp_path / "source")
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(source)
    GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=[0, 7]).save_pretrained(source)
    ranks(1, run, arguments, tmp_path, f"from_scratch={from_scratch}", "steps=1")
    assert {weight.dtype for weight in exported(tmp_path).values()} == {torch.bfloat16}
    assert exported_config(tmp_path)["dtype"] == "bfloat16"
    kept = GenerationConfig.from_pretrained(tmp_path / "model")
    assert (kept.temperature, kept.eos_token_id) == (0.6, [0, 7])


@pytest.mark.parametrize(("name", "factor"), [slow("qwen3.5", 2), slow("gemma3", 16)])
def test_a_nested_model_is_extended_and_loads_again(ranks, tmp_path, name, factor):
    arguments, scaling = small_run(tmp_path / "source", name), f"rope_scaling={{rope_type: yarn, factor: {factor}}}"
    for steps in 1, 2:
        ranks(2, run, arguments, tmp_path, "from_scratch=false", scaling, "cp=2", f"steps={steps}")
    rope = AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.get_text_config().rope_parameters
    assert rope.get("full_attention", rope).items() >= {"rope_type": "yarn", "factor": factor}.items()


def diverge(arguments, output):
    with pytest.raises(ValueError, match="diverged: at step 1"):
        run(arguments, output, "lr=1e39", "warmup_steps=0", "steps=1")  # the loss and the gradient are still finite


def test_a_diverged_run_fails_and_saves_nothing(ranks, arguments, tmp_path):
    ranks(2, diverge, arguments, tmp_path)
    assert not list(tmp_path.glob("checkpoints/*")) and not (tmp_path / "model").exists()


def run_until_killed(seed, *arguments):
    """Some rank gets `kill -9` at some point of the training, validation or saving that follows some step."""
    chance, report = random.Random(seed), training.Progress.step
    victim, step, delay = chance.randrange(2), chance.randrange(2, 7), chance.uniform(0, 0.2)

    def reporting(progress, number, *others, **scalars):
        report(progress, number, *others, **scalars)
        if dist.get_rank() == victim and number in (step, 8):  # however fast the machine, the run does not finish
            killer = threading.Timer(delay * (number == step), os.kill, (os.getpid(), signal.SIGKILL))
            killer.start()
            killer.join(0 if number == step else None)

    training.Progress.step = reporting
    run(*arguments)


@pytest.mark.parametrize("seed", [slow(seed) for seed in range(5)])
def test_a_killed_run_ends_as_an_unbroken_one(ranks, fresh_ranks, arguments, tmp_path, seed):
    changes = "cp=2", "config={attention_dropout: 0.2}"
    ranks(2, run, arguments, tmp_path / "unbroken", *changes)
    with pytest.raises((EOFError, ConnectionError, AssertionError)):
        fresh_ranks(2, run_until_killed, seed, arguments, tmp_path / "killed", *changes)
    assert len(logged(tmp_path / "killed")) >= 1 and not (tmp_path / "killed/model").exists()
    ranks(2, run, arguments, tmp_path / "killed", *changes)
    assert logged(tmp_path / "killed").equal(logged(tmp_path / "unbroken"))
    assert_same(*(load_file(tmp_path / name / "model/model.safetensors") for name in ("killed", "unbroken")), 0)


def check_bad_settings(arguments, output):
    for changes, message in [
        (["microbatches=3"], "dp x microbatches = 2 x 3 must divide rows=4"),
        (["config={hiden_size: 8}"], "has no 'hiden_size'"),
        (["data=nothing.jsonl"], "There is no data at nothing.jsonl"),
        (["validation_tokens=1e9"], "Cannot hold out 1000000000 tokens"),
        (["options={timeut: 5}"], "Write 'timeout'"),
        (["rope_scaling={rope_type: yarm, factor: 2.0}"], "yarm"),
        (["rope_scaling={rope_type: yarn}"], "factor"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(arguments, output, *changes)


def test_bad_settings_stop_every_rank_before_training(ranks, arguments, tmp_path):
    ranks(2, check_bad_settings, arguments, tmp_path)
    assert not (tmp_path / "logs").exists()


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)


def make_hosts(stack):
    """The command prefixes for two new network namespaces, whose only link is a cable between them."""
    holders = []
    for _ in range(2):  # each namespace lasts as long as its holder's stdin
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holders.append(stack.enter_context(holder))
        holder.stdin.write(b"\n")
        holder.stdin.flush()
        assert holder.stdout.readline() == b"\n"  # it is inside by now
    hosts = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
    commands = [(hosts[0], f"link add cable type veth peer name cable netns {holders[1].pid}")]
    for number, host in enumerate(hosts, 1):
        commands += [(host, f"addr add 192.0.2.{number}/24 dev cable"), (host, "link set cable up")]
        commands += [(host, "link set lo up")]
    for host, command in commands:
        if failure := subprocess.run([*host, "ip", *command.split()], capture_output=True, text=True).stderr:
            pytest.skip(f"cannot join two network namespaces: {failure}")
    return hosts


@pytest.mark.slow
def test_torchrun_on_two_hosts(ranks, arguments, tmp_path):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.call(["unshare", "--net", "true"]):
        pytest.skip("making network namespaces needs root, util-linux and iproute2")
    ranks(1, run, arguments, tmp_path / "alone")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "HF_HUB_OFFLINE": "1"}
    with ExitStack() as stack:
        hosts, launchers = make_hosts(stack), []
        for node, host in enumerate(hosts):
            torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 192.0.2.1".split()
            script = ["examples/pretrain.py", CONFIG, *arguments, "cp=2", f"output={tmp_path / 'hosts'}"]
            command = [*host, sys.executable, *torchrun, *script]
            launcher = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
            launchers.append(stack.enter_context(launcher))
            stack.callback(stop, launcher)
        assert [launcher.wait(timeout=450) for launcher in launchers] == [0, 0]
        counters = subprocess.check_output([*hosts[1], "ip", "-json", "-stats", "link", "show", "cable"])
    weights = (tmp_path / "hosts/model/model.safetensors").stat().st_size
    assert json.loads(counters)[0]["stats64"]["rx"]["bytes"] > 8 * weights  # the steps did cross the cable
    torch.testing.assert_close(logged(tmp_path / "hosts"), logged(tmp_path / "alone"), rtol=1e-5, atol=0)
