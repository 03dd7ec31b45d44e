"""Whole rings, played in this process, against dense float64 attention."""

import random
import re
import textwrap

import pytest
import torch

from ringspan import Layout, ring_attention
from ringspan.attention.ring import RingAttention
from ringspan.comm.in_process import play_ring
from ringspan.kernels.base import Scoring
from ringspan.options import Options
from ringspan.schedule.mask import Mask
from tests.support.breadth import cases, slow
from tests.support.dense import assert_equal, dense, errors, random_inputs, ring
from tests.support.manual import section

ROUTES = ["direct", "neighbour"]


def check_random_case(seed):
    rng = random.Random(seed)
    cp = rng.choice([1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 16])
    docs = [rng.randint(1, rng.choice([3, 20, 90])) for _ in range(rng.randint(1, 6))]
    degree = rng.choice([degree for degree in (1, 1, 2, 4) if cp % degree == 0])
    kv_heads = rng.choice([1, 2, 3] if degree == 1 else [1, 2, 4])
    heads = kv_heads * rng.choice([1, 2, 4]) * (degree if kv_heads < degree else 1)
    dtype, tolerance = rng.choice([(torch.float64, 1e-12)] * 3 + [(torch.float32, 5e-5)])
    inputs = random_inputs(sum(docs), heads, kv_heads, 8, rng.choice([8, 8, 4, 12]), rng.choice([1, 2]), dtype, seed)
    attention = {
        "causal": rng.random() < 0.7,
        "window": rng.choice([None, None, 1, 2, 7, 30]),
        "scale": rng.choice([None, 0.7]),
        "softcap": rng.choice([None, None, None, 1.5]),
        "sinks": rng.choice([None, torch.linspace(-1, 2, heads, dtype=dtype)]),
    }
    layout = rng.choice([Layout.zigzag(docs, cp), Layout.zigzag(docs, cp, split_all=True), Layout.contiguous(docs, cp)])
    options = {"route": rng.choice(ROUTES), "kernel": rng.choice(["auto", "auto", "tiled"]), "head_parallel": degree}
    options["tile_kv_heads"] = rng.choice([0, 0, 1, 2])
    assert_equal(ring(inputs, layout, **attention, **options), dense(inputs, docs, **attention), tolerance)


@pytest.mark.parametrize("seed", range(60))
def test_random_case(seed):
    check_random_case(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(60, 2160, 100))
def test_many_random_cases(first):
    for seed in range(first, first + 100):
        check_random_case(seed)


@pytest.mark.parametrize("kernel", ["cpu", "tiled"])
@pytest.mark.parametrize(
    ("causal", "window"), [(True, None), slow(True, 100), (True, 600), slow(False, None), (False, 400)]
)
def test_rows_longer_than_a_kernel_block(kernel, causal, window):
    inputs = random_inputs(1700, heads=2, kv_heads=1)
    results = ring(inputs, Layout.zigzag([1700], 2), causal, window, kernel=kernel)
    assert_equal(results, dense(inputs, [1700], causal, window))


@pytest.mark.parametrize("route", ROUTES)
def test_uninitialized_buffers_are_never_read(route):
    docs, inputs = [1, 2, 9, 52], random_inputs(64)
    torch.use_deterministic_algorithms(True)  # torch.empty then fills with NaN
    try:
        assert torch.empty(1).isnan()
        assert_equal(ring(inputs, Layout.zigzag(docs, 4), route=route), dense(inputs, docs))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("route", "sharpness"), cases(ROUTES, [1, 8], quick=[("direct", 8), ("neighbour", 1)]))
def test_bf16_error_does_not_grow_with_the_ring(route, sharpness):
    inputs = random_inputs(512, heads=2, kv_heads=1, dim=32, dtype=torch.bfloat16)
    inputs[0] *= sharpness
    exact = dense(inputs, [512])
    one_device = errors(ring(inputs, Layout.zigzag([512], 1)), exact)
    for cp in 2, 8, 32:
        assert (errors(ring(inputs, Layout.zigzag([512], cp), route=route), exact) <= 1.5 * one_device).all()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-14), (torch.float32, 1e-6), (torch.bfloat16, 1e-2)]
)
def test_strided_inputs_and_narrow_values(dtype, tolerance):
    inputs, layout = random_inputs(50, heads=4, kv_heads=1, v_dim=4, dtype=dtype), Layout.zigzag([50], 3)

    def play(transport):
        *leaves, grad = (layout.shard(x, transport.rank, 1).permute(0, 2, 3, 1).contiguous().mT for x in inputs)
        out = ring_attention(*(x.requires_grad_() for x in leaves), layout, transport)
        results = out.detach(), *torch.autograd.grad(out, leaves, grad)
        return [layout.unshard(x, transport, dim=2).transpose(1, 2) for x in results]

    assert errors(play_ring(3, play)[0], dense(inputs, [50])).max() < tolerance


@pytest.mark.parametrize("route", ROUTES)
def test_dropout_is_redrawn_exactly_in_backward_and_differs_between_calls(route):
    tokens, layout = 48, Layout.zigzag([48], 3)
    q, k, _, _ = random_inputs(tokens, heads=2, kv_heads=2)
    v = torch.eye(tokens, dtype=torch.float64)[None, :, None].repeat(1, 1, 2, 1)  # the output is the weights
    grad = random_inputs(tokens, heads=2, v_dim=tokens)[3]

    def play(transport):
        leaves = [layout.shard(x, transport.rank, 1).requires_grad_() for x in (q, k, v)]
        attention = RingAttention(layout, Mask.documents([tokens], False), transport, Options(route), q.device)
        out = attention(*leaves, Scoring(1.0, dropout=0.25))
        results = out.detach(), *torch.autograd.grad(out, leaves, layout.shard(grad, transport.rank, 1))
        return [layout.unshard(x, transport, 1) for x in results]

    torch.manual_seed(0)
    results = play_ring(3, play)[0]
    kept = results[0].transpose(1, 2) != 0
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    weights = torch.einsum("bihd,bjhd->bhij", *leaves[:2]).softmax(-1) * kept / 0.75
    out = torch.einsum("bhij,bjhd->bihd", weights, leaves[2])
    assert_equal(results, [out.detach(), *torch.autograd.grad(out, leaves, grad)])
    assert kept.double().mean() == pytest.approx(0.75, abs=0.03)
    blocks = [kept[..., layout.indices(a), :][..., layout.indices(b)] for a in range(3) for b in range(3)]
    assert len(torch.stack(blocks).unique(dim=0)) == 9


def test_only_local_tensors_are_saved():
    def saved_bytes(cp):
        layout = Layout.zigzag([256], cp)

        def play(transport):
            sizes = []
            leaves = [layout.shard(x, transport.rank, 1).transpose(1, 2).requires_grad_() for x in random_inputs(256)]
            with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
                ring_attention(*leaves[:3], layout, transport)
            return sum(sizes)

        return max(play_ring(cp, play))

    assert saved_bytes(1) == 2 * saved_bytes(2) == 8 * saved_bytes(8) > 0


def test_the_mask_of_the_manual_passes_its_test():
    guide = section("CONTRIBUTING.md", "## Adding a mask")
    names = globals() | {"Sequence": list}
    exec(textwrap.dedent("".join(re.findall(r"```python\n(.*?) *```", guide, re.DOTALL))), names)
    names["test_a_prefix_is_seen_whole"]()  # it asserts the output and all gradients


@pytest.mark.parametrize(
    ("start", "stop", "rule"),
    [([0, 0, 0], [1, 1, 3], "see itself"), ([0, 1, 0], [1, 2, 3], "start must"), ([0, 0, 0], [3, 2, 3], "stop must")],
)
def test_a_broken_rule_is_named(start, stop, rule):
    assert rule in Mask.of_each_query(torch.tensor(start), torch.tensor(stop)).broken_rule()
