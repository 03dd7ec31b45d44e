"""`save_pretrained` on the mesh, against the files that transformers writes for the plain model in one process."""

import copy
import json
import resource
import threading
import time
import weakref
from contextlib import contextmanager
from unittest.mock import DEFAULT, patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaForCausalLM,
    PreTrainedModel,
    __version__,
    modeling_utils,
)

from ringspan.nn.weights import local_part
from ringspan_patches.parallel.export.gathering import ShardedStateDict
from ringspan_patches.verify.models import build_model
from tests.parallel.test_experts import FAMILIES
from tests.parallel.test_loading import empty_like
from tests.parallel.training import backward, on_mesh, packed_rows, with_lora
from tests.support.breadth import slow
from tests.support.models import assert_same, tiny_model
from tests.sweep.exceptions import COMPLETIONS

SAMPLING = {"do_sample": True, "temperature": 0.6, "eos_token_id": [2, 5]}


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_files(folder, expected):
    found, expected = files(folder), files(expected)
    assert found.keys() == expected.keys()
    assert [name for name in found if found[name] != expected[name]] == []


def export(folder, kind, sizes, settings, options):
    plain = kind.from_pretrained(folder / "source", dtype=torch.float32)
    if settings.pop("meta", False):
        with torch.device("meta"):
            plain = kind._from_config(AutoConfig.from_pretrained(folder / "source"), dtype=torch.float32)
        settings["weights"] = folder / "source"
    model, _ = on_mesh(plain, sizes, **settings)
    model.save_pretrained(folder / "exported", **options)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def assert_exported_as_plain(ranks, folder, plain, world, sizes, settings, options):
    plain.generation_config = GenerationConfig(**SAMPLING)
    plain.save_pretrained(folder / "source")
    ranks(world, export, folder, type(plain), sizes, settings, options)
    dtype = options.pop("dtype", torch.float32)
    type(plain).from_pretrained(folder / "source", dtype=dtype).save_pretrained(folder / "plain", **options)
    assert_same_files(folder / "exported", folder / "plain")
    loaded = type(plain).from_pretrained(folder / "exported", variant=options.get("variant"))
    assert str(loaded.dtype).endswith(str(dtype)) and loaded.generation_config.temperature == 0.6


@pytest.mark.parametrize(
    ("kind", "world", "sizes", "settings", "options"),
    [
        ("llama", 2, {"pp": 2}, {"meta": True}, {"dtype": torch.bfloat16, "max_shard_size": "12KB"}),
        ("mixtral", 2, {"cp": 2}, {"expert_parallel": 2}, {"max_shard_size": "40KB"}),
        ("deepseek_v3", 2, {"cp": 2}, {}, {"dtype": "bfloat16"}),  # its router's bias stays in fp32
        slow("llama", 2, {"cp": 2}, {"data_parallel": "ddp"}, {"dtype": torch.float16}),
        slow("llama", 2, {"cp": 2}, {"data_parallel": "ddp", "meta": True}, {}),
        slow("llama", 3, {"cp": 3}, {}, {"variant": "half", "max_shard_size": 5000, "dtype": torch.float16}),
        slow("llama", 4, {"cp": 2, "tp": 2}, {"meta": True}, {"dtype": torch.bfloat16}),
        slow("llama", 2, {"tp": 2}, {"data_parallel": None}, {"dtype": torch.bfloat16}),
        slow("llama", 4, {"pp": 2, "tp": 2}, {}, {"max_shard_size": "12KB"}),
        slow("qwen3_moe", 4, {"cp": 2}, {"replicas": 2, "expert_parallel": 2}, {"dtype": torch.bfloat16}),
        slow("mixtral", 4, {"pp": 2}, {"expert_parallel": 2, "meta": True}, {"max_shard_size": "20KB"}),
        slow("mixtral", 2, {"pp": 2}, {}, {"save_original_format": False}),
        slow("gpt_oss", 2, {"cp": 2}, {}, {"dtype": torch.float16}),  # its norms stay in fp32, but only beside fp16
        slow("gpt_oss", 2, {"cp": 2}, {}, {"dtype": torch.bfloat16}),
    ],
)
def test_the_files_are_those_of_the_plain_model(ranks, tmp_path, kind, world, sizes, settings, options):
    plain = tiny_model(kind, tie_word_embeddings=kind == "llama", **FAMILIES.get(kind, {}))
    assert_exported_as_plain(ranks, tmp_path, plain, world, sizes, dict(settings), dict(options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gemma3", {"cp": 2}),  # nested configs, and renamed weights
        ("qwen3_5", {"cp": 2}),
        ("qwen3_vl_moe", {"cp": 2}),
        ("hrm_text", {"cp": 2}),  # several matrices are stored as one
        ("olmo_hybrid", {"pp": 2}),
        ("ergo", {"cp": 2}),  # transposed
    ],
)
def test_families_that_store_their_weights_in_another_form(ranks, tmp_path, kind, sizes):
    if kind not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    plain = build_model(AutoConfig.for_model(kind, **COMPLETIONS.get(kind, {})), None)
    # transformers' config names the dtype of the first weight, and Ergo's is always fp32.
    dtype = torch.float32 if kind == "ergo" else torch.bfloat16
    assert_exported_as_plain(ranks, tmp_path, plain, 2, sizes, {}, {"dtype": dtype, "max_shard_size": "50KB"})


def export_transposed(folder):
    from transformers.core_model_loading import Transpose, WeightConverter

    model = tiny_model()
    model._weight_conversions = [WeightConverter("up_proj.weight", "up_proj.weight", [Transpose(check_dims=True)])]
    model.save_pretrained(folder / "plain")
    model.lock = threading.Lock()  # a model need not be one that can be copied
    on_mesh(model, {"pp": 2})[0].save_pretrained(folder / "exported")


@pytest.mark.slow
def test_a_conversion_may_look_up_a_weight_of_another_stage(ranks, tmp_path):
    ranks(2, export_transposed, tmp_path)
    assert_same_files(tmp_path / "exported", tmp_path / "plain")


def export_alone(folder):
    model, _ = on_mesh(tiny_model(), {"cp": 2}, data_parallel="ddp")
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "alone")
    else:
        with patch.object(dist, "is_initialized", lambda: False):  # as after `destroy_process_group`
            model.save_pretrained(folder / "afterwards")


def test_one_rank_may_save_weights_that_are_not_sharded(ranks, tmp_path):
    ranks(2, export_alone, tmp_path)
    assert_same_files(tmp_path / "alone", tmp_path / "afterwards")
    assert_same(load_file(tmp_path / "alone/model.safetensors"), tiny_model().state_dict(), tolerance=0)


def push_to_a_mock(folder):
    model, uploads = on_mesh(tiny_model(), {"cp": 2})[0], []

    def upload(model, source, *_, **__):
        uploads.append(load_file(f"{source}/model.safetensors")["lm_head.weight"].dtype)

    hub = patch.multiple("transformers.modeling_utils", hf_api=DEFAULT, create_and_tag_model_card=DEFAULT)
    with hub as mocks, patch.object(PreTrainedModel, "_upload_modified_files", upload):
        model.save_pretrained(folder / "my-model", push_to_hub=True, dtype=torch.bfloat16)
    return uploads, [call.args[0] for call in mocks["hf_api"]().create_repo.call_args_list]


@pytest.mark.slow
def test_pushing_uploads_the_whole_model_under_the_folders_name(ranks, tmp_path):
    if not hasattr(modeling_utils, "hf_api"):
        pytest.skip("this version of transformers reaches the hub in another way")
    assert ranks(2, push_to_a_mock, tmp_path) == [([torch.bfloat16], ["my-model"]), ([], [])]
    assert (tmp_path / "my-model/model.safetensors").exists()


def most_tensors_held(folder):
    model, _ = on_mesh(tiny_model("mixtral", **FAMILIES["mixtral"]), {"cp": 2})
    gather, alive, counts = ShardedStateDict.gather, weakref.WeakSet(), [0]

    def counting(*args):
        if (whole := gather(*args)) is not None:
            alive.add(whole.untyped_storage())
            deadline = time.monotonic() + 1
            while len(alive) > 1 and time.monotonic() < deadline:  # gloo's thread may still hold the last message
                time.sleep(0.01)
            counts.append(len(alive))
        return whole

    with patch.object(ShardedStateDict, "gather", counting):
        model.save_pretrained(folder)
    return max(counts)


def test_rank_0_holds_one_tensor_at_a_time(ranks, tmp_path):
    assert ranks(2, most_tensors_held, tmp_path) == [1, 0]


def check_generation_config(folder):
    model = empty_like(tiny_model())
    model.generation_config.max_new_tokens = 7
    found = on_mesh(model, {}, weights=folder / "sampling")[0].generation_config
    assert (found.temperature, found.eos_token_id, found.max_new_tokens) == (0.6, [2, 5], 7)
    assert on_mesh(empty_like(model), {}, weights=folder / "none")[0].generation_config.eos_token_id == 2
    if __version__ >= "5.27":  # 5.17 saves no such config, even unchanged
        on_mesh(empty_like(model), {}, weights=folder / "odd")[0].save_pretrained(folder / "out")
        assert json.loads((folder / "out/generation_config.json").read_text())["temperature"] == 0.6
    changed = empty_like(model)
    changed.generation_config.max_new_tokens = 7
    with pytest.warns(UserWarning, match="(?s)generation config is left out.*do_sample"):
        on_mesh(changed, {}, weights=folder / "odd")[0].save_pretrained(folder / "out")
    assert json.loads((folder / "out/generation_config.json").read_text())["max_new_tokens"] == 7
    with pytest.warns(UserWarning, match="generation config is left out"):
        on_mesh(empty_like(model), {}, weights=folder / "damaged")


def test_an_empty_model_takes_its_sources_generation_config_under_the_users_own(ranks, tmp_path):
    for name in "sampling", "none", "odd", "damaged":
        tiny_model().save_pretrained(tmp_path / name)
    GenerationConfig(**SAMPLING).save_pretrained(tmp_path / "sampling")
    (tmp_path / "none/generation_config.json").unlink()
    (tmp_path / "odd/generation_config.json").write_text('{"temperature": 0.6}')  # no sampling, as in many real ones
    (tmp_path / "damaged/generation_config.json").write_text("{")
    ranks(1, check_generation_config, tmp_path)


@contextmanager
def disk_full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def check_failures(folder, sizes):
    model, _ = on_mesh(tiny_model(), sizes)
    model.save_pretrained(save_directory=folder / "out")
    before = files(folder)
    if dist.get_rank() == 1:
        local_part(list(model.parameters())[-1]).view(-1)[0] = 70000.0
    with pytest.raises(ValueError, match=r"lm_head.weight holds 70000, which is too large for torch.float16"):
        model.save_pretrained(folder / "out", torch.float16)
    with pytest.raises(ValueError, match="dtype must be one of"):
        model.save_pretrained(folder / "out", dtype=torch.int8)
    for size in 100, 50_000:  # in the config, and among the weights
        with disk_full_at(size), pytest.raises(OSError, match=r"Rank 0 could not save the model.*too large"):
            model.save_pretrained(folder / "out")
    with pytest.raises(OSError, match="Rank 0 could not save"):
        model.save_pretrained(folder / "out/config.json")
    model.save_pretrained(folder / "out", False)  # is_main_process
    assert files(folder) == before and not (folder / "out/.export.partial").exists()
    assert backward(model, packed_rows(4, 0)).isfinite()  # the ranks are still in step


@pytest.mark.parametrize("sizes", [slow({"cp": 2}), {"pp": 2}])
def test_a_failure_reaches_every_rank_and_leaves_the_earlier_export(ranks, tmp_path, sizes):
    ranks(2, check_failures, tmp_path, sizes)


class WithNotes(LlamaForCausalLM):
    def __init__(self, config, notes):
        super().__init__(config)
        self.notes = notes

    def save_pretrained(self, folder, state_dict=None, **kwargs):
        with open(f"{folder}/{self.notes}", "w") as file:
            json.dump(sorted(state_dict), file)
        super().save_pretrained(folder, state_dict=state_dict, **kwargs)


def export_subclass(folder):
    model = WithNotes(tiny_model(tie_word_embeddings=True).config, "notes.json")
    model.load_state_dict(tiny_model(tie_word_embeddings=True).state_dict())
    on_mesh(model, {"cp": 2})[0].save_pretrained(folder, dtype=torch.bfloat16)


@pytest.mark.slow
def test_a_subclasses_own_method_gets_the_whole_state(ranks, tmp_path):
    ranks(2, export_subclass, tmp_path)
    loaded, plain = AutoModelForCausalLM.from_pretrained(tmp_path), tiny_model(tie_word_embeddings=True).bfloat16()
    assert "model.norm.weight" in json.loads((tmp_path / "notes.json").read_text())
    assert loaded.dtype == torch.bfloat16
    assert_same(loaded.state_dict(), plain.state_dict(), tolerance=0)


def export_adapters(folder, sizes, settings):
    plain = with_lora(tiny_model())
    plain.add_adapter("second", copy.deepcopy(plain.peft_config["default"]))
    if dist.get_rank() == 0:
        plain.save_pretrained(folder / "plain")
    on_mesh(plain, sizes, **settings)[0].save_pretrained(folder / "mesh", dtype=torch.bfloat16)


@pytest.mark.parametrize(("sizes", "settings"), [({"pp": 2}, {}), slow({"cp": 2}, {"data_parallel": "ddp"})])
def test_adapters_take_the_dtype_and_keep_the_model_card(ranks, tmp_path, sizes, settings):
    (tmp_path / "mesh").mkdir()
    (tmp_path / "mesh/README.md").write_text("My own words.")
    ranks(2, export_adapters, tmp_path, sizes, settings)
    assert files(tmp_path / "mesh").keys() == files(tmp_path / "plain").keys()
    assert "My own words." in (tmp_path / "mesh/README.md").read_text()
    for name in "adapter_model.safetensors", "second/adapter_model.safetensors":
        expected = {key: x.bfloat16() for key, x in load_file(tmp_path / "plain" / name).items()}
        assert_same(load_file(tmp_path / "mesh" / name), expected, tolerance=0)
