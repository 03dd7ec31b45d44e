"""Research code, as functions that edit a model. Some return a further term of the loss, as a function of the model."""

import math
from types import MethodType

import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAverageMinMaxObserver
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, apply_rotary_pos_emb, repeat_kv

from tests.support.models import tiny_model

EDITS = {}
SEVERAL = "a_subclassed_mlp", "steering_through_a_hook", "a_mean_over_tokens", "sdpa_with_the_models_mask"


def edited(*names):
    model = tiny_model(attention="sdpa")
    for name in names:
        EDITS[name](model)
    return model


def edit(function):
    EDITS[function.__name__] = function
    return function


class Around(nn.Module):
    """`change(self, x)` runs on the result of a module, and `before(self, x)` on its input."""

    def __init__(self, inner, change=None, before=None, **parts):
        super().__init__()
        self.inner, self.change, self.before = inner, change, before
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, *args, **kwargs):
        x = self.inner(self.before(self, x) if self.before else x, *args, **kwargs)
        return self.change(self, x) if self.change else x


def wrap_layer(model, change=None, **parts):
    model.model.layers[0] = Around(model.model.layers[0], change, **parts)


def wrap_mlp(model, change=None, **parts):
    layer = model.model.layers[1]
    layer.mlp = Around(layer.mlp, change, **parts)


def weight(*shape, scale=1.0):
    return nn.Parameter(scale * torch.randn(*shape))


# Positions and lengths


@edit
def a_vector_at_the_last_token(model):
    def add(self, x):
        x = x.clone()
        x[:, -1] += self.vector
        x[:, 7] = x[:, 7] - self.vector
        return x

    wrap_layer(model, add, vector=weight(32))


@edit
def a_table_of_positions_that_starts_at_zero(model):
    wrap_layer(model, lambda self, x: x + self.table[: x.shape[1]], table=weight(64, 32, scale=0))


@edit
def a_low_rank_edit_of_chosen_tokens(model):
    def change(self, x):
        chosen = torch.tensor([0, 3, x.shape[1] - 2], device=x.device)
        return x.index_add(1, chosen, x[:, chosen] @ self.down @ self.up)

    wrap_layer(model, change, down=weight(32, 2), up=weight(2, 32, scale=0))


@edit
def queries_scaled_by_the_length(model):
    attention = model.model.layers[0].self_attn
    attention.q_proj = Around(attention.q_proj, lambda _, q: q * math.log(q.shape[1]) / 3)


@edit
def a_token_shift(model):
    wrap_mlp(model, before=lambda _, x: (x + F.pad(x, (0, 0, 1, -1))) / 2)


@edit
def a_convolution(model):
    def convolve(self, x):
        return x + self.conv(x.transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)

    wrap_mlp(model, before=convolve, conv=nn.Conv1d(32, 32, 4, padding=3, groups=32))


@edit
def a_mean_over_tokens(model):
    wrap_mlp(model, lambda _, x: x - x.mean(1, keepdim=True))


@edit
def a_batch_norm(model):
    wrap_mlp(model, before=lambda self, x: self.norm(x.flatten(0, 1)).view_as(x), norm=nn.BatchNorm1d(32))


@edit
def mixing_rows(model):
    wrap_mlp(model, before=lambda _, x: x + x.flip(0))


@edit
def a_timestep_for_each_sequence(model):
    wrap_layer(
        model,
        lambda self, x: x * (1 + self.times(torch.arange(len(x), device=x.device))[:, None]),
        times=nn.Embedding(8, 32),
    )


# Kept tensors and statistics


@edit
def a_router_that_keeps_its_probabilities(model):
    def route(self, x):
        self.probabilities = self.router(x).softmax(-1)
        return x * self.probabilities[..., :1]

    wrap_mlp(model, route, router=nn.Linear(32, 4))
    return lambda model: model.model.layers[1].mlp.probabilities.mean((0, 1)).square().sum()


@edit
def a_running_maximum(model):
    def scale(self, x):
        self.statistics["top"] = max(self.statistics.get("top", 0), x.detach().abs().max().item())
        return x / self.statistics["top"]

    wrap_mlp(model, scale, statistics={})


@edit
def a_quantizer_with_one_scale(model):
    quantizer = FakeQuantize(MovingAverageMinMaxObserver, quant_min=0, quant_max=15)
    model.model.embed_tokens = Embedded(model.model.embed_tokens, quantizer)


class Embedded(nn.Module):
    """Rounding must see the very same numbers as in one process, so it comes first."""

    def __init__(self, table, after):
        super().__init__()
        self.table, self.after = table, after

    def forward(self, ids):
        return self.after(self.table(ids))


@edit
def counts_of_tokens_for_each_expert(model):
    def balance(self, x):
        choice = x[..., :4].argmax(-1)
        self.counts = torch.bincount(choice.flatten(), minlength=4)
        return x / self.counts[choice][..., None]

    wrap_mlp(model, balance)


# Hooks


@edit
def steering_through_a_hook(model):
    model.model.layers[0].direction = weight(32)
    model.model.layers[0].register_forward_hook(
        lambda layer, _, x: x + layer.direction * x[:, :1].norm(dim=-1, keepdim=True)
    )


@edit
def a_sparse_autoencoder_through_a_hook(model):
    model.encoder, layer = nn.Linear(32, 64), model.model.layers[0]
    layer.mlp.down_proj.register_forward_hook(lambda module, _, x: setattr(module, "seen", x))
    return lambda model: model.encoder(model.model.layers[0].mlp.down_proj.seen).relu().mean(1).square().mean()


@edit
def a_hook_on_the_keys(model):
    model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda _, __, k: k - k.mean(1, keepdim=True))


@edit
def a_backward_hook_that_clamps(model):
    model.model.layers[1].mlp.register_full_backward_hook(lambda _, grads, __: (grads[0].clamp(-1e-3, 1e-3),))


# Draws


@edit
def drop_path(model):
    wrap_mlp(model, lambda _, x: x * x.new_empty(len(x), 1, 1).uniform_(0.5, 1.5))


@edit
def layer_drop(model):
    class Sometimes(Around):
        def forward(self, x, *args, **kwargs):
            return self.inner(x, *args, **kwargs) * torch.rand(()) if torch.rand(()) < 0.999 else x

    model.model.layers[0] = Sometimes(model.model.layers[0])


# Subclasses, and attention of one's own


@edit
def a_subclassed_mlp(model):
    class Squared(LlamaMLP):
        def forward(self, x):
            return self.down_proj(F.relu(self.gate_proj(x)).square() * self.up_proj(x))

    model.model.layers[0].mlp.__class__ = Squared


@edit
def a_replaced_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = MethodType(lambda self, x: type(self).forward(self, x.roll(1, 1)), mlp)


class OwnAttention(LlamaAttention):
    def forward(self, hidden_states, position_embeddings, attention_mask=None, **_):
        rows, length, _ = hidden_states.shape
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (each(hidden_states).view(rows, length, -1, self.head_dim).transpose(1, 2) for each in projections)
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        out = self.attend(q, repeat_kv(k, 2), repeat_kv(v, 2), attention_mask)
        return self.o_proj(out.transpose(1, 2).reshape(rows, length, -1)), None


def with_attention(model, attend):
    for layer in model.model.layers:
        layer.self_attn.__class__, layer.self_attn.attend = OwnAttention, attend


@edit
def sdpa_with_the_models_mask(model):
    def attend(q, k, v, mask):
        mask = None if mask is None else mask[:, :, :, : k.shape[2]]
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)

    with_attention(model, attend)


@edit
def sdpa_that_ignores_the_mask(model):
    with_attention(model, lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2))


@edit
def attention_by_matmul(model):
    def attend(q, k, v, _):
        future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT / 3).masked_fill(future, -torch.inf).softmax(-1) @ v

    with_attention(model, attend)


@edit
def mixture_of_depths(model):
    class Routed(Around):
        def forward(self, x, position_embeddings, **_):
            gates, chosen = self.router(x)[..., 0].topk(x.shape[1] // 2, dim=1)
            chosen, order = chosen.sort(1)
            index = chosen[..., None].expand(-1, -1, x.shape[2])
            rows = torch.arange(len(x), device=x.device)[:, None]
            angles = tuple(each.expand(len(x), -1, -1)[rows, chosen] for each in position_embeddings)
            out = self.inner(x.gather(1, index), position_embeddings=angles)
            return x.scatter_add(1, index, out * gates.gather(1, order).sigmoid()[..., None])

    model.model.layers[1] = Routed(model.model.layers[1], router=nn.Linear(32, 1))
