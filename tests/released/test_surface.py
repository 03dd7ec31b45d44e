"""What the manual of commit 3ffd6b4 lets users write. Nothing of it may be taken away or changed.

These tests reach everything by its public name, so they hold while the inside is rewritten.
"""

import ast
import inspect
import json
import re
import runpy
import sys
from importlib import import_module
from inspect import Parameter

import pytest
import torch

import ringspan
from examples import pretrain
from ringspan import training
from ringspan.__main__ import main
from tests.support.files import ROOT
from tests.support.models import tiny_model

CORPUS = "field='text', *, format='auto', split='train', subset=None"
# A class is listed with its constructor's arguments, and a method without `self`.
SIGNATURES = {
    "enable": "**options",
    "generate": "model, *args, **kwargs",
    "init_mesh": "cp=1, tp=1, pp=1, timeout=None",
    "parallelize": "model, mesh, data_parallel='fsdp', *, replicas=1, compute_dtype=None, weights=None, **options",
    "pipeline": "model, mesh, microbatches=None, *, replicas=1, compute_dtype=None, weights=None, **options",
    "ring_attention": "q, k, v, layout, group, causal=True, window=None, scale=None, **options",
    "token_logprobs": "model, **inputs",
    "verify": "model, batch, loss=None, cp=2, outputs='auto'",
    "Layout": "doc_lengths, cp, sizes, owners",
    "Layout.zigzag": "doc_lengths, cp, *, split_all=False",
    "Layout.contiguous": "doc_lengths, cp",
    "Layout.indices": "rank",
    "Layout.shard": "whole, rank, dim",
    "Layout.unshard": "local, group, dim",
    "Layout.merged": "ranks",
    "training.Checkpoints": "folder, model, optimizer=None, *, keep=2, **others",
    "training.Checkpoints.steps": "",
    "training.Checkpoints.save": "step, *, background=False, record=None",
    "training.Checkpoints.wait": "",
    "training.Checkpoints.load": "step=None",
    "training.Curriculum": "settings",
    "training.Curriculum.__iter__": "",
    "training.Documents": "folder, edges",
    "training.Documents.write": "folder, documents, *, masks=None",
    "training.Documents.open": "folder",
    "training.Documents.hold_out": "tokens",
    "training.Documents.read": "pieces",
    "training.Documents.read_mask": "pieces",
    "training.Meter": "group=None",
    "training.Meter.restart": "",
    "training.Meter.paused": "",
    "training.Meter.read": "",
    "training.PackedRows": "tokens, starts, mask=None",
    "training.PackedRows.from_file": f"path, tokenizer, length, {CORPUS}",
    "training.PackedRows.batch": "rows, device",
    "training.PackedRows.__len__": "",
    "training.PackedStream": "documents, mesh, rows, length, seed=0, packing='cut', "
    "*, weights=None, upsample=None, balance=None",
    "training.PackedStream.once": "",
    "training.PackedStream.describe": "",
    "training.PackedStream.__iter__": "",
    "training.PackedStream.__next__": "",
    "training.PackedStream.state_dict": "",
    "training.PackedStream.load_state_dict": "state",
    "training.Preemption": "",
    "training.Preemption.__enter__": "",
    "training.Preemption.requested": "",
    "training.Progress": "steps, logs=None, done=0, *, trackers=('tensorboard',), project=None, config=None",
    "training.Progress.restart_clock": "",
    "training.Progress.close": "",
    "training.Progress.step": "number, loss, tokens, flops_per_token=0, **others",
    "training.Progress.validation": "number, loss, **others",
    "training.Stage.restore": "pipe, optimizer, schedule",
    "training.Stage.validate": "pipe, progress, step, preemption=None",
    "training.Stage.export": "pipe",
    "training.StopOnDivergence": "",
    "training.clip_grad_norm": "model, max_norm",
    "training.flops_per_token": "model",
    "training.read_settings": "kind, path, overrides=()",
    "training.require_finite": "model, step, **numbers",
    "training.tokenize": f"path, tokenizer, cache, {CORPUS}",
    "training.world_mean": "value",
}
ERRORS = {"RingError": RuntimeError, "UnsupportedError": ValueError, "training.CheckpointError": OSError}
OPTIONS = {
    "route": "direct",
    "head_parallel": 1,
    "expert_parallel": 1,
    "kernel": "auto",
    "keep_attention": True,
    "tile_tokens": 0,
    "tile_kv_heads": 0,
    "offload": False,
    "share_prefixes": True,
    "outputs": "auto",
    "timeout": 600,
}
COMMAND_FLAGS = {
    "verify": "--cp --shrink --seq-len --tolerance --bf16 --trust-remote-code",
    "plan": "--seq-len --gpus --cp --docs --field --format --rows --lora --dtype --optimizer --zero --zero-offload "
    "--deepspeed --pretrain --output --script --json --plot "
    "--gpu --link --network --memory --tflops --bandwidth --host-memory --measured",
    "check": "--report --device --ranks --timeout",
    "eval": "--data --field --format --split --subset --documents --lengths --depths --needles --seed "
    "--no-chat-template --cp --dtype --output --trust-remote-code",
    "run": "-m --module --set --checkpointing",
}
FINETUNE_FLAGS = "--field --format --output --seq-len --cp --rows --steps --lr --held-out --checkpointing --seed"
EXAMPLE_FLAGS = {
    "distil": "--output --seq-len --cp --steps --lr --temperature --alpha --checkpointing",
    "finetune_video": "--output --fps --cp --steps --lr",
    "grpo": "--rooms --tasks",
}
# The names that the manual imports from inside the package.
MODULES = {
    "ringspan.training.checkpoints": "newest_record",
    "ringspan.kernels.base": "Kernel Scoring TileCall at_least_fp32",
    "ringspan.kernels.dense": "DenseKernel additive_mask needs_mask",
    "ringspan.kernels.varlen": "VarlenKernel",
}
PRETRAIN_DEFAULTS = {
    "output": "outputs/pretrained",
    "from_scratch": True,
    "config": {},
    "rope_scaling": {},
    "text_field": "text",
    "seq_len": 8192,
    "rows": 8,
    "microbatches": 1,
    "cp": 1,
    "tp": 1,
    "pp": 1,
    "replicas": 1,
    "bf16": True,
    "recompute": True,
    "options": {},
    "steps": 1000,
    "lr": 6e-4,
    "warmup_steps": 100,
    "final_lr_share": 0.1,
    "weight_decay": 0.1,
    "max_grad_norm": 1.0,
    "seed": 0,
    "validation_tokens": 262144,
    "validate_every": 100,
    "save_every": 100,
    "keep": 2,
    "data_format": "auto",
    "upsample": {},
    "packing": "cut",
    "router_loss": True,
    "override_optimizer": False,
    "validation_data": [],
    "evaluate_only": False,
    "save_in_background": False,
    "export_dtype": "float32",
    "trackers": ["tensorboard"],
    "project": None,
    "stages": [],
}
MAKE_TARGETS = "test lint pytest test-slow test-oldest test-newest demo sweep bench gpu-check"


def exported(path):
    """The object at a path such as "training.Documents.open", which begins with a name in `__all__`."""
    found = training if path.startswith("training.") else ringspan
    names = path.removeprefix("training.").split(".")
    assert names[0] in found.__all__
    for name in names:
        found = getattr(found, name)
    return found


def assert_takes(function, arguments):
    """Every call that fits the released `arguments` fits `function`, and means the same."""
    released = inspect.signature(eval(f"lambda {arguments}: None")).parameters
    today = {name: each for name, each in inspect.signature(function).parameters.items() if name != "self"}
    kinds = {each.kind for each in today.values()}
    for place, (name, was) in enumerate(released.items()):
        if name == "options" and OPTIONS.keys() <= today.keys():
            continue  # the options may be spelled out
        if was.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            assert was.kind in kinds, f"{was} is gone"
            continue
        assert name in today, f"{name} is gone"
        assert today[name].kind in (was.kind, Parameter.POSITIONAL_OR_KEYWORD), f"{name} is passed in another way"
        assert was.kind is Parameter.KEYWORD_ONLY or list(today).index(name) == place, f"{name} has moved"
        assert was.default is Parameter.empty or today[name].default == was.default, f"{name} has another default"
    for name in today.keys() - released.keys():
        collects = today[name].kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        assert collects or today[name].default is not Parameter.empty, f"{name} is new and has no default"


@pytest.mark.parametrize("path", SIGNATURES)
def test_functions_classes_and_methods(path):
    assert_takes(exported(path), SIGNATURES[path])


@pytest.mark.parametrize("path", ERRORS)
def test_errors_are_caught_as_before(path):
    assert issubclass(exported(path), ERRORS[path])


@pytest.mark.parametrize("module", MODULES)
def test_names_inside_the_package(module):
    assert vars(import_module(module)).keys() >= set(MODULES[module].split())


def test_attributes(tmp_path):
    layout = ringspan.Layout.zigzag([8], cp=2)
    assert (layout.doc_lengths, layout.cp, layout.counts) == ((8,), 2, [4, 4])
    assert layout.owners.repeat_interleave(layout.sizes).tolist() == [0, 0, 1, 1, 1, 1, 0, 0]
    assert layout.starts.equal(layout.sizes.cumsum(0) - layout.sizes)
    assert training.Checkpoints(tmp_path, torch.nn.Linear(1, 1)).folder == tmp_path


def check_pipeline():
    model = tiny_model()
    pipe = ringspan.pipeline(model, ringspan.init_mesh(), **OPTIONS)
    assert isinstance(pipe, torch.nn.Module) and pipe.model is model and pipe.stages == 1
    assert_takes(pipe.step, "batch")
    assert_takes(pipe.token_logprobs, "batch")
    assert_takes(pipe.save_pretrained, "*args, dtype=None, **kwargs")


def test_a_pipeline(ranks):
    ranks(1, check_pipeline)


def test_options_and_their_defaults():
    from ringspan.options import Options  # no public call tells a default

    assert {name: getattr(Options(), name) for name in OPTIONS} == OPTIONS
    assert Options(route="neighbour").route == "neighbour"


def check_deepspeed_block():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, which takes minutes
    ringspan.enable(**OPTIONS)
    for block in 2, {"size": 2}, {"size": 2} | OPTIONS:
        config = {"context_parallel": block, "train_micro_batch_size_per_gpu": 1}
        engine, *_ = deepspeed.initialize(model=tiny_model(), config=config)
        assert engine.train_batch_size() == 1  # the two ranks are one ring, and not two replicas


def test_the_deepspeed_block(fresh_ranks):
    fresh_ranks(2, check_deepspeed_block)


@pytest.fixture
def usage(monkeypatch, capsys):
    """`usage(start, *words)` is what `start()` prints for the command line `words --help`."""

    def ask(start, *words):
        monkeypatch.setattr(sys, "argv", [*words, "--help"])
        with pytest.raises(SystemExit) as stop:
            start()
        assert stop.value.code == 0
        return capsys.readouterr().out

    return ask


def flags_in(text):
    """Those that have an entry of their own: a mention in another flag's help does not count."""
    entries = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
    return set(re.findall(r"(?<!\S)--?[\w-]+", " ".join(entries)))


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_commands(usage, command):
    assert flags_in(usage(main, "ringspan", command)) >= set(COMMAND_FLAGS[command].split())


@pytest.mark.parametrize("flag", ["--local_rank=0", "--local-rank=0"])
def test_the_launchers_hidden_flag(usage, flag):
    assert "--module" in usage(main, "ringspan", flag, "run")
    assert "--module" in usage(main, "ringspan", "run", flag)


def test_the_finetuning_example(usage):
    text = usage(lambda: runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__"), "finetune.py")
    assert flags_in(text) >= set(FINETUNE_FLAGS.split())
    assert re.search(r"\smodel\s+data\n", text)


@pytest.mark.parametrize("example", EXAMPLE_FLAGS)
def test_the_other_examples(example):
    source = ast.unparse(ast.parse((ROOT / f"examples/{example}.py").read_text()))
    assert set(re.findall(r"\('(--[\w-]+)'", source)) >= set(EXAMPLE_FLAGS[example].split())


def test_the_dpo_example():
    """Read and not run, as it imports TRL and patches this process. Its flags are those of DPOConfig."""
    source = ast.unparse(ast.parse((ROOT / "examples/dpo.py").read_text()))
    assert "HfArgumentParser(DPOConfig" in source
    assert re.findall(r"add_argument\('(\w+)'", source)[:2] == ["model", "pairs"]


def test_the_pretraining_settings(tmp_path):
    needed = {"model": "a", "data": "b"}
    for written in needed, needed | PRETRAIN_DEFAULTS:
        (tmp_path / "run.yaml").write_text(json.dumps(written))
        settings = training.read_settings(pretrain.Settings, tmp_path / "run.yaml")
        assert vars(settings).items() >= (needed | PRETRAIN_DEFAULTS).items()
    shipped = re.findall(r"^(?:# )?(\w+):", (ROOT / "configs/pretrain.yaml").read_text(), re.MULTILINE)
    assert set(shipped) >= {*needed, *PRETRAIN_DEFAULTS}


def test_make_targets():
    rules = re.findall(r"^(\w[\w -]*):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(" ".join(rules).split()) >= set(MAKE_TARGETS.split())
