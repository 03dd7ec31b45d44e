"""Sharded tensors against plain ones: values, gradients, and that the usual spellings gather nothing large."""

import copy
import random
import warnings

import pytest
import torch
import torch.utils.checkpoint

from ringspan import PerformanceWarning, RingError, UnsupportedError
from ringspan.comm.in_process import play_ring
from ringspan.sharded import ShardedTensor, Spread
from tests.support.sharded import FEW, assert_acts_whole, shard

LENGTH, V = 7, 20
F, deepcopy, checkpoint = torch.nn.functional, copy.deepcopy, torch.utils.checkpoint.checkpoint  # for the expressions


class Doubled(torch.autograd.Function):
    """Like ZeRO-3's linear layer, it works on whatever it is given."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return 2 * x.matmul(w.t())

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return 2 * grad.matmul(w), 2 * grad.reshape(-1, V).t().matmul(x.reshape(-1, V))


class Passed(torch.autograd.Function):
    """Like FSDP's hook for the backward."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class HalfFrozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[..., : V // 2] = 0
        return grad


def reentrant_gradient(x, w):
    x = x.detach().requires_grad_()
    checkpoint(lambda x: HalfFrozen.apply(x @ w.detach()), x, use_reentrant=True).backward(x.detach())
    return x.grad


def in_chunks(x):
    """A backward for each chunk of one view."""
    x = x.detach().requires_grad_()
    for chunk in x[:, :-1].chunk(3, 1):
        chunk.logsumexp(-1).sum().backward()
    return x.grad


# x and t are sharded, w is a weight [V, V], y are labels with some -100, c the same without, and m is a mask.
STAYS_LOCAL = """
F.cross_entropy(x[..., :-1, :].contiguous().view(-1, V), y[..., 1:].contiguous().view(-1))
F.cross_entropy(x[:, :-1].transpose(1, 2), y[:, 1:], reduction="none", label_smoothing=0.1)
F.cross_entropy(x.permute(0, 2, 1), y, weight=w[0].detach().abs(), label_smoothing=0.2)
F.cross_entropy(x.flatten(0, 1).float(), t.softmax(-1).flatten(0, 1).float(), reduction="sum")
F.cross_entropy(x.flatten(0, 1), t.argmax(-1).flatten(), ignore_index=3), F.cross_entropy(x.mT, t.softmax(-1).mT)
torch.nn.CrossEntropyLoss()(x[m], c[m]), F.nll_loss(x.log_softmax(-1).reshape(-1, V), y.reshape(-1), reduction="sum")
F.kl_div(F.log_softmax(x / 2, dim=-1), F.softmax(t / 2, dim=-1), reduction="batchmean")
(F.kl_div(x.log_softmax(2), t.log_softmax(2), log_target=True, reduction="none").sum(-1) * m).sum()
F.mse_loss(x[:, 1:], t[:, :-1].detach()), F.smooth_l1_loss(x, t), F.binary_cross_entropy_with_logits(x, t.sigmoid())
(x / w[0, 0].exp()).log_softmax(-1).gather(-1, c[..., None]).squeeze(-1), x.gather(2, c[:, 1:, None])
torch.take_along_dim(x, c[..., None], dim=2), torch.logsumexp(x, dim=-1), x.argmax(dim=-1), x.max(-1), x.amin(2)
x.topk(3), x.topk(k=9, dim=-1).values, x.gather(-1, t.topk(9).indices), x.sort(descending=True)[0].cumsum(-1)
x.flatten(0, 1)[torch.arange(c.numel()), c.flatten()], x[torch.arange(len(x)), c[:, 0] % LENGTH]
x[torch.arange(len(x))[:, None], torch.arange(LENGTH), c], x[..., [3, 5]], x[:, :, c[0]], x[:, -1], x[0, 2:5, 1]
x.masked_fill(~m[..., None], 0), torch.where(m[..., None], x, t)
x * m.unsqueeze(-1).expand_as(x), -(x.softmax(-1) * t).sum(-1)
(x * m[..., None]).sum(1) / m.sum(1, keepdim=True), x.mean(), x.sum((0, 1)), x.pow(2).mean(dim=(1, 2), keepdim=True)
x.norm(), x.norm(dim=-1), x.detach().max(), x.isnan().any(), (x > -9).all(), x.std(-1), F.normalize(x, dim=-1)
F.linear(x, w, w[0]), x @ w.T, x @ w[0]
F.linear(x, w[:1]), torch.einsum("bsh,vh->bsv", x, w), F.cosine_similarity(x, t, dim=-1)
F.gelu(F.layer_norm(x, [V], w[0], w[1])), torch.addmm(w[0], x.view(-1, V), w), torch.einsum("...h,...g->hg", x, t)
x.to(torch.bfloat16).double(), x.to(t.device, t.dtype), w.type_as(x), x.detach()
x.data, 1 - x, 2 / (2 + x**2), torch.zeros_like(x)
torch.cat([x[:, 1:], t[:, :-1]], dim=-1), torch.cat([x, t], 1)
torch.stack([x, t]).mean(0), F.pad(x, (1, 0, 0, 3), value=-100)
x.chunk(2, dim=1), x.split([2, 5], 1), x.chunk(len(x))[-1], x.unbind(0)
x.narrow(1, 2, 3), x.roll(-1, 1), x.flip(1), x.select(-1, 2)
x.transpose(0, 1).reshape(-1, V), x.view(len(x), LENGTH, 4, 5).softmax(-1).flatten(2)
x.unsqueeze(2).expand(-1, -1, 3, -1), x[:, ::2]
x.div_(2), x[:, :-1].mul_(w[0]), x[..., 0].zero_(), x.masked_fill_(m[..., None], 1), F.relu(x, inplace=True), x
(view := x[:, 1:]), x.view(-1, V), x.clone(), x.add_(t), view.sub_(1), x.detach()[:, 0].add_(0), x
x.__setitem__((..., 0), -1.0), x.__setitem__((..., [1, 2]), 0), x
x.__setitem__(m, 2), x.__setitem__((slice(None), 1), w[1]), x
torch.zeros_like(x).scatter_(-1, c[..., None], 0.9) * x, F.dropout(x, 0.5, training=False)
x.new_zeros(3), len(x), x.size(-1)
Doubled.apply(x, w).logsumexp(-1)
Passed.apply(x) * x, checkpoint(lambda x: F.linear(x, w).sum(-1), x, use_reentrant=False)
torch.autograd.grad(x.logsumexp(-1).sum(), x, create_graph=True)[0].square().sum()
x.register_hook(lambda g: g * 3) and x.exp()
F.kl_div(*(torch.masked_select(z, m[..., None].expand_as(z)).view(-1, V).softmax(-1) for z in (x, t)), reduction="sum")
x.masked_select(m[..., None]).view(-1, V), x[m[..., None].expand_as(x)].sum()
x[m & False].sum(), x.view(-1).abs().mean()
F.mse_loss(x.flatten(), t.view(-1)), (x.view(-1) * wave([x.numel()])).view(len(x), -1).view(-1, 4, 5)
x.view(-1).mul_(2), x
F.cross_entropy(torch.cat([x, t]).reshape(-1, V), y.repeat(2, 1).view(-1))
F.cross_entropy(torch.cat([x, t]).mT, y.repeat(2, 1))
(z := torch.stack([x, t], 1)).view(-1, V).add_(1), z
F.cross_entropy(torch.stack([x.mT, t.mT], -1), torch.stack([y, c], -1))
x.__setitem__(m, x[m] / 2), x.__setitem__((..., c[0, :1]), x[..., c[0, :1]] - 2), x.__setitem__(x < t, 3), x
x.__setitem__((torch.arange(len(x))[:, None], torch.arange(LENGTH), c), t.sum(-1)), x
x.__setitem__((0, slice(2, 4)), w[:2]), x
torch.distributions.Categorical(logits=x).log_prob(c), torch.distributions.Categorical(logits=x).entropy()
x.gather(1, (c[:, :1, None] % LENGTH).expand(-1, 1, V)), torch.bmm(t[..., 0].softmax(-1)[:, None], x), x.mean(1, True)
torch.bmm(x, w.expand(len(x), -1, -1)), x @ w[None]
x * w[0].expand_as(x), x + w[1].expand(x.shape), x * w[0, :1].expand(x.shape)
F.cosine_embedding_loss(x.view(-1, V), t.view(-1, V), torch.ones(c.numel()))
setattr(x, "data", x.data.clamp(-1, 1)), x * 2
(z := x.mT / 2), z.contiguous().zero_(), (u := (x.mT + 1).mT), u.contiguous()[..., 0].zero_()
reentrant_gradient(x, w)
torch.autograd.grad(checkpoint(lambda x: HalfFrozen.apply(x @ w).sin(), x, use_reentrant=False), [x], t.detach())
in_chunks(x), x.clone().detach_(), torch.autograd.grad(x.sum(), [t, x], materialize_grads=True)
""".strip().splitlines()

GATHERS = """
x[x > 0]
torch.tensor(x.tolist()), deepcopy(x.detach()), torch.from_numpy(x.detach().numpy())
x @ t.mT
x.renorm_(2, 1, 1.0), x
x.__setitem__(x > 0, x[x > 0] * 2), x
x.detach().diagonal(0, 1, 2).sum(), x.div_(2)
torch.add(w[0].detach(), t.detach(), out=x.detach()), x.detach()
w.new_zeros(x.shape).copy_(x)
x.diagonal(0, 1, 2) * 2
F.interpolate(x.mT, scale_factor=2)
""".strip().splitlines()


def check(expression, rows, seeds=(0, 1), few=FEW, names=None):
    generator = torch.Generator().manual_seed(rows)
    x, t = torch.randn(2, rows, LENGTH, V, dtype=torch.float64, generator=generator)
    w, c = (
        torch.randn(V, V, dtype=torch.float64, generator=generator),
        torch.randint(V, (rows, LENGTH), generator=generator),
    )
    m = torch.rand(rows, LENGTH, generator=generator) < 0.7
    names = globals() | (names or {}) | {"c": c, "m": m, "y": c.masked_fill(~m, -100)}
    assert_acts_whole(lambda x, t, w: eval(expression, names | {"x": x, "t": t, "w": w}), [x, t, w], seeds, few=few)


@pytest.mark.filterwarnings("error:.*cannot run on a rank's own tokens")
@pytest.mark.parametrize("expression", STAYS_LOCAL)
@pytest.mark.parametrize(("rows", "seeds"), [(1, (0, 0)), (2, (4, 1))])
def test_the_usual_spellings_stay_local(expression, rows, seeds):
    check(expression, rows, seeds)


@pytest.mark.parametrize("expression", GATHERS)
def test_anything_else_gathers_and_says_where(expression):
    with pytest.warns(PerformanceWarning, match=r"\w+ \(<string>, line 1\) cannot run on a rank's own tokens"):
        check(expression, rows=2)


def random_step(rng, x):
    """An expression of `x` that fits its shape. Some are local, some gather, and some edit it in place."""
    axis, other = (rng.randrange(-x.ndim, x.ndim) for _ in range(2)) if x.ndim else (0, 0)
    size, before = x.shape[axis] if x.ndim else 1, ":, " * (axis % max(1, x.ndim))
    start = rng.randrange(size)
    picks = [rng.randrange(size) for _ in range(rng.randint(1, 5))]
    only_the_axis = [size if each == axis % x.ndim else 1 for each in range(x.ndim)]
    steps = [
        "x * 0.7",
        "x.tanh()",
        "x + x.flip(0)",
        "x.contiguous()",
        "x.clone()",
        f"x.unsqueeze({axis})",
        "x.mul_(1.5)",
        "x - x.mean()",
    ]
    steps += [
        *(f"x[{before}{entry}]" for entry in (f"{start}:", ":-1" if size > 1 else ":", "::2", start, picks, "None")),
        *(f"x.{name}({axis})" for name in ("softmax", "log_softmax", "cumsum", "sum", "mean", "logsumexp", "squeeze")),
        f"x.transpose({axis}, {other})",
        f"x.flatten(*{sorted(each % max(1, x.ndim) for each in (axis, other))})",
        f"x.reshape(-1, {size})",
        f"x.sum({axis}, keepdim=True) * x",
        f"x * wave({[each if rng.random() < 0.5 else 1 for each in x.shape]}) * scale",
        f"x[{before}wave([{size}]) > -0.9]",
        f"x.gather({axis}, wave({list(x.shape)}).argsort({axis}))",
        f"torch.cat([x, x.sin()], {axis})",
        f"torch.cat([wave({list(x.shape)}), x], {axis})",
        f"torch.stack([x, x.roll(1, {other})], {axis})",
        f"F.linear(x, wave([{rng.choice([2, 9])}, {x.shape[-1] if x.ndim else 1}]) * scale)",
        f"(x[{before}{start}:].add_(scale), x)[1]",
        *(f"x.{name}({axis})" for name in ("amax", "logcumsumexp")),
        f"x.{rng.choice(['max', 'cummax', 'sort'])}({axis}).values",
        f"x.var({axis}, correction=0, keepdim={rng.random() < 0.5})",
        f"x.norm(dim={axis}, keepdim=True) + x",
        f"x.repeat({[rng.choice([1, 1, 2]) for _ in x.shape]})",
        f"x.repeat_interleave(2, {axis})",
        f"F.pad(x, {[*[0, 0] * (x.ndim - 1 - axis % max(1, x.ndim)), rng.randint(0, 2), -min(start, 1)]})",
        f"x.diff(dim={axis}, prepend=x.narrow({axis}, 0, 1).cos())",
        f"x.unfold({axis}, {rng.randint(1, min(size, 3))}, {rng.randint(1, 2)}).clone()",
        f"x.index_add({axis}, torch.tensor({picks}), x.index_select({axis}, torch.tensor({picks[::-1]})).sin())",
        f"x.scatter_add({axis}, wave({only_the_axis}).argsort({axis}).expand(x.shape) // 2, x.cos())",
        f"x.unflatten({axis}, ({2 - size % 2}, -1))",
        f"x * x[{before}{start}:{start + 1}]",
        "(x @ x.mT).tanh() @ x" if x.ndim > 1 else "x @ x",
        "x.mT @ x.cos() / 9" if x.ndim > 1 else "x @ x",
        "F.scaled_dot_product_attention(x, x.cos(), x, is_causal=True)" if x.ndim > 1 else "x",
        f"F.conv1d(x, wave([{x.shape[-2]}, {x.shape[-2]}, 3]) * scale / 9, padding=2, stride={rng.randint(1, 2)})"
        if x.ndim in (2, 3)
        else "x",
    ]
    return rng.choice(steps) if x.ndim else "x.view(1)"


def wave(shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).view(shape).mul(1.7).sin()


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 4000), marks=pytest.mark.slow)], ids=str)
@pytest.mark.filterwarnings("ignore:.*cannot run on a rank's own tokens")
def test_random_chains_of_operations(seeds):
    refused = 0
    for seed in seeds:
        rng = random.Random(seed)
        x = wave([rng.choice([1, 2, 3]), rng.choice([2, 5, 6]), rng.choice([3, 6, 18, 20])])
        scale, chain, last = torch.tensor(0.9, dtype=torch.float64), [], x.clone()
        for _ in range(rng.randint(1, 7)):
            chain.append(random_step(rng, last) if last.numel() < 5000 else "x")
            last = eval(chain[-1], globals() | {"x": last, "scale": scale})

        def run(x, scale, chain=chain):
            values = [x]
            for step in chain:
                values.append(eval(step, globals() | {"x": values[-1], "scale": scale}))
            return values

        try:
            assert_acts_whole(run, [x, scale], [seed], cp=rng.choice([2, 3, 4]), few=FEW * (seed % 3 == 0))
        except Exception as error:
            # Plain torch refuses to edit a tensor that the backward needs, and we to edit one with a gathered view.
            assert "by an inplace operation" in str(error) or "a gathered view" in str(error), f"seed {seed}: {chain}"
            refused += 1
    assert refused < 0.1 * len(seeds)


def on_two_ranks(function):
    whole = wave([2, LENGTH, V]).requires_grad_()
    return play_ring(2, lambda transport: function(shard(whole, transport), transport.rank))


def test_only_small_results_are_gathered(monkeypatch):
    widths, gather = [], Spread._gather
    monkeypatch.setattr(
        Spread, "_gather", lambda self, part: widths.append(part.shape[1:].numel()) or gather(self, part)
    )

    def kinds(x, _):
        results = (
            x.log_softmax(-1),
            x[:, :-1],
            x.topk(FEW + 1).values,
            x.topk(FEW).values,
            x.argmax(-1),
            x[:, -1] * 1,
            x.sum(),
            torch.einsum("bth,hv->bvt", x, wave([V, 2])),
        )
        return [isinstance(each, ShardedTensor) for each in results]

    assert on_two_ranks(kinds) == [[True] * 3 + [False] * 5] * 2
    assert sorted(set(widths)) == [1, 2, FEW, V]  # V only for each row's last token


@pytest.mark.parametrize("others_go_on_to", [lambda x, loss: loss.backward(), lambda x, loss: x.sum()])
def test_a_gather_on_one_rank_is_an_error_on_all(others_go_on_to):
    def play(x, rank):
        loss = x.logsumexp(-1).mean()
        with (
            pytest.raises(RingError, match="only some ranks read a sharded tensor") as error,
            warnings.catch_warnings(action="ignore"),
        ):
            print(x) if rank == 0 else others_go_on_to(x, loss)
        return str(error.value)

    assert on_two_ranks(play)[0].startswith(f"__repr__ ({__file__}, line")


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("F.cross_entropy(x.flatten(0, 1), torch.arange(14) + 7)", IndexError, "Target 20 is out of bounds"),
        ("x.gather(-1, torch.arange(14).view(2, 7, 1) + 7)", RuntimeError, "index 20 is out of bounds"),
        ("x[:, [1, 7]]", IndexError, "index 7 is out of bounds"),
        ("x + torch.ones(2, 6, 20)", RuntimeError, "size|shape"),
        ("x.data_ptr()", UnsupportedError, "full_tensor"),
        ("x.diagonal(0, 1, 2).zero_(), x + 1", UnsupportedError, "gathered view"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot run on a rank's own tokens")
def test_a_fault_on_one_ranks_tokens_is_an_error_on_all(expression, error, message):
    def play(x, _):
        with pytest.raises(error, match=message):
            eval(expression, globals() | {"x": x})
        return True

    assert on_two_ranks(play) == [True, True]
