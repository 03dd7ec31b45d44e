"""The meter's counts against torch's own, and its clocks against time that a test deals out."""

import io
import itertools
import re
import time
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import ringspan
from ringspan.comm import timeline
from ringspan.costs.counting import count_forward
from ringspan.costs.hardware import peak_flops
from ringspan.training import Meter, Progress, flops_per_token
from ringspan.training.monitoring import meter
from tests.support.breadth import slow
from tests.support.latent import SHAPE
from tests.support.models import packed_batch, plain_batch, tiny_model

LENGTH, CAUSAL = 40, 40 * 41 // 2
MODELS = {
    "dense": ("llama", {"tie_word_embeddings": True}),
    "lora": ("llama", {}),
    "experts": ("mixtral", {"num_local_experts": 4, "sliding_window": None}),
    "window": ("mistral", {"sliding_window": 5}),
    "latent": ("deepseek_v3", SHAPE),
}


def build(name):
    model = tiny_model(MODELS[name][0], **MODELS[name][1])
    if name == "lora":  # with trained embeddings, the backward reaches every layer
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))
        model.get_input_embeddings().weight.requires_grad_()
    return model


def flops_of_one_row(name):
    """What torch counts in one process, less the masked pairs, which eager attention computes too."""
    model = build(name)
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**plain_batch(1, LENGTH)).loss.backward()
    by_operator = counter.get_flop_counts()["Global"]
    attention, seen = by_operator[torch.ops.aten.bmm], 5 * LENGTH - 10 if name == "window" else CAUSAL
    return counter.get_total_flops() - attention * (1 - seen / LENGTH**2)


def totals(costs):
    return round(costs.tokens_per_second * costs.seconds), costs.tflops * 1e12 * costs.seconds * dist.get_world_size()


def count(name, sizes, options):
    model, mesh = build(name), ringspan.init_mesh(**sizes)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    pipe, reader = ringspan.pipeline(model, mesh, **options), Meter()
    pipe.step(plain_batch(2, LENGTH))
    with reader.paused(), torch.no_grad():
        pipe.step(plain_batch(2, LENGTH))
    return totals(reader.read())


@pytest.mark.parametrize(
    "name, sizes, options",
    [
        ("lora", {"cp": 2}, {"keep_attention": False}),
        ("dense", {"pp": 2}, {}),
        slow("dense", {}, {}),
        slow("dense", {"tp": 2}, {}),
        slow("dense", {"cp": 2}, {"head_parallel": 2}),
        slow("experts", {"cp": 2}, {"expert_parallel": 2}),
        slow("window", {"cp": 2}, {}),
        slow("latent", {"cp": 2}, {}),
    ],
    ids=str,
)
def test_tokens_and_flops_are_those_of_one_process(ranks, name, sizes, options):
    rows = 2 if sizes else 4
    for tokens, flops in ranks(2, count, name, sizes, options):
        assert tokens == rows * LENGTH and flops == pytest.approx(rows * flops_of_one_row(name), rel=2e-3)


@pytest.mark.parametrize("name", MODELS)
def test_the_config_gives_the_same_flops(name):
    counted = LENGTH * flops_per_token(build(name))(torch.arange(LENGTH))
    assert counted == pytest.approx(flops_of_one_row(name), rel=2e-3)


def take_turns_with_the_long_document():
    model, reader = ringspan.parallelize(tiny_model(), ringspan.init_mesh()), Meter()
    for turn in range(2):
        model(**packed_batch([64] if dist.get_rank() == turn else [8] * 8)).loss.backward()
    return reader.read().balance


def test_balance_does_not_average_out_over_steps(ranks):
    flops = flops_per_token(tiny_model())
    long, short = flops(torch.arange(64)), flops(torch.arange(8))
    assert ranks(2, take_turns_with_the_long_document) == [pytest.approx((long + short) / 2 / long)] * 2


def hold_up(place, sizes, data_parallel):
    """Rank 1 is late. Only its delay moves the clocks, which the ranks share, so the machine's load has no say."""
    store = dist.distributed_c10d._get_default_store()
    clock = SimpleNamespace(perf_counter=lambda: store.add("now", 0))

    def reach(here):
        if here == place and dist.get_rank() == 1 and reader:
            time.sleep(0.5)  # for the other rank to reach its next wait
            store.add("now", 100)

    model, mesh, reader = tiny_model(), ringspan.init_mesh(**sizes), None
    last = model.model.layers[-1].mlp
    last.register_forward_hook(ringspan.declare(lambda *_: reach("forward") if torch.is_grad_enabled() else None))
    last.register_full_backward_hook(ringspan.declare(lambda *_: reach("backward")))
    model = ringspan.pipeline(model, mesh) if "pp" in sizes else ringspan.parallelize(model, mesh, data_parallel)
    step = model.step if "pp" in sizes else lambda batch: model(**batch).loss.backward()
    for _ in range(2):  # DDP rebuilds its buckets in the second
        step(plain_batch(2))
    with mock.patch.object(timeline, "time", clock), mock.patch.object(meter, "time", clock):
        reader = Meter()
        dist.barrier()
        reach("loader")
        step(plain_batch(2))
        reach("optimizer")
        return reader.read()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["loader", "forward", "backward", "optimizer"])
@pytest.mark.parametrize("layout", [({"cp": 2}, "fsdp"), ({}, "fsdp"), ({}, "ddp"), ({"pp": 2}, None)], ids=str)
def test_a_late_rank_is_the_slowest_and_the_other_waits(ranks, place, layout):
    costs, others = ranks(2, hold_up, place, *layout)
    assert costs == others and costs.slowest_rank == 1 and costs.wait_share == pytest.approx(0.5)


def test_a_pause_outlasts_a_restart_and_one_plain_process_can_read(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    for module in timeline, meter:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    reader = Meter()
    clock.now += 1
    with reader.paused():
        reader.restart()
        count_forward(1000, 1)
        clock.now += 10
    count_forward(8, 1)
    clock.now += 2
    costs = reader.read()
    assert (costs.seconds, costs.tokens_per_second, costs.wait_share, costs.slowdown) == (2, 4, 0, 1)


def test_more_work_is_no_slowdown():
    def costs(wait_shares, flops):
        rows = [[10, share, 100, 2**30, 1e3, work] for share, work in zip(wait_shares, flops, strict=True)]
        return meter.compare_ranks(torch.tensor(rows, dtype=torch.float64))

    slow_rank, heavy_rank = costs([0.5, 0.5, 0], [1e3] * 3), costs([0.5, 0, 0.5], [1e3, 2e3, 1e3])
    assert (slow_rank.slowest_rank, slow_rank.slowdown, slow_rank.balance) == (2, 2, 1)
    assert (heavy_rank.slowest_rank, heavy_rank.slowdown, heavy_rank.balance) == (1, 1, pytest.approx(2 / 3))
    assert (slow_rank.tokens_per_second, slow_rank.mfu, slow_rank.peak_memory_gib) == (30, 0.1, 1)


class Stream:
    """Stands in for a GPU. Each event is a second after the one before, and has no way to be awaited."""

    def __init__(self):
        self.recorded, self.passed, self.capturing = itertools.count(), -1, False

    def event(self, enable_timing):
        def elapsed_time(other):
            assert enable_timing and other.query(), "CUDA refuses to time an event that is not done"
            return 1000 * (other.place - event.place)

        event = SimpleNamespace(elapsed_time=elapsed_time, query=lambda: event.place <= self.passed)
        event.record = lambda: setattr(event, "place", next(self.recorded))
        return event


def test_on_a_gpu_waits_are_timed_by_events_that_are_done(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(timeline, "_timelines", set())
    monkeypatch.setattr(timeline, "job_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "Event", stream.event)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stream.capturing)
    clock = timeline.Timeline()
    for number in range(301):
        stream.capturing = number == 300
        with timeline.waiting("for a block"), timeline.waiting("for the same"):
            pass
    assert clock.take() == {"working": 0, "waiting": 0, "paused": 0}
    stream.passed = 3
    assert clock.take() == {"working": 2, "waiting": 1, "paused": 0}
    stream.passed, stream.capturing = 10**6, False
    with timeline.working("decoding", throughout=True), timeline.waiting("for a token"):
        pass
    assert clock.take() == {"working": 298, "waiting": 299, "paused": 0}


@pytest.mark.parametrize(
    "name, tflops",
    [
        *{"NVIDIA B200": 2250, "NVIDIA GB200": 2500, "NVIDIA B300 SXM6 AC": 2250, "NVIDIA GB300": 2500}.items(),
        *{"NVIDIA H20-3e": 148, "NVIDIA H200": 989, "NVIDIA GH200 480GB": 989, "Tesla T4": None}.items(),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 439),
    ],
)
def test_a_card_is_not_taken_for_one_with_a_like_name(monkeypatch, name, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert peak_flops(torch.device("cuda")) == (tflops and tflops * 1e12)


def profile_a_step():
    pipe, progress = ringspan.pipeline(tiny_model(), ringspan.init_mesh(cp=2)), Progress(1)
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        with torch.profiler.profile() if dist.get_rank() else nullcontext() as profiler:
            loss = pipe.step(plain_batch(2))
        pipe.step(plain_batch(2))
        with mock.patch.object(meter, "peak_flops", lambda _: 1e9):
            progress.step(1, loss, 160)
    return {event.name for event in profiler.events()} if profiler else output.getvalue()


def test_the_lines_and_the_trace_show_the_ring(ranks):
    output, names = ranks(2, profile_a_step)
    first, step = output.splitlines()
    assert first == "ringspan: dp=1 cp=2 tp=1, kernel cpu, 40 tokens per rank of the first batch's 80"
    assert re.search(r"tokens/s  MFU [\d.]+%  peak memory .* balance 100%  waiting \d+%  slowest rank [01] ", step)
    ranges = "plan", "loss", "forward ring step 1", "backward ring step 1", "wait in the middle of the ring"
    assert {f"ringspan::{name}" for name in (*ranges, "wait to gather weights")} <= names
