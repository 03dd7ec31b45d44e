"""axolotl with the plugin, against the same job without it."""

import pytest
import torch
from safetensors.torch import load_file

from ringspan.errors import UnsupportedError
from tests.trainers.axolotl import jobs

PACKED = {"sample_packing": True, "eval_sample_packing": True, "eval_steps": 3, "include_tkps": True}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.0, "lora_target_linear": True}
NO_KERNELS = {"lora_mlp_kernel": False}  # without the plugin, axolotl would turn on its GPU kernels
DPO = {"max_steps": 3, "eval_steps": 3, "rl_beta": 0.1}
FSDP = {
    "fsdp_version": 2,
    "fsdp_config": {
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "transformer_layer_cls_to_wrap": "LlamaDecoderLayer",
        "state_dict_type": "FULL_STATE_DICT",
    },
}
TIMED = "runtime", "per_sec", "memory/"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return folder, jobs.write_inputs(folder)


def settings_for(inputs, data, more):
    folder, shared = inputs
    return shared | data(folder) | more


def assert_equal(results, expected):
    assert len(expected["log"]) > 3
    for result in results:
        torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-5)
    assert len(results[0]["log"]) == len(expected["log"])
    for line, plain in zip(results[0]["log"], expected["log"], strict=True):
        plain = {key: value for key, value in plain.items() if not any(word in key for word in TIMED)}
        for prefix in "", "eval_":  # while the policy is its reference, rounding decides which answer wins
            if plain.get(f"{prefix}rewards/margins") == 0:
                del plain[f"{prefix}rewards/accuracies"]
        assert {key: line[key] for key in plain} == pytest.approx(plain, rel=1e-5, abs=2e-5)


@pytest.mark.parametrize(
    ("data", "more", "ranks"),
    [
        pytest.param(jobs.sft, PACKED | {"num_epochs": 2}, 4, id="packed-two-rings"),
        pytest.param(jobs.sft, PACKED | LORA | NO_KERNELS | {"gradient_checkpointing": True}, 2, id="packed-lora"),
        pytest.param(jobs.sft, PACKED | {"attn_implementation": None}, 2, id="documents-numbered-in-the-mask"),
        pytest.param(jobs.sft, {"max_steps": 3, "eval_steps": 3}, 2, id="padded"),
        pytest.param(jobs.dpo, DPO, 2, id="dpo"),
        pytest.param(jobs.dpo, DPO | LORA, 4, id="dpo-lora-two-rings"),
    ],
)
def test_a_fixed_size(inputs, tmp_path, data, more, ranks):
    settings = settings_for(inputs, data, more)
    plain = jobs.run(tmp_path / "plain", settings, ranks // 2)
    ring = jobs.run(tmp_path / "ring", settings, ranks, cp=2)
    assert_equal(ring, plain[0])
    assert all(0 < result["tokens"] < 0.7 * plain[rank // 2]["tokens"] for rank, result in enumerate(ring))
    assert_saved_alike(tmp_path, more)


def assert_saved_alike(tmp_path, more):
    name = "adapter_model.safetensors" if "adapter" in more else "model.safetensors"
    torch.testing.assert_close(*(load_file(tmp_path / job / name) for job in ("ring", "plain")), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("data", "more"),
    [
        pytest.param(jobs.sft, PACKED, id="packed"),
        pytest.param(jobs.sft, LORA | NO_KERNELS | {"max_steps": 3, "eval_steps": 3}, id="padded-lora"),
        pytest.param(jobs.dpo, DPO, id="dpo"),
    ],
)
def test_dynamic(inputs, tmp_path, data, more):
    settings = settings_for(inputs, data, more)
    plain = jobs.run(tmp_path / "plain", settings, 2)
    pool = jobs.run(tmp_path / "pool", settings, 2, cp="dynamic")
    assert_equal(pool, plain[0])
    assert any("balance_before_pooling" in key for line in pool[0]["log"] for key in line)


@pytest.mark.parametrize(
    ("data", "more", "ranks", "cp"),
    [
        pytest.param(jobs.sft, PACKED, 4, 2, id="packed-two-rings"),
        pytest.param(jobs.sft, PACKED | LORA | NO_KERNELS, 2, "dynamic", id="lora-dynamic"),
        pytest.param(jobs.dpo, DPO, 2, 2, id="dpo"),
    ],
)
def test_fsdp2(inputs, tmp_path, data, more, ranks, cp):
    """Without ringspan, accelerate has no FSDP2 on the CPU, so the plain job runs under DDP."""
    settings = settings_for(inputs, data, more)
    sharded = jobs.run(tmp_path / "ring", settings | FSDP, ranks, cp=cp)
    plain = jobs.run(tmp_path / "plain", settings, ranks if cp == "dynamic" else ranks // cp)
    assert_equal(sharded, plain[0])
    assert sharded[0]["is_sharded"]
    assert cp == "dynamic" or 0 < sharded[0]["tokens"] < 0.6 * plain[0]["tokens"]
    assert_saved_alike(tmp_path, more)


def test_resuming(inputs, tmp_path):
    settings = settings_for(inputs, jobs.sft, PACKED | {"save_strategy": "steps", "save_steps": 2})
    results = {}
    for name, ranks, cp in ("plain", 1, None), ("ring", 2, 2):
        jobs.run(tmp_path / name, settings, ranks, cp)
        resume = {"resume_from_checkpoint": str(tmp_path / name / "checkpoint-2")}
        results[name] = jobs.run(tmp_path / f"{name}-resumed", settings | resume, ranks, cp)
    assert_equal(results["ring"], results["plain"][0])


def test_a_size_needs_no_entry_under_plugins(inputs, tmp_path, monkeypatch):
    """axolotl would drop the key, and train without a ring. It finds the plugin only if ringspan is installed."""
    settings = settings_for(inputs, jobs.sft, {"ringspan_cp": 2, "context_parallel_size": 2})
    monkeypatch.setattr(jobs.PluginManager.get_instance(), "plugins", {})
    with pytest.raises(UnsupportedError, match="context_parallel_size"):
        jobs.load_cfg(jobs.write_config(tmp_path, settings))


@pytest.mark.parametrize(
    ("more", "error", "message"),
    [
        ({"context_parallel_size": 2}, UnsupportedError, "context_parallel_size: it starts axolotl's own"),
        ({"rl": "grpo"}, UnsupportedError, "only SFT and DPO"),
        ({"reward_model": True}, UnsupportedError, "reward_model"),
        ({"lora_qkv_kernel": True}, UnsupportedError, "lora_qkv_kernel"),
        ({"attn_implementation": "sage"}, UnsupportedError, "Use sdpa"),
        ({"plugins": [jobs.PLUGIN, "grokfast.GrokfastPlugin"]}, UnsupportedError, "axolotl's own plugins"),
        ({"fsdp_config": {"offload_params": True}}, UnsupportedError, "fsdp_config.offload_params"),
        ({"ringspan_cp": None}, ValueError, "needs a size"),
        ({"ringspan_cp": "four"}, ValueError, "whole number"),
        ({"ringspan_size": 2}, ValueError, "no key ringspan_size"),
        ({"ringspan_options": ["offload"]}, ValueError, "must map"),
    ],
)
def test_refusals(inputs, tmp_path, monkeypatch, more, error, message):
    monkeypatch.setattr(jobs.PluginManager.get_instance(), "plugins", {})  # later jobs are forked from this process
    with pytest.raises(error, match=message):
        jobs.load_cfg(jobs.write_config(tmp_path, settings_for(inputs, jobs.sft, more), cp=2))
