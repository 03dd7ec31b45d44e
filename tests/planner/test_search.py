"""What the search tries, and that each kind of parallelism wins where it should."""

from functools import cache

import pytest
from transformers import AutoConfig

from benchmarks.memory import llama, llama_3_8b
from ringspan.costs.hardware import GPUS, LINKS, Hardware, gpu_named_in
from ringspan.planner import unpacked
from ringspan.planner.job import Job, Setup, Training
from ringspan.planner.memory import Memory, estimate_memory
from ringspan.planner.read_shape import read_shape
from ringspan.planner.search import Candidate, Search
from ringspan.planner.timing import Timing
from ringspan.planner.unpacked import compare
from ringspan.planner.weights import stored, traffic

CONFIGS = {
    "8b": llama_3_8b,
    "405b": lambda: llama(128256, 16384, 53248, 126, 128, 8),
    "moe": lambda: AutoConfig.for_model("qwen3_moe", num_hidden_layers=4),
}


@cache
def shape(name):
    return read_shape(CONFIGS[name]())


def job(name="8b", network="ib400", **training):
    return Job(shape(name), Hardware(GPUS["h100"], 192, network=LINKS[network]), Training(**training))


def best(job, gpus, length):
    return Search(job, gpus).ranking([length])[0].setup


def test_every_setup_uses_all_gpus_and_all_rows_within_the_models_limits():
    setups = list(Search(job("moe", rows=12, pipeline=True), 48).setups())
    assert {(setup.gpus, setup.rows) for setup in setups} == {(48, 12)}
    for setup in setups:
        heads, experts = setup.options.head_parallel, setup.options.expert_parallel
        assert setup.microbatches >= setup.pp and setup.pp <= 4
        assert not (setup.cp % heads or 32 % (heads * setup.tp) or setup.shards % experts or 128 % experts)
    assert {setup.pp for setup in setups} == {1, 2, 3, 4}


def test_deepspeed_gets_only_what_it_runs():
    setups = Search(job("moe", zero=3), 16).setups()
    assert {(setup.tp, setup.pp, setup.options.expert_parallel) for setup in setups} == {(1, 1, 1)}


def test_heads_are_traded_inside_machines_that_a_slow_network_joins():
    assert best(job(network="eth100", rows=1), 32, 2**19).options.head_parallel > 1


def test_experts_stay_in_place_when_their_weights_outweigh_the_tokens():
    assert best(job("moe", rows=8), 16, 2**12).options.expert_parallel > 1


def test_stages_win_where_the_network_cannot_carry_the_weights():
    assert best(job(network="eth25", rows=32, pipeline=True), 32, 2**13).pp > 1


def test_a_layer_that_does_not_fit_when_gathered_is_split():
    small_gpus = Job(shape("405b"), Hardware(GPUS["a100-40"], 192))
    assert {each.setup.tp > 1 for each in Search(small_gpus, 1024, cp=8).ranking([2**15])} == {True}


def test_a_little_speed_does_not_buy_the_last_of_the_memory():
    def first(memory):
        hardware = Hardware(GPUS["h100"]._replace(memory=memory), 192)
        return Search(Job(shape("8b"), hardware, Training(rows=1)), 8, cp=8).ranking([2**18])[0]

    fastest = first(1000)
    roomy = first((fastest.memory.total + fastest.memory.nccl) / 0.9 / 2**30 + 0.5)
    assert roomy.memory.total < fastest.memory.total - 2**32
    assert roomy.timing.seconds < 1.05 * fastest.timing.seconds


def test_pooling_balances_time_and_memory():
    plain, dynamic, two, *_ = compare(Search(job(), 8), [500] * 30 + [2**16], 2)
    assert (plain.cp, dynamic.cp, two.cp) == (1, "dynamic", 2)
    assert 2 * dynamic.seconds < plain.seconds and dynamic.seconds < two.seconds < plain.seconds
    assert dynamic.memory.total < plain.memory.total
    plain, dynamic, *_ = compare(Search(job(), 8, cp=2), [4096], 2)
    assert dynamic.seconds == plain.seconds  # nothing moves


def test_pools_are_those_of_the_dynamic_step(monkeypatch):
    pools, place = [], unpacked.place_pooled
    monkeypatch.setattr(unpacked, "place_pooled", lambda *given: pools.append(given[3]) or place(*given))
    monkeypatch.setattr(unpacked, "_TIMED_STEPS", 2)
    plain, dynamic = compare(Search(job(), 72, cp=1), [500] * 9 + [2**15], 1)
    assert set(pools) == {32, 40}  # whole machines, though neither size divides the GPUs
    assert dynamic.seconds < plain.seconds / 2


def test_of_two_tight_setups_the_fullest_needs_more_than_a_little_speed():
    search = Search(job(), 8)

    def merit(share, tokens_per_second):
        memory = Memory({"all": int(share * search.job.hardware.budget)}, 0, 0)
        return search._merit(Candidate(Setup(), memory, Timing({}, tokens_per_second, 0)))

    assert merit(70.1 / 70.6, 103) < merit(0.92, 100) < merit(70.1 / 70.6, 112)
    assert merit(0.5, 100) < merit(0.89, 101)


def test_the_longest_row_fits_with_the_settings_that_it_names():
    search = Search(job(), 8)
    for offload in False, True:
        length, setup = search.longest(offload)
        assert setup.options.offload == offload
        assert [search.fits(estimate_memory(search.job, setup, n)) for n in (length, length + 1024)] == [True, False]
    assert not search.ranking([length + 1024])


@pytest.mark.parametrize(
    ("training", "on_the_device", "on_the_host", "sent"),
    [
        ({}, 16 / 8, 0, 8),
        ({"dtype": "bf16"}, 8 / 8, 0, 8),
        ({"optimizer": "adamw-8bit"}, 10 / 8, 0, 8),
        ({"optimizer": "sgd"}, 8 / 8, 0, 8),
        ({"zero": 0}, 16, 0, 4),
        ({"zero": 1}, 4 + 12 / 8, 0, 4),
        ({"zero": 2}, 2 + 14 / 8, 0, 4),
        ({"zero": 3}, 16 / 8, 0, 6),
        ({"zero": 2, "zero_offload": "optimizer"}, 2, 16 / 8, 4),
        ({"zero": 3, "zero_offload": "all"}, 0, 18 / 8, 6),
    ],
)
def test_bytes_for_each_parameter_on_8_gpus(training, on_the_device, on_the_host, sent):
    parameters, setup = shape("8b").parameters, Setup(dp=2, cp=4)
    *device, host = stored(job(**training), setup)
    assert (sum(device) / parameters, host / parameters) == pytest.approx((on_the_device, on_the_host))
    assert sum(traffic(job(**training), setup)[:2]) / parameters == pytest.approx(sent * 7 / 8)


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100-PCIE-40GB", "a100-40"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("Tesla T4", None),
    ],
)
def test_the_planners_name_for_a_card(card, name):
    assert gpu_named_in(card) == name
