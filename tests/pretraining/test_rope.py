"""`rope_scaling`: the frequencies that the model then computes, how far it reaches, and what is refused."""

import math
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, modeling_rope_utils

from ringspan.training import PretrainSettings
from ringspan.training.pretraining.architecture import Architecture
from ringspan.training.pretraining.plan import plan_stages
from ringspan.training.pretraining.record import Record
from ringspan.training.pretraining.settings import stage_settings
from tests.pretraining.models import CONFIGS, flat, save_config

YARN = {"rope_type": "yarn", "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [1, 2, 3, 4]}
LLAMA3 = {"rope_type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4}


def plans(folder, name, **settings):
    run = PretrainSettings(str(save_config(folder / "source", name)), "no data", from_scratch=False, **settings)
    return plan_stages(stage_settings(run), 0, Record())


def frequencies(config, folder, length):
    """Those that the model uses on a row of this length, once its config has been saved and loaded."""
    config.save_pretrained(folder)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model(input_ids=torch.ones(1, 2, dtype=torch.long), position_ids=torch.tensor([[length - 2, length - 1]]))
    buffers = {name.rpartition(".")[2]: value for name, value in model.named_buffers()}
    return {name: value for name, value in buffers.items() if name.endswith("inv_freq") and "original" not in name}


@pytest.mark.parametrize(
    ("name", "scaling", "slowdown", "reach"),
    [
        ("llama", {"rope_theta": 16e4}, 16 ** (6 / 8), 4096),
        ("llama", YARN, 4, 2048),
        ("llama", {"type": "yarn", "factor": 4}, 4, 2048),
        ("llama", {"rope_type": "linear", "factor": 4}, 4, 2048),
        ("llama", {"rope_type": "dynamic", "factor": 4}, 4 * 2 - 3, 2048),
        ("llama", LONGROPE, 4, 2048),
        ("llama", LLAMA3, 4, 2048),
        ("llama 3.1", {"factor": 32}, 4, 524288),
        ("llama 3.1", {"rope_theta": 8e6}, 16 ** (126 / 128), 2008240),
        ("llama 3.1", {"rope_type": "yarn", "factor": 64}, 8, 524288),
        ("partial", YARN, 4, 2048),
        ("phi3", LONGROPE, 4, 2048),
        ("qwen3.5", YARN, 4, 2048),
        ("qwen3.5", {"rope_theta": 16e4}, 16 ** (6 / 8), 4096),
        ("gemma3", {"factor": 16}, 2, 262144),
        ("gemma3", {"rope_type": "yarn", "factor": 16}, 2, 262144),
        ("gemma3", {"full_attention": {"factor": 16}}, 2, 262144),
    ],
)
def test_the_model_turns_more_slowly_and_says_how_far_it_reaches(tmp_path, name, scaling, slowdown, reach):
    (plan,) = plans(tmp_path, name, rope_scaling=scaling, seq_len=1024)
    before = frequencies(CONFIGS[name](), tmp_path / "before", 1024)
    after = frequencies(plan.architecture.config, tmp_path / "after", 1024)
    assert before.keys() == after.keys() and before
    for layers in before:  # the slowest channel; a sliding window needs no other frequencies
        expected = 1 if "sliding" in layers else slowdown
        assert math.isclose(before[layers][-1] / after[layers][-1], expected, rel_tol=1e-5)
    (line,) = plan.reach
    assert f" {reach:,} tokens" in line


@pytest.mark.parametrize(
    ("name", "scaling", "seq_len", "factor"),
    [
        ("llama", {}, 1280, 2.5),
        ("llama", YARN, 4096, 8),
        ("llama", {"rope_type": "dynamic", "factor": 2}, 1537, 3.01),
        ("llama 3.1", {}, 262144, 16),
        ("gemma3", {}, 262144, 16),
        ("qwen3.5", YARN, 2049, 4.01),
    ],
)
def test_a_row_beyond_the_reach_gets_a_warning_with_a_factor_that_ends_it(tmp_path, name, scaling, seq_len, factor):
    _, warning = plans(tmp_path, name, rope_scaling=scaling, seq_len=seq_len)[0].reach
    assert warning.startswith(f"warning: seq_len={seq_len}") and f"factor: {factor}}}" in warning
    remedy = {"rope_type": warning.partition("rope_type: ")[2].partition(",")[0], "factor": factor}
    assert len(plans(tmp_path, name, rope_scaling=remedy, seq_len=seq_len)[0].reach) == 1


@pytest.mark.parametrize(
    ("name", "scaling", "message"),
    [
        ("llama 3.1", YARN, "reaches 131,072 tokens.*only 32,768.*set factor: 32, keep its own type with .factor: 16"),
        ("llama 3.1", YARN | {"original_max_position_embeddings": 131072}, "only 32,768"),
        ("llama 3.1", {"factor": 4}, "only 65,536"),
        ("llama 3.1", {"rope_type": "linear", "factor": 16}, "only 131,072"),
        ("gemma3", YARN, "only 65,536"),
        ("gemma3", {"global": YARN}, "'global' is not a layer type"),
        ("llama", {"full_attention": YARN}, "share one RoPE"),
        ("llama", {"rope_type": "yarm", "factor": 2}, "no rope_type 'yarm'. Write 'yarn'"),
        ("llama", {"rope_type": "yarn", "facter": 2}, "Write 'factor'"),
        ("llama", {"theta": 5e6}, "Write 'rope_theta'"),
        ("llama", {"factor": 2}, "Name a rope_type"),
        ("llama", {"rope_type": "yarn"}, "needs factor"),
        ("llama", {"rope_type": "yarn", "factor": 0.25}, "factor must be a number from 1 up"),
        ("llama", {"rope_type": "yarn", "factor": "4x"}, "not '4x'"),
        ("llama", {"rope_theta": math.inf}, "not inf"),
        ("llama", {"partial_rotary_factor": 0.5}, "has no 'partial_rotary_factor' in this model"),
        ("llama", LONGROPE | {"long_factor": [1, 2, 3]}, "transformers does not accept it"),
        ("phi3", YARN, "transformers does not accept it"),
        ("proportional", {"rope_type": "yarn", "factor": 4}, "how many of a head's channels rotate"),
        ("gpt2", YARN, "has no RoPE"),
        ("gpt2", {}, "a table of 512 positions"),
    ],
)
def test_what_cannot_do_as_it_says_is_refused(tmp_path, name, scaling, message):
    with pytest.raises(ValueError, match=message):
        plans(tmp_path, name, rope_scaling=scaling, seq_len=1024)


def test_each_stages_rope_starts_from_the_one_before(tmp_path):
    stages = [
        {"seq_len": 1024},  # beyond the model's 512, which it thereby learns
        {"seq_len": 2048, "rope_scaling": {"rope_type": "yarn", "factor": 2}},
        {"seq_len": 2000},
        {"seq_len": 4096, "rope_scaling": {"factor": 4}},
    ]
    found = plans(tmp_path, "llama", stages=stages)
    assert [len(plan.reach) for plan in found] == [2, 1, 1, 1]
    configs = [plan.architecture.config for plan in found]
    assert [config.max_position_embeddings for config in configs] == [1024, 2048, 2048, 4096]
    assert [config.rope_parameters.get("factor") for config in configs] == [None, 2, 2, 4]
    assert configs[-1].rope_parameters["original_max_position_embeddings"] == 1024


@pytest.mark.parametrize(
    "rope", [{"rope_type": "dynamic", "factor": 2.0}, LONGROPE | {"original_max_position_embeddings": 128}]
)
def test_longer_rows_alone_change_no_angle(tmp_path, rope):
    """transformers derives something of both types from max_position_embeddings."""

    def angles(seq_len):
        (plan,) = plans(tmp_path, "llama", config={"rope_parameters": rope | {"rope_theta": 1e4}}, seq_len=seq_len)
        rotary = AutoModelForCausalLM.from_config(plan.architecture.config).model.rotary_emb
        return torch.cat(rotary(torch.zeros(1), torch.arange(1024)[None]))

    assert angles(1024).equal(angles(64))


def test_config_reaches_a_nested_text_model(tmp_path):
    (plan,) = plans(tmp_path, "gemma3", config={"num_hidden_layers": 1})
    plan.architecture.config.save_pretrained(tmp_path / "changed")
    assert AutoConfig.from_pretrained(tmp_path / "changed").text_config.layer_types == ["sliding_attention"]


def test_the_types_of_layer_follow_their_number(tmp_path):
    flat("qwen3").save_pretrained(tmp_path / "qwen3")
    for layers in 1, 5:
        run = PretrainSettings(str(tmp_path / "qwen3"), "no data", config={"num_hidden_layers": layers})
        assert Architecture(run).config.layer_types == ["full_attention"] * layers
    with pytest.raises(ValueError, match=r"several types\. For 3, set layer_types"):
        plans(tmp_path, "gemma3", config={"num_hidden_layers": 3})


def test_transformers_does_not_warn_of_stages_whose_factors_fit_their_lengths(tmp_path):
    stages = [{"seq_len": 512 * factor, "rope_scaling": YARN | {"factor": factor}} for factor in (2, 8)]
    with patch.object(modeling_rope_utils.logger, "warning_once") as warn:
        plans(tmp_path, "llama", stages=stages)
    warn.assert_not_called()
