"""Halos, and a recurrence's state passed from rank to rank. Left to choose, rows this short would trade heads."""

import copy
import random

import peft
import pytest
import torch
from torch.nn.functional import conv1d, pad

import ringspan
from benchmarks import recurrences
from ringspan.comm.in_process import play_ring
from ringspan.options import Options
from ringspan.schedule.layout import Layout
from ringspan.schedule.ranges import Ranges
from ringspan_patches.attach import attach
from ringspan_patches.features.prefixes.shard import ForestShard
from ringspan_patches.features.recurrent.halo import Halos
from ringspan_patches.features.recurrent.relay import Relay
from ringspan_patches.features.recurrent.segments import Segments
from ringspan_patches.features.recurrent.trade import Trade
from ringspan_patches.verify.compare import relative_errors
from tests.model.test_batches import each_alone
from tests.model.test_generation_families import MIXED
from tests.model.test_hybrids import DELTA_RULES, assert_hybrid_exact, hybrid
from tests.support.breadth import cases, slow
from tests.support.generation import assert_generates
from tests.support.models import assert_same, mean, on_ring, packed_batch, padded_batch, plain_batch, step

pytestmark = pytest.mark.filterwarnings("error:.*gathered sequence", "error:.*computed in full")
AFFINE = [*DELTA_RULES, "bamba", "falcon_h1", "nemotron_h", "minimax"]


def take_only(way, monkeypatch):
    monkeypatch.setattr(Trade, "bytes_for", lambda *_: torch.inf if way == "states" else -1)
    monkeypatch.setattr(Trade if way == "states" else Relay, "__call__", None)


@pytest.fixture
def passing_states(monkeypatch):
    take_only("states", monkeypatch)


def marked(docs):
    """A packed batch, and its loss from one document at a time."""
    batch = packed_batch(docs)
    return batch | {"cu_seq_lens_q": torch.tensor([0, *docs]).cumsum(0)}, each_alone(batch, docs)


def forking_rows():
    """All rows share 20 tokens, and two of them 2 more, which is less than a halo. The last row repeats the first."""
    batch = padded_batch([33, 29, 21, 33], "right")
    for ids in batch["input_ids"], batch["labels"]:
        ids[:, :20], ids[1, :22], ids[3] = ids[0, :20].clone(), ids[0, :22].clone(), ids[0].clone()
    return batch


BATCHES = {
    "one row": lambda: (plain_batch(1, 45), None),
    "padded": lambda: (padded_batch([9, 37, 1], "left"), None),
    "fewer tokens than ranks": lambda: (plain_batch(1, 3), None),
    "some ranks have only whole documents": lambda: marked([3, 22, 1, 2, 9, 3]),
    "nothing is cut": lambda: marked([6] * 5),
}


@pytest.mark.usefixtures("passing_states")
@pytest.mark.parametrize(("kind", "name"), cases(AFFINE, BATCHES, quick=[("bamba", "fewer tokens than ranks")]))
def test_passing_states_is_exact(kind, name):
    """Five ranks are more than there are heads."""
    batch, reference = BATCHES[name]()
    assert_hybrid_exact(hybrid(kind), batch, 5, reference)


@pytest.mark.parametrize(
    ("kind", "way"), cases(["qwen3_5_text", "kimi_linear", "bamba"], ["states", "heads"], quick=[("bamba", "states")])
)
def test_shared_prefixes(kind, way, monkeypatch):
    take_only(way, monkeypatch)
    forests, sources = [], ForestShard.sources.fget
    monkeypatch.setattr(ForestShard, "sources", property(lambda shard: forests.append(shard) or sources(shard)))
    assert_hybrid_exact(hybrid(kind), forking_rows(), 3)
    assert len(forests) == 3


@pytest.mark.usefixtures("passing_states")
@pytest.mark.parametrize(("kind", "cp"), cases(AFFINE[:-1], [1, 2, 5], quick=[("bamba", 2)]))
def test_generation_gets_the_final_states(kind, cp):
    assert_generates(hybrid(kind), cp, **MIXED, do_sample=True)


@pytest.mark.slow
@pytest.mark.usefixtures("passing_states")
@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba", "minimax"])
@pytest.mark.parametrize(
    ("reentrant", "options"),
    [
        (False, {"offload": True, "tile_tokens": 4}),
        (True, {"route": "neighbour"}),
        (False, {"head_parallel": 2, "keep_attention": False}),
    ],
)
def test_checkpointing_beside_other_options(kind, reentrant, options):
    model, (batch, reference) = hybrid(kind), marked([24, 17, 16, 3, 4])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    results = on_ring(model, 4, lambda own: step(own, batch), **options)
    assert_same(mean(results), step(model, reference))


@pytest.mark.slow
@pytest.mark.usefixtures("passing_states")
@pytest.mark.parametrize(
    ("kind", "target"), [("kimi_linear", "b_proj"), ("qwen3_5_text", "in_proj_z"), ("minimax", "qkv_proj")]
)
def test_an_adapter_that_gives_only_some_streams_a_gradient(kind, target):
    model = peft.get_peft_model(hybrid(kind), peft.LoraConfig(target_modules=[target], init_lora_weights=False))
    batch, reference = BATCHES["some ranks have only whole documents"]()
    assert_same(mean(on_ring(model, 5, lambda own: step(own, batch))), step(model, reference))


@pytest.mark.slow
@pytest.mark.usefixtures("passing_states")
@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "bamba", "minimax"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_errs_no_more_than_twice_as_much_as_one_process(kind, autocast):
    model, batch = hybrid(kind).bfloat16().float(), plain_batch(1, 150)
    expected = step(model, batch)

    def loss(own):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return own(**batch).loss

    def error(*results):
        return relative_errors(mean([{name: x.float() for name, x in each.items()} for each in results]), expected)[0][
            0
        ]

    model = model if autocast else model.bfloat16()
    assert error(*on_ring(model, 3, lambda own: step(own, loss))) <= 2 * error(step(model, loss))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "minimax"])
def test_compiled_layers(kind, ranks):
    ranks(2, check_compiled, kind)


def check_compiled(kind):
    plain, batch = hybrid(kind), plain_batch(1, 96)
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable()
    ringspan.parallelize(model, ringspan.init_mesh(cp=2))
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    assert_same(step(model, batch), step(plain, batch))


@pytest.mark.slow
@pytest.mark.usefixtures("passing_states")
@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba"])
def test_nothing_is_read_back_from_the_device(kind):
    """Meta tensors have no values, so that would raise."""
    batch, _ = BATCHES["some ranks have only whole documents"]()
    inputs = {"input_ids": batch["input_ids"].to("meta"), "cu_seq_lens_q": batch["cu_seq_lens_q"], "use_cache": False}

    def play(transport):
        transport._post = lambda *_: lambda: None
        transport.all_gather = lambda x, *_: x.expand(transport.size, *x.shape)
        attach(own := copy.deepcopy(model), transport, Options())
        own(**inputs).logits.sum().backward()
        return all(weight.grad is not None for weight in own.parameters())

    model = hybrid(kind).to("meta")
    assert all(play_ring(3, play))


def check_on_gloo(kind):
    plain, (batch, reference) = hybrid(kind), marked([3, 22, 1, 2, 9, 3])
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable()
    ringspan.parallelize(model, ringspan.init_mesh(cp=4))
    with pytest.MonkeyPatch.context() as monkeypatch:
        take_only("states", monkeypatch)
        assert_same(step(model, batch), step(plain, reference))
        assert_same(step(model, plain_batch(1, 3)), step(plain, plain_batch(1, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba"])
def test_fsdp_under_the_rules_of_nccl(ranks, kind):
    ranks(4, check_on_gloo, kind)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 40))])
def test_halos_of_any_size_in_any_layout(seed):
    draw = random.Random(seed)
    cp, size = draw.randint(2, 6), draw.randint(0, 7)
    spans = [draw.choice([1, 2, 5, 14, 40]) for _ in range(draw.randint(2, 6))]
    layout = Layout.zigzag(spans, cp, split_all=seed % 2 == 0)
    segments = Segments.of(layout, spans, Ranges(layout.starts, layout.sizes))
    x = torch.randn(1, sum(spans), 2, dtype=torch.float64, requires_grad=True)
    weight, grad = torch.randn(2, 1, size + 1, dtype=torch.float64), torch.randn_like(x)

    def convolve(tokens):
        return conv1d(pad(tokens.mT, (size, 0)), weight, groups=2).mT

    def play(transport):
        mine, lengths = layout.indices(transport.rank), segments.sizes[segments.owners == transport.rank]
        halos = Halos(segments, pad(lengths, (0, 1), value=1), size, transport, x.device)  # with a spare token
        out = halos.dropped_from(convolve(halos.added_to(pad(x[:, mine], (0, 0, 0, 1), value=9))))[:, :-1]
        return {
            "out": torch.zeros_like(x).index_copy(1, mine, out.detach()),
            "grad": torch.autograd.grad(out, x, grad[:, mine])[0],
        }

    expected = torch.cat([convolve(span) for span in x.split(spans, dim=1)], dim=1)
    total = {name: cp * value for name, value in mean(play_ring(cp, play)).items()}
    assert_same(total, {"out": expected.detach(), "grad": torch.autograd.grad(expected, x, grad)[0]}, 1e-12)


@pytest.mark.parametrize(("length", "cheaper"), [slow(8, "heads"), (256, "states")])
def test_the_way_that_sends_less_is_taken(length, cheaper):
    model, sent = hybrid("bamba"), {}
    for way in "states", "heads":
        with pytest.MonkeyPatch.context() as monkeypatch:
            take_only(way, monkeypatch)
            sent[way] = recurrences.bytes_of_a_step(model, 2, length)
    assert recurrences.bytes_of_a_step(model, 2, length) == sent[cheaper] < max(sent.values())
