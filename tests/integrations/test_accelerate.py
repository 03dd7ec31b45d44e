"""A hand-written accelerate loop with cp_size, against plain torch in one process."""

import copy
import os
import signal
from contextlib import nullcontext

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, ParallelismConfig
from peft import LoraConfig, get_peft_model
from torch.nn.functional import pad
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, BertConfig, BertForMaskedLM

import ringspan
from ringspan import RingError, UnsupportedError
from tests.integrations.common import (
    auto_config,
    collate,
    crop_at_random,
    replicas,
    samples,
    train_in_one_process,
    watch_tokens,
    weights,
)
from tests.support.breadth import cases
from tests.support.models import VOCABULARY, assert_same, plain_batch, tiny_model


def make_accelerator(backend, cp, **settings):
    ringspan.enable()
    if backend == "fsdp":
        policy = {"auto_wrap_policy": "transformer_based_wrap"}
        settings["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2, **policy)
    if backend.startswith("zero"):
        settings["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=auto_config(int(backend[-1])))
    return Accelerator(parallelism_config=ParallelismConfig(cp_size=cp), **settings)


def check_loop(folder, backend, cp, already_parallel=False):
    accelerator = make_accelerator(backend, cp, gradient_accumulation_steps=2)
    model, rows, dp = tiny_model(), samples(24), replicas(cp)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 ** (1 / dp))  # it advances once per replica
    loader, seen = DataLoader(rows, 4 // dp, collate_fn=collate), watch_tokens(model)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    def run(batches):
        losses, norms = [], []
        for batch in batches:
            targets = accelerator.gather((batch["labels"][:, 1:] != -100).sum()).sum()
            sharding = nullcontext()
            if already_parallel:
                batch["shift_labels"] = pad(batch["labels"][:, 1:], (0, 1), value=-100)
                sharding = accelerator.maybe_context_parallel(list(batch.values()), [1] * 4, set(batch.values()))
            with accelerator.accumulate(model), sharding:
                loss = model(**batch, num_items_in_batch=targets).loss * accelerator.num_processes
                accelerator.backward(loss)
                losses.append(accelerator.gather_for_metrics(loss.detach()).mean())
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 1e9)))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                if len(losses) == 2 and batches is loader:
                    accelerator.save_state(folder)
        return {"losses": torch.stack(losses), "norms": torch.tensor(norms)}

    expected_logs, expected_weights = train_in_one_process(rows, momentum=0.9, decay=0.5)
    assert_same(run(loader), expected_logs)
    assert_same(weights(model), expected_weights)
    assert seen[-1] < 0.55 * sum(len(row["input_ids"]) for row in rows[-4:])

    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    run(accelerator.skip_first_batches(loader, 2))
    assert_same(weights(model), expected_weights)


@pytest.mark.parametrize(("world", "backend"), cases([2, 4], ["ddp", "fsdp", "zero2"], quick=[(4, "ddp"), (2, "fsdp")]))
def test_a_loop_equals_one_process(job, world, backend):
    job(world, check_loop, backend, 2, already_parallel=world == 2)


def check_loading(folder):
    accelerator = make_accelerator("ddp", 2)
    loader = accelerator.prepare(DataLoader(range(7), 2))
    assert torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).tolist() == list(range(7))
    assert [n for batch in loader for n in accelerator.gather_for_metrics(list(map(str, batch.tolist())))] == list(
        "0123456"
    )

    torch.manual_seed(dist.get_rank())
    loader = accelerator.prepare(DataLoader(samples(16), 2, shuffle=True, collate_fn=crop_at_random))
    everyone = [None] * 4
    dist.all_gather_object(everyone, [row for batch in loader for row in batch["input_ids"].tolist()])
    assert everyone[0] == everyone[1] and everyone[2] == everyone[3]
    assert sorted(row[:10] for row in everyone[0] + everyone[2]) == sorted(row["input_ids"][:10] for row in samples(16))

    ids = accelerator.state.ring.first_ranks({"ids": (torch.arange(2**20) + dist.get_rank() % 2)[5:9]})["ids"]
    assert ids.tolist() == [5, 6, 7, 8]
    assert dist.get_rank() % 2 == 0 or ids.untyped_storage().nbytes() == ids.nbytes  # only the slice was sent
    equal = {"ids": torch.arange(4)}
    assert accelerator.state.ring.first_ranks(equal) is equal  # nothing was sent


def test_a_ring_sees_one_batch_and_each_sample_counts_once(job):
    job(4, check_loading)


def check_lora_added_to_a_model_on_the_ring(folder):
    accelerator, results = make_accelerator("ddp", 2), []
    for prepare in (lambda model, **_: model), accelerator.prepare_model:
        model = prepare(tiny_model(), evaluation_mode=True)
        model = prepare(get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)))
        model(**plain_batch()).loss.backward()
        results.append({n.removeprefix("module."): p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert_same(results[1], results[0])


def test_lora_added_to_a_model_on_the_ring(job):
    job(2, check_lora_added_to_a_model_on_the_ring)


def check_two_models_in_one_module(folder):
    pair = torch.nn.ModuleDict({"teacher": tiny_model(), "student": tiny_model()})
    make_accelerator("ddp", 2).prepare_model(pair, evaluation_mode=True)
    for model in pair.values():
        seen = watch_tokens(model)
        assert_same(model(**plain_batch(), use_cache=False), tiny_model()(**plain_batch(), use_cache=False))
        assert seen[-1] == 20


def test_each_model_in_a_module_goes_on_the_ring(job):
    job(2, check_two_models_in_one_module)


def check_options_without_a_ring(folder):
    ringspan.enable(offload=True)
    with pytest.warns(UserWarning, match="ringspan is off and ignores offload"):
        Accelerator(cpu=True)


def test_options_without_a_ring_get_a_warning(job):
    job(1, check_options_without_a_ring)


def check_disagreement(folder):
    model = make_accelerator("ddp", 2).prepare(tiny_model())
    with pytest.raises(RingError, match="differ in input_ids"):
        model(**plain_batch(seed=dist.get_rank()))
    with pytest.raises(RuntimeError, match="already running"):
        ringspan.enable(timeout=3)


def skip_a_step(folder):
    ringspan.enable(timeout=5)
    loader = make_accelerator("ddp", 2).prepare(DataLoader(range(8)))
    if dist.get_rank() == 1:
        signal.pause()
    next(iter(loader))


@pytest.mark.slow
def test_a_silent_rank_is_named(job):
    with pytest.raises(AssertionError, match="RingError: Rank 0 got no answer from rank 1"):
        job(2, skip_a_step, timeout=100)


def check_bad_input(folder):
    ringspan.enable()
    refused = [
        ({"parallelism_config": ParallelismConfig(cp_size=3)}, "size, 3, does not divide the world size, 2"),
        ({"parallelism_config": ParallelismConfig(cp_size=2, tp_size=2)}, "tp_size beside cp_size needs FSDP2"),
        ({"parallelism_config": ParallelismConfig(cp_size=2, dp_shard_size=2)}, "leave both out"),
        (
            {"parallelism_config": ParallelismConfig(cp_size=2), "fsdp_plugin": FullyShardedDataParallelPlugin(1)},
            "FSDP1. Set fsdp_version to 2",
        ),
    ]
    for settings, message in refused:
        with pytest.raises(ValueError, match=message):
            Accelerator(**settings)
    del os.environ["ACCELERATE_USE_FSDP"]
    with pytest.raises(UnsupportedError, match="sp_size=2"):
        ParallelismConfig(cp_size=2, sp_size=2)
    with pytest.raises(ValueError, match="Write 'timeout'"):
        ringspan.enable(timout=5)
    make_accelerator("ddp", 2)
    with pytest.raises(ValueError, match="already has an Accelerator with cp_size=2"):
        make_accelerator("ddp", 4)


def check_switches_that_disagree(folder):
    ringspan.enable()
    plugin = DeepSpeedPlugin(hf_ds_config=auto_config(2, 4))
    with pytest.raises(ValueError, match=r"cp_size is 2, but .* has size 4"):
        Accelerator(deepspeed_plugin=plugin, parallelism_config=ParallelismConfig(cp_size=2))


def check_too_late(folder):
    with pytest.raises(ValueError, match="only compatible"):  # accelerate's own refusal of the CPU
        Accelerator(cpu=True, parallelism_config=ParallelismConfig(cp_size=2))
    with pytest.raises(RuntimeError, match="too late: an Accelerator"):
        ringspan.enable()


def check_a_moved_name(folder):
    del Accelerator._prepare_device_mesh
    ringspan.enable()
    with pytest.raises(
        UnsupportedError, match=rf"_prepare_device_mesh, which accelerate {accelerate.__version__} .*>=1"
    ):
        make_accelerator("ddp", 2)
    Accelerator(cpu=True)  # without a flag, it does not matter


@pytest.mark.parametrize(
    "check", [check_disagreement, check_bad_input, check_switches_that_disagree, check_too_late, check_a_moved_name]
)
def test_bad_input_stops_every_rank(job, check):
    job(2, check)


def check_export(folder):
    accelerator, model = make_accelerator("fsdp", 2), tiny_model(tie_word_embeddings=True)
    model.save_pretrained(folder / "plain")
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    with torch.no_grad():
        model(**plain_batch())  # FSDP leaves some weights gathered
    accelerator.unwrap_model(model).save_pretrained(folder / "ring")
    accelerator.unwrap_model(model).save_pretrained(folder / "half", dtype=torch.bfloat16)
    state = accelerator.get_state_dict(model)  # accelerate's own way
    model.save_pretrained(folder / "whole", state_dict=state, is_main_process=accelerator.is_main_process)


def test_a_model_that_fsdp2_has_prepared_exports_plain_files(job, tmp_path):
    job(2, check_export, folder=tmp_path)
    ring, plain = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("ring", "plain"))
    assert ring == plain
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert_same(loaded.state_dict(), tiny_model(tie_word_embeddings=True).state_dict(), tolerance=0)


def check_a_masked_language_model(folder, tied):
    """Its wrap policy names the module around the embedding, and its head holds one bias under two names."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    torch.manual_seed(0)
    plain = BertForMaskedLM(BertConfig(vocab_size=VOCABULARY, tie_word_embeddings=tied, **sizes, **no_dropout))
    accelerator, model = make_accelerator("fsdp", 2), copy.deepcopy(plain)
    accelerator.state.fsdp_plugin.cpu_ram_efficient_loading = True  # as in configs/fsdp2.yaml
    trainees = [(plain, torch.optim.SGD(plain.parameters(), 0.1))]
    trainees += [accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))]
    for each, optimizer in trainees * 2:
        each(**collate(samples(2))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder, is_main_process=accelerator.is_main_process, save_function=accelerator.save)
    assert_same(BertForMaskedLM.from_pretrained(folder).state_dict(), plain.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_bert_trains_and_exports_under_fsdp2(job, tied):
    job(2, check_a_masked_language_model, tied)


def check_export_without_a_state_dict(folder, backend):
    """As run_clm_no_trainer.py saves."""
    model, accelerator = tiny_model(tie_word_embeddings=True), make_accelerator(backend, 2)
    loader = DataLoader(samples(2), 2, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    accelerator.backward(model(**next(iter(loader))).loss)
    optimizer.step()
    unwrapped = accelerator.unwrap_model(model)
    unwrapped.save_pretrained(folder, is_main_process=accelerator.is_main_process, save_function=accelerator.save)
    return weights(model)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2", "zero3"])
def test_an_export_without_a_state_dict_holds_the_trained_weights(job, tmp_path, backend):
    trained = job(2, check_export_without_a_state_dict, backend, folder=tmp_path)
    assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path)), trained, tolerance=0)
