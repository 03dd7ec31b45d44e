"""What research code does inside a decoder, where no result becomes plain for having few numbers for each token."""

import copy
import io
import warnings

import numpy as np  # noqa: F401  (for the expressions)
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ringspan import PerformanceWarning, UnsupportedError
from ringspan.comm.in_process import play_ring
from ringspan.sharded import ShardedTensor, Spread, all_plain
from tests.sharded.test_sharded import LENGTH, STAYS_LOCAL, V, check, wave
from tests.support.breadth import cases
from tests.support.sharded import assert_acts_whole, shard

sdpa = F.scaled_dot_product_attention
LAYOUTS = {"one row": (1, (0, 0)), "an idle rank": (2, (4, 1)), "runs": (3, (3, 3))}  # rows, and seeds of the owners


class Rounded(torch.autograd.Function):
    """A straight-through estimator that clips, in the style with `setup_context`."""

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx, grad):
        x, rounded = ctx.saved_tensors
        grad = grad.clone()
        grad[(x - rounded).abs() > 0.4] = 0
        return grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Added(torch.autograd.Function):
    """It leaves it to autograd to sum a gradient to its input's shape."""

    @staticmethod
    def forward(ctx, x, y):
        return x + y

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def heads(x, count=2):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def repeat_kv(x):
    rows, count, length, width = x.shape
    return x[:, :, None].expand(rows, count, 2, length, width).reshape(rows, 2 * count, length, width)


def through_merged_heads(x, w):
    """Heads go among the rows and back, as for `bmm`."""
    merged = heads(x).reshape(-1, LENGTH, V // 2).softmax(-1)
    return merged.view(len(x), 2, LENGTH, -1).transpose(1, 2).reshape(x.shape) @ w


def complex_rope(x):
    angles = torch.polar(torch.ones(LENGTH, V // 2).double(), wave([LENGTH, V // 2]))
    return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:2], -1, 2)) * angles).flatten(2)


def experts(x, w):
    flat = x.view(-1, V)
    gates, chosen = (flat @ w[:, :3]).softmax(-1).topk(2)
    out, of_each_expert = torch.zeros_like(flat), F.one_hot(chosen, 4).permute(2, 1, 0)
    for expert, mask in enumerate(of_each_expert):
        place, token = torch.where(mask)
        out.index_add_(0, token, (flat[token] @ w.roll(expert, 0)) * gates[token, place, None])
    return out.view_as(x)


def experts_by_mask(x, w):
    out, chosen = torch.zeros_like(x), x[..., :3].argmax(-1)
    for expert in range(3):
        out[chosen == expert] += x[chosen == expert] @ w.roll(expert, 0)
    return out


def experts_by_sorting(x, w):
    order = x[..., :3].topk(2).indices.flatten().argsort(stable=True)
    results = x.flatten(0, 1)[order // 2] @ w
    return results[order.argsort()].view(-1, 2, V).sum(1).view_as(x)


def top_tokens(x):
    return x[..., 0].topk(4, dim=1).indices[..., None].expand(-1, -1, V)


def batch_norm(x, w, training):
    mean, variance = w[2].detach().clone(), w[3].detach().abs()
    return F.batch_norm(x, mean, variance, w[0], w[1], training, 0.3), mean, variance


def moving_average(x, t):
    module = nn.Module()
    module.register_buffer("mean", torch.zeros(V).double())
    module.register_buffer("last", x.detach().clone())
    with torch.no_grad():
        module.mean.mul_(0.9).add_(x.mean((0, 1)), alpha=0.1)
        module.last.lerp_(t, 0.1)
    return list(copy.deepcopy(module).float().state_dict().values())


def penalty(function, x):
    (grad,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
    return grad.square()


def gradient_of_a_leaf(leaf, x):
    for _ in range(2):
        (leaf * x.detach()).sin().sum().backward()
    return leaf.grad


def checkpointed(function, x, w, reentrant):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    checkpoint(function, x, w, use_reentrant=reentrant).sin().sum().backward()
    return x.grad, w.grad


def in_inference_mode(x):
    with torch.inference_mode():
        y = x * wave([LENGTH, 1])
        y[:, 1:] += y[:, :-1].clone()
        y = y.relu_().transpose(1, 2).cumsum(-1) - y.mean()
    return y.clone(), x * wave([LENGTH, 1]).requires_grad_()


def multi_head(query, key, w, **options):
    layer = nn.MultiheadAttention(V, 2, bias=False, batch_first=True, device="meta")
    weights = {"in_proj_weight": torch.cat([w, w.T, w.flip(0)]) / 5, "out_proj.weight": w}
    return torch.func.functional_call(layer, weights, (query, key, key), options)


def saved_and_loaded(x):
    torch.save({"x": x.detach().cpu()}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["x"]


def written_into_zeros(x):
    out = x.new_zeros(x.shape)
    out[:, 1:] = x[:, :-1]
    out[..., :2] += x[..., 2:4]
    return out.index_add_(1, torch.tensor([0, 0]), x[:, 2:4]) * x


def seeded():
    return torch.Generator().manual_seed(3)


# The names are those of `STAYS_LOCAL`.
IN_A_LAYER = """
Rounded.apply(x) * t, Reversed.apply(x).sin(), Added.apply(x, t)
DoubledInPlace.apply(x * 1), x + (x.sign() - x).detach()
checkpointed(lambda x, w: (x.roll(1, 1) @ w).cumsum(1) - x.mean(1, True), x, w, reentrant=True)
checkpointed(lambda x, w: (x.roll(1, 1) @ w).cumsum(1) - x.mean(1, True), x, w, reentrant=False)
gradient_of_a_leaf(torch.zeros_like(x, requires_grad=True), x), gradient_of_a_leaf(t.mT.detach().requires_grad_(), x.mT)
penalty(lambda x: F.conv1d(x.mT, w[..., None].repeat(1, 1, 2)).cumsum(-1).softmax(-1) * x.std() * x.amax(), x)
moving_average(x, t), in_inference_mode(x), copy.deepcopy([x.detach(), t.detach()])
complex_rope(x), torch.complex(x, t).exp().imag
torch.fft.irfft(torch.fft.rfft(x, dim=1), LENGTH, 1), torch.fft.fft(x).abs()
F.embedding(x.argmax(-1), w, padding_idx=3), F.one_hot(x.argmax(-1))
w[x.topk(2).indices], w.index_select(0, x[0].argmax(-1))
x.roll(1, 1) + x, x.roll((1, -2), (1, 2)), x + F.pad(x, (0, 0, 1, -1)), F.pad(x, (-1, 2, -2, 1), value=3), x.flip(0, 1)
x.diff(dim=1), x.diff(2, 1, prepend=t[:, :2]), x - torch.cat([x[:, :1], x[:, :-1]], 1), torch.cat([x[:, :0], t], 1)
F.pad(x.mT, (2, 1), "reflect"), F.pad(x.mT, (2, 0), "circular")
F.pad(x, (1, 1, 2, 0), "replicate"), x.tril(), x.mT.triu(-3)
F.conv1d(x.mT, w[:, None, :4], w[0], padding=3, groups=V)[..., :LENGTH].mT + x
F.conv1d(x[0].T, w.view(5, V, 4), stride=2)
F.conv1d(x.mT, w[:3].view(1, V, 3), padding="same", dilation=2), F.conv1d(x.view(-1, 4, 5), w[:2, :12].reshape(2, 4, 3))
F.avg_pool1d(x.mT, 2), F.avg_pool1d(x.mT, 3, 1, 1)
F.max_pool1d(x.mT, 3, 2, 1), F.max_pool1d(x.mT, 2, 3), x.unfold(2, 4, 2)
x[:, 1:], x.unsqueeze_(2).transpose_(1, 3).mul_(2), (z := t[:, 2:]).unsqueeze_(0).squeeze_().add_(1), z, t
x.unfold(1, 3, 2), x.unfold(1, 2, 1).mean(-1), x.add_(1)
x.cumsum(1), x.cummax(1), x.logcumsumexp(1), x.sort(1), x.topk(3, 1)
x.max(1), x.argmin(1, True), x.median(1), t.cumsum_(1)
x.var(1), x.std((0, 1), correction=0), torch.var_mean(x, 1, keepdim=True), x.std(), x.var(0, False), x.var(-1, False)
x.amax(1), x.round().amin((1, 2)), x.round().max(), x.detach().aminmax()
x[:, :6].unflatten(1, (3, 2)).amax(2), (x > 2).any(1)
x.norm(dim=1), x.norm(1, (0, 1)), torch.linalg.vector_norm(x, torch.inf, 1), (x * 0).norm(), F.normalize(x, dim=1)
x.logsumexp(1), x.softmax(1)
F.log_softmax(x.masked_fill(x < -1.5, -torch.inf), 1, dtype=torch.float32), x.view(-1).softmax(0)
batch_norm(x.mT, w, True), batch_norm(x.view(-1, V), w, True), batch_norm(x.mT, w, False)
F.group_norm(x.mT, 4, w[0], w[1]), F.group_norm(x.view(-1, V), 2)
x[:, :6].unflatten(1, (3, 2)).mean(2), x - x.mean(0), x + t[0], x[:, :, None, 0] - t[:, None, :, 1]
x.repeat(1, 1, 2), x.tile(2, 1), x.repeat(2, 1, 1, 1)
heads(x).repeat_interleave(2, 1), x.repeat_interleave(c[0] % 3, dim=1)
repeat_kv(heads(x)).transpose(1, 2).flatten(2) @ w.repeat(2, 1), through_merged_heads(x, w)
F.grouped_mm(x.view(-1, V).float(), w.float().expand(2, V, V).cumsum(0), offs=torch.tensor([3, c.numel()]).int())
experts(x, w), experts_by_mask(x, w), experts_by_sorting(x, w)
x.gather(1, top_tokens(t)), x.scatter(1, top_tokens(t), t[:, :4]), x.scatter_add(1, top_tokens(t) // 2, t[:, 3:])
x.take_along_dim(top_tokens(t)[..., :1], 1), x.gather(1, top_tokens(t).clone()), t.scatter_(1, top_tokens(x), 2.0), t
heads(x).gather(2, heads(t)[..., :1].argsort(2).expand(-1, -1, -1, V // 2)), wave(x.shape).gather(2, x.argsort())
x.index_add(1, c[0, :3] % 2, t[:, :3], alpha=2)
x.index_copy(1, torch.tensor([4, 0]), t[:, :2]), x.index_fill(1, c[0] % 2, 3)
x.index_add(2, c[0], t[..., :LENGTH]), x.index_put((c[0] * 0, c[0] % 3), t[0], True)
x[t[..., 0] > 0], x[:, t[0, :, 0].argsort()]
x.masked_scatter(m[..., None].expand_as(x), t.view(-1, V)), torch.tensor([x.equal(t), x.allclose(x + 1e-12)])
F.cosine_similarity(x, w[0], dim=-1), torch.cdist(x, w[None]), x.sum(1, keepdims=True), F.adaptive_avg_pool1d(x.mT, 1)
torch.hstack([x, t]), torch.vstack([x, t]), torch.cat([w.new_empty(0), x], 1), x[:, np.array([1, 2])], x[:, np.int64(2)]
w.new_zeros(4, V).index_add_(0, x.argmax(-1).flatten() % 4, t.view(-1, V))
F.glu(x), F.prelu(x, w[0, :1]), torch.bucketize(x, w[0].detach().sort().values)
F.softshrink(x), F.rrelu(x), F.threshold(x, 0, 2)
torch.fake_quantize_per_tensor_affine(x.float(), torch.tensor([0.1]), torch.tensor([0], dtype=torch.int32), -8, 7)
torch.fake_quantize_per_channel_affine(x.float(), torch.full([V], 0.1), torch.zeros(V, dtype=torch.int32), 2, -8, 7)
x.mT @ t, torch.einsum("bth,btg->bhg", x, t)
torch.einsum("bth,bhg->btg", x, x.mT @ t), w @ x.mT, torch.einsum("bth,hg", x, w)
sdpa(heads(x), heads(w[None, :5]), heads(w[None, 5:10]))
sdpa(heads(x, 4), heads(w[None, :, :10]), heads(w[None]), enable_gqa=True)
sdpa(heads(w[None, :3]), heads(x), heads(t), m[:, None, None]), sdpa(heads(x[:, -1:]), heads(x), heads(t))
sdpa(heads(x), heads(t), heads(t), is_causal=True), sdpa(x[:, 2:], t, t, is_causal=True), sdpa(x, t, t, m[:, None])
sdpa(*(z.unflatten(-1, (4, 5)) for z in (x, t, t)), is_causal=True)
F.dropout1d(x.mT, 0.5), F.dropout1d(x, 0.5), F.dropout2d(heads(x), 0.5), F.dropout(x, 0.0), torch.rand(3)
""".strip().splitlines()

# Only keys and values may be gathered.
ATTENTION = """
(heads(x) @ heads(t).mT / 3 + wave([LENGTH, LENGTH])).softmax(-1) @ heads(t)
torch.einsum("bhqk,bhkd->bqhd", torch.einsum("bhkd,bhqd->bhqk", heads(t), heads(x)), heads(t))
torch.baddbmm(w[:LENGTH, :LENGTH], x, t.mT, alpha=0.5).tril().bmm(t)
torch.bmm(heads(x.tile(2)).flatten(0, 1), heads(t.tile(2)).flatten(0, 1).mT)
sdpa(heads(x), heads(t), heads(t), w[:LENGTH, :LENGTH]), sdpa(heads(x), heads(t), heads(t), x[:, None, :, :LENGTH])
""".strip().splitlines()

GATHERED = """
saved_and_loaded(x), written_into_zeros(x), Added.apply(x, w[0])
Added.apply(x, wave(x.shape) * w[0]), Added.apply(x, t.flip(0).diagonal(0, 1, 2)[..., None])
multi_head(x, t, w), multi_head(x, x, w, need_weights=False, key_padding_mask=m.cumsum(1) > 4)
multi_head(x, w.expand(len(x), V, V), w, need_weights=False), multi_head(w.expand(len(x), V, V), x, w)
torch.empty_like(x).normal_(generator=seeded()), torch.bernoulli(x.detach().sigmoid(), generator=seeded())
x.view(-1, V).exp().multinomial(2, generator=seeded()), nn.init.uniform_(x.detach().mT.clone(), generator=seeded())
torch.ops.aten.mul_.Tensor(x, t), x, torch.atleast_2d(z := t * 1).add_(1), z
torch.batch_norm(x, None, None, None, None, True, 0.1, 0.1, False)
""".strip().splitlines()


def in_turns(expressions):
    quick = [(each, list(LAYOUTS)[number % len(LAYOUTS)]) for number, each in enumerate(expressions)]
    return pytest.mark.parametrize(("expression", "layout"), cases(expressions, LAYOUTS, quick=quick))


def check_in_a_layer(expression, layout):
    check(expression, *LAYOUTS[layout], few=0, names=globals())


@pytest.mark.filterwarnings("error::ringspan.PerformanceWarning")
@in_turns(IN_A_LAYER)
def test_research_code_stays_local(expression, layout):
    check_in_a_layer(expression, layout)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::ringspan.PerformanceWarning")
@pytest.mark.parametrize("expression", STAYS_LOCAL)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_losses_do_stays_local_too(expression, layout):
    check_in_a_layer(expression, layout)


@in_turns(ATTENTION)
def test_attention_gathers_only_keys_and_values(expression, layout):
    with pytest.warns(PerformanceWarning, match="a product|scaled_dot_product_attention") as caught:
        check_in_a_layer(expression, layout)
    assert not [each for each in caught if f"{LENGTH}, {LENGTH}]" in str(each.message)]


@pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")
@in_turns(GATHERED)
def test_what_gathers_is_exact(expression, layout):
    check_in_a_layer(expression, layout)


@pytest.mark.filterwarnings("error::ringspan.PerformanceWarning")
@pytest.mark.parametrize(
    "expression",
    [
        "x @ w, x.mT @ x, torch.addmm(w[0], x[0], w), F.conv1d(x.mT, w[..., None]), F.prelu(x.mT, w[0])",
        "x.var(1), (x @ w).softmax(1), (x @ w).sum(1), (x @ w).norm(dim=1), torch.cat([x, x @ w], 1)",
        "sdpa(x, w[None], w[None]), sdpa(w[None], x, x), F.batch_norm((x @ w).mT, None, None, training=True)",
    ],
)
def test_autocast_chooses_the_same_dtypes(expression):
    def run(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return eval(expression, globals() | {"x": x.float(), "w": w.float()})

    x, w = torch.randn(2, LENGTH, V, generator=seeded()), torch.randn(V, V, generator=seeded()).T / V**0.5
    assert_acts_whole(run, [x.bfloat16(), w.bfloat16()], [4], few=0)


def on_a_ring(function, seed=4, whole=None):
    """With this seed, the last of the three ranks has no token."""
    whole = wave([2, 40, V]) if whole is None else whole
    return play_ring(3, lambda transport: function(shard(whole, transport, seed, few=0)))


@pytest.mark.filterwarnings("error::ringspan.PerformanceWarning")
@pytest.mark.parametrize(
    "draw",
    [
        "torch.randn_like(x)",
        "torch.randint_like(x, 9)",
        "torch.bernoulli(x + 0.5)",
        "x.uniform_()",
        "nn.init.normal_(x)",
        "torch.normal(x, 1.0)",
        "F.dropout(x + 1, 0.5, inplace=True)",
        "F.gumbel_softmax(x)",
        "(x + 1).view(-1, V).multinomial(V).double()",
        "sdpa(x, wave([1, 30, V]), wave([1, 30, V]), dropout_p=0.5)",
    ],
)
def test_each_rank_draws_for_its_own_tokens(draw):
    def play(x):
        drawn = eval(draw, globals() | {"x": x})
        return drawn.full_tensor(), torch.get_rng_state()

    before = torch.get_rng_state()
    (drawn, state), *others = on_a_ring(play, whole=torch.zeros(2, 40, V, dtype=torch.float64))
    assert len(drawn.view(80, V).unique(dim=0)) == 80
    assert all(theirs.equal(state) for _, theirs in others) and not state.equal(before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_repeats_the_draws(reentrant):
    def play(x):
        x = (x.abs() + 1).requires_grad_()
        dropped = checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=reentrant)
        dropped.sum().backward()
        return torch.equal(x.grad != 0, dropped != 0)

    assert on_a_ring(play) == [True] * 3


def test_a_gathered_result_is_sharded_again():
    with pytest.warns(PerformanceWarning):
        assert on_a_ring(lambda x: type(x.renorm(2, 1, 1.0))) == [ShardedTensor] * 3


@pytest.mark.parametrize(
    ("expression", "most"),
    [
        ("x.roll(1, 1) + x", 4),
        ("F.pad(x, (0, 0, 1, -1)) + x", 4),
        ("F.conv1d(x.mT, wave([V, V, 4]), padding=3)[..., :40].mT + x", 6),
    ],
)
def test_only_the_edges_travel(monkeypatch, expression, most):
    sent, move = [], Spread._move

    def counting(self, to, part):
        sent.append(int((to.owners[self.mine] != self.ring.transport.rank).sum()))
        return move(self, to, part)

    monkeypatch.setattr(Spread, "_move", counting)
    monkeypatch.delattr(Spread, "_gather")
    assert all(on_a_ring(lambda x: eval(expression, globals() | {"x": x}).form.spread is x.form.spread, seed=3))
    assert 0 < sum(sent) <= most + 2


def test_einops():
    einops = pytest.importorskip("einops")
    expression = """
    (einops.rearrange(einops.rearrange(x, "b t (h d) -> (b h) t d", h=2).cumsum(-1), "(b h) t d -> b t (h d)", h=2) @ w,
    einops.reduce(x, "b t d -> b d", "max"), einops.repeat(x, "b t d -> b r t d", r=2),
    einops.einsum(x, w, "b t d, d e -> b t e"), einops.rearrange(x, "b t (h d) -> t b h d", h=2))
    """
    with warnings.catch_warnings(action="error", category=PerformanceWarning):
        check(expression.strip(), rows=2, few=0, names={"einops": einops})


@pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")
def test_printing():
    assert on_a_ring(lambda x: f"{x} {x[0, 1, 2]:.2f}") == [f"{(x := wave([2, 40, V]))} {x[0, 1, 2]:.2f}"] * 3


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("F.embedding(x.argmax(-1) + 1, wave([V, 2]))", IndexError, "index out of range"),
        ("F.one_hot(x.argmax(-1), V - 1)", RuntimeError, "smaller than num_classes"),
        ("x.scatter(2, x.argsort() + 1, 0.0)", RuntimeError, "out of bounds"),
        ("x.view(-1, V).multinomial(1)", RuntimeError, "probability"),
        ("((y := x.requires_grad_().sigmoid()).data.round_(), y.sum().backward())", RuntimeError, "inplace operation"),
        (
            "checkpoint(lambda x: x.sigmoid().data.round_(), x.requires_grad_(), use_reentrant=False)",
            UnsupportedError,
            "activation checkpointing",
        ),
        ("torch.func.jvp(torch.sin, (x,), (x,))", UnsupportedError, "forward-mode"),
        ("all_plain(x.unfold(1, 2, 2).zero_())", UnsupportedError, "clone"),
    ],
)
@pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")
def test_a_fault_is_an_error_on_all_ranks(expression, error, message):
    def play(x):
        with pytest.raises(error, match=message):
            eval(expression, globals() | {"x": x, "all_plain": all_plain})
        return True

    assert on_a_ring(play) == [True] * 3
