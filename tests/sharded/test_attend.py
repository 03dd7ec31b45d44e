"""`attend` on sharded and plain operands, against dense float64 attention: the output and every gradient."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from ringspan.attention import masked
from ringspan.comm.in_process import play_ring
from ringspan.errors import RingError, UnsupportedError
from ringspan.kernels import tiled
from ringspan.options import Options
from ringspan.schedule import any_mask
from ringspan.sharded import Form, ShardGroup, Spread, all_plain, wrap
from ringspan.sharded.attention import attend
from tests.support.breadth import slow
from tests.support.masks import MASKS, dense_attention, use_blocks_of

pytestmark = pytest.mark.filterwarnings("error::ringspan.errors.PerformanceWarning")
BATCH, HEADS, LENGTH = 2, 4, 48
LOWEST = torch.finfo(torch.float64).min


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    use_blocks_of(8, monkeypatch)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def sharded(whole, group, kind):
    """[batch, heads, tokens, dim], spread in one of several ways."""
    if kind == "plain":
        return whole
    cp, batch, length = group.transport.size, len(whole), whole.shape[2]
    chunk = torch.arange(length) * 2 * cp // length
    owners = {
        "zigzag": chunk.minimum(2 * cp - 1 - chunk).repeat(batch),
        "random": torch.randint(cp, (batch * length,), generator=torch.Generator().manual_seed(length)),
        "uneven": (torch.arange(batch * length) ** 2 * (cp - 1) // (batch * length) ** 2),  # the last rank has none
        "by place": chunk % cp,  # the batch is no token axis
    }[kind]
    form = Form.of(whole.shape, (2,) if kind == "by place" else (0, 2), Spread(group, owners))
    return wrap(form.cut(whole), form)


def assert_exact(
    kinds=("zigzag", "zigzag"), lengths=(LENGTH, LENGTH), cp=3, options=None, bias=None, reference=None, **settings
):
    """`bias` makes a score_mod from a trainable table. `reference` is the mask in a form that the dense code takes."""
    shapes = (HEADS, lengths[0], 8), (2, lengths[1], 8), (2, lengths[1], 6), (HEADS, lengths[0], 6)
    *inputs, grad = (random(BATCH, *shape, seed=seed) for seed, shape in enumerate(shapes))

    def results(run):
        leaves = [x.clone().requires_grad_() for x in (*inputs, random(HEADS, 9))]
        out = run(*leaves)
        return [out, *torch.autograd.grad(out, leaves, grad, materialize_grads=True)]

    def play(transport):
        group = ShardGroup(transport, grad.device, BATCH, 0, options=Options(**options or {}))

        def run(q, k, v, table):
            q, k, v = (sharded(x, group, kind) for x, kind in zip((q, k, v), (*kinds, kinds[-1]), strict=False))
            return all_plain(attend(q, k, v, scale=0.4, score_mod=bias and bias(group.use(table)), **settings))

        return results(run)

    plain = settings if reference is None else settings | {"mask": reference}
    expected = results(
        lambda q, k, v, table: dense_attention(q, k, v, scale=0.4, score_mod=bias and bias(table), **plain)
    )
    for found in play_ring(cp, play):
        torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


def relative_bias(table):
    return lambda score, b, h, q, kv: score * (1 + b) + table[h, (kv - q).clamp(-4, 4) + 4]


def padding(length=LENGTH):
    """[batch, 1, 1, keys], with a gap as after a padded prompt."""
    keys = torch.arange(length)
    return torch.stack([(keys < 5) | (keys > 9), keys < length - 7])[:, None, None]


def additive(shown, hidden=LOWEST):
    return torch.zeros(shown.shape, dtype=torch.float64).masked_fill(~shown, hidden)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("kinds", "lengths"),
    [
        (("zigzag", "zigzag"), (48, 48)),
        (("random", "uneven", "zigzag"), (31, 40)),
        (("uneven", "by place"), (40, 31)),
        (("by place", "plain"), (48, 20)),
        (("zigzag", "random"), (48, 5)),
        (("plain", "uneven"), (7, 48)),
        (("random", "zigzag"), (3, 48)),
    ],
)
def test_any_spread(kinds, lengths, causal):
    assert_exact(kinds, lengths, causal=causal)
    assert_exact(kinds, lengths, causal=causal, mask=padding(lengths[1]), bias=relative_bias)


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("kinds", [("zigzag", "zigzag"), slow(("random", "uneven")), slow(("plain", "random"))])
def test_a_mask_mod(name, kinds):
    assert_exact(kinds, mask=MASKS[name](LENGTH))


@pytest.mark.parametrize("name", ["block_diffusion", "window_for_each_head", slow("scattered"), slow("prefix_lm")])
def test_a_block_mask(name):
    mask_mod, heads = MASKS[name](LENGTH), HEADS if "head" in name else None
    assert_exact(mask=create_block_mask(mask_mod, None, heads, LENGTH, LENGTH, "cpu", 16), reference=mask_mod)


def left_padded():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril() & padding().flip(3)


TENSORS = {
    "padding": padding,
    "additive padding": lambda: additive(padding()),
    "a sequence of padding": lambda: additive(padding() & torch.tensor([True, False]).view(2, 1, 1, 1)),
    "queries without keys": left_padded,
    "queries with only -inf": lambda: additive(left_padded(), -torch.inf),
    "queries with only the lowest number": lambda: additive(left_padded()),
    "a bias": lambda: random(HEADS, LENGTH, LENGTH) + additive(left_padded()[0]),
    "query padding": lambda: padding().mT,
    "noise": lambda: random(LENGTH, LENGTH) > 0,
}


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("kinds", [("zigzag", "zigzag"), slow(("plain", "uneven"))])
def test_a_tensor(name, kinds):
    assert_exact(kinds, mask=TENSORS[name]())


@pytest.mark.parametrize(
    "options",
    [
        {"head_parallel": 2, "tile_kv_heads": 1},
        *map(slow, [{"head_parallel": 4}, {"route": "neighbour"}, {"tile_kv_heads": 1}]),
    ],
)
def test_options(options):
    settings = {"kinds": ("random", "uneven"), "lengths": (40, 48), "cp": 4, "options": options}
    assert_exact(**settings)
    assert_exact(**settings, mask=MASKS["window_for_each_head"](LENGTH), bias=relative_bias)


@pytest.mark.parametrize("mask", [padding(), additive(padding()), MASKS["packed_documents"](LENGTH)])
def test_regular_masks_need_no_kernel_that_reads_them(mask, monkeypatch):
    monkeypatch.delattr(masked.Mods, "indices")
    monkeypatch.delattr(tiled, "attend")
    assert_exact(mask=mask)


@pytest.mark.parametrize("kinds", [("zigzag", "zigzag"), slow(("plain", "uneven"))])
def test_a_score_mod_that_lowers_all_of_a_querys_scores(kinds):
    lowered = additive(left_padded())
    assert_exact(kinds, bias=lambda table: lambda x, b, h, q, kv: x + table[h, kv % 9] + lowered[b, 0, q, kv])


@pytest.mark.parametrize("kinds", [("random", "zigzag"), ("plain", "zigzag")])
def test_the_backward_drops_what_the_forward_dropped(kinds):
    """With the identity for V, the output is the weights that were kept."""
    q, k, grad = (random(BATCH, HEADS, LENGTH, LENGTH, seed=seed) for seed in range(3))
    identity, mask = torch.eye(LENGTH, dtype=torch.float64).expand_as(k), MASKS["block_diffusion"](LENGTH)

    def play(transport):
        group, leaves = ShardGroup(transport, q.device, BATCH, 0), [x.clone().requires_grad_() for x in (q, k)]
        operands = (sharded(x, group, kind) for x, kind in zip((*leaves, identity), (*kinds, kinds[1]), strict=True))
        out = all_plain(attend(*operands, mask=mask, scale=0.1, dropout=0.25))
        weights = dense_attention(*leaves, identity, mask, scale=0.1)
        assert 0.72 < out.count_nonzero() / weights.count_nonzero() < 0.78
        found, expected = ([x, *torch.autograd.grad(x, leaves, grad)] for x in (out, weights * (out > 0) / 0.75))
        torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)

    play_ring(2, play)


@pytest.mark.parametrize("is_compiled", [False, slow(True)])
def test_flex_attention(is_compiled):
    function = torch.compile(flex_attention) if is_compiled else flex_attention
    mask_mod = MASKS["packed_documents"](LENGTH)
    blocks = create_block_mask(mask_mod, BATCH, None, LENGTH, LENGTH, "cpu", 16)
    inputs = [random(BATCH, heads, LENGTH, 16, seed=seed) for seed, heads in enumerate([HEADS, 2, 2])]

    def play(transport):
        leaves = [x.clone().requires_grad_() for x in (*inputs, random(HEADS, 9))]
        group, bias = ShardGroup(transport, torch.device("cpu"), BATCH, 0), relative_bias(leaves[3])
        operands = [sharded(x, group, "zigzag") for x in leaves[:3]]
        out = all_plain(function(*operands, bias, blocks, enable_gqa=True) + function(*operands, enable_gqa=True))
        exact = dense_attention(*leaves[:3], mask_mod, score_mod=bias) + dense_attention(*leaves[:3])
        found, expected = ([x, *torch.autograd.grad(x, leaves, inputs[0])] for x in (out, exact))
        torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)
        with pytest.raises(UnsupportedError, match="log-sum-exp"):
            flex_attention(*operands, enable_gqa=True, return_aux=AuxRequest(lse=True))[1].lse.to(torch.half).exp()

    play_ring(1 if is_compiled else 2, play)  # dynamo holds a lock, so its ranks cannot take turns
    with pytest.raises(NotImplementedError, match="backward on CPU"):  # plain tensors go their usual way
        flex_attention(*[inputs[0].clone().requires_grad_()] * 3)
    if is_compiled:
        out = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")(*inputs, enable_gqa=True)
        torch.testing.assert_close(out, dense_attention(*inputs))


@pytest.mark.parametrize("queries", [1, LENGTH])
def test_a_causal_query_that_has_only_the_lowest_number_averages(queries):
    assert_exact(mask=additive(padding().flip(3).expand(-1, -1, queries, -1)), causal=True)


def test_a_mask_mod_may_read_a_sharded_tensor():
    x, doc = random(BATCH, 2, LENGTH, 4), (random(BATCH, LENGTH) > 1).cumsum(1)

    def play(transport):
        group = ShardGroup(transport, x.device, BATCH, 0)
        q, ids = sharded(x, group, "zigzag"), sharded(doc[:, None, :, None], group, "random")[:, 0, :, 0]
        return all_plain(attend(q, q, q, mask=lambda b, h, i, j: ids[b, i] == ids[b][j], scale=0.5))

    exact = dense_attention(x, x, x, (doc[:, :, None] == doc[:, None])[:, None])
    torch.testing.assert_close(play_ring(2, play), [exact] * 2, atol=1e-12, rtol=0)


def test_a_plan_serves_all_layers_until_the_mask_changes(monkeypatch):
    plans, build = [], any_mask.AnyMask.build
    monkeypatch.setattr(any_mask.AnyMask, "build", lambda *args: plans.append(1) or build(*args))
    x = random(1, 2, LENGTH, 4)

    def play(transport):
        doc, window = torch.arange(LENGTH) // 20, 30

        def layer():
            def mask_mod(b, h, q, kv):
                return (doc[q] == doc[kv]) & (q - kv < window)

            q = sharded(x, ShardGroup(transport, x.device, 1, 0), "zigzag")
            out = all_plain(attend(q, q, q, mask=mask_mod, scale=0.5))
            torch.testing.assert_close(out, dense_attention(x, x, x, mask_mod), atol=1e-12, rtol=0)

        layer(), layer()
        doc.data[10:] = 5  # which no version counter sees
        layer(), layer()
        window = 3
        layer(), layer()

    play_ring(2, play)
    assert len(plans) == 2 * 3


def test_ranks_with_different_masks_raise():
    def play(transport):
        q = sharded(random(1, 2, LENGTH, 4), ShardGroup(transport, torch.device("cpu"), 1, 0), "zigzag")
        attend(q, q, q, mask=lambda b, h, i, j: i - j < 5 + transport.rank, scale=1.0)

    with pytest.raises(RingError, match="differ in attention's mask"):
        play_ring(2, play)
