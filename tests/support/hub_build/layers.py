"""The layers of five repositories, under their names there. Each replaces only the forward of transformers' own.

As the real ones do, they read raw memory: a tensor that has none is an error, and no dispatch mode sees inside.
"""

import inspect
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from transformers.models.bamba import modeling_bamba
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.support import hub_kernels, recurrent_stand_in


def _admit(name, *tensors):
    hub_kernels.calls[name].append(tensors[0].shape)
    for x in tensors:
        assert type(x) in (torch.Tensor, nn.Parameter), f"{name} cannot read the memory of a {type(x).__name__}"
        assert x.is_cuda and x.untyped_storage().nbytes(), f"{name} needs memory on a GPU"
        assert x.dtype in (torch.float32, torch.float16, torch.bfloat16), f"{name} has no code for {x.dtype}"
        assert x.numel(), f"{name} cannot launch an empty grid"


class _Kernel(torch.autograd.Function):
    """`body`, computed in fp32. With `overwrites`, the backward writes its result over the incoming gradient."""

    @staticmethod
    def forward(ctx, name, body, overwrites, *tensors):
        _admit(name, *tensors)
        ctx.name, ctx.body, ctx.overwrites = name, body, overwrites
        ctx.save_for_backward(*tensors)
        with _disable_current_modes(), torch.autocast("cuda", enabled=False):
            return body(*(x.float() for x in tensors)).to(tensors[0].dtype).contiguous()

    @staticmethod
    def backward(ctx, grad):
        leaves = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        _admit(f"{ctx.name}'s backward", grad, *leaves)
        with _disable_current_modes(), torch.enable_grad(), torch.autocast("cuda", enabled=False):
            first, *others = torch.autograd.grad(ctx.body(*(x.float() for x in leaves)), leaves, grad.float())
            if ctx.overwrites:
                first = grad.contiguous().data.copy_(first)
        return None, None, None, first, *others


def _normed(x, weight, eps):
    return weight * x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


# kernels-community/liger-kernels


class LigerRMSNorm(nn.Module):
    def forward(self, hidden_states):
        return _Kernel.apply("RMSNorm", partial(_normed, eps=self.variance_epsilon), True, hidden_states, self.weight)


# kernels-community/activation


def _activation(function):
    class Activation(nn.Module):
        def forward(self, x):
            return _Kernel.apply("activation", function, False, x)

    return Activation


Silu, Gelu = _activation(functional.silu), _activation(functional.gelu)
GeluTanh = NewGELU = FastGELU = _activation(partial(functional.gelu, approximate="tanh"))
QuickGELU = _activation(lambda x: x * (1.702 * x).sigmoid())


# kernels-community/rotary


def _rotated(x, cos, sin):
    half = x.shape[-1] // 2
    (first, second), cos, sin = x.split(half, -1), cos[..., :half], sin[..., :half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class apply_rotary_transformers(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        tables = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return tuple(_Kernel.apply("RoPE", _rotated, False, x, *tables) for x in (q, k))


# kernels-community/fla and kernels-community/mamba-ssm, around the stand-ins for those packages


class FusedRMSNormGated(nn.Module):
    def forward(self, hidden_states, gate=None):
        def gated(x, gate, weight):
            return _normed(x, weight, self.variance_epsilon) * getattr(functional, self.activation)(gate)

        return _Kernel.apply("gated norm", gated, False, hidden_states, gate, self.weight)


def _package(file, name):
    return recurrent_stand_in.stand_in(name, getattr(file, name), [])


class chunk_gated_delta_rule(nn.Module):
    def forward(
        self,
        query,
        key,
        value,
        g,
        beta,
        chunk_size=64,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=False,
        **kwargs,
    ):
        _admit("delta rule", value, query, key, g, beta)
        edges = kwargs.get("cu_seq_lens_q", kwargs.get("cu_seqlens"))
        boundaries = [] if edges is None else [edges.cpu(), kwargs.get("cu_seqlens_cpu")]
        settings = initial_state, output_final_state, use_qk_l2norm_in_kernel, *boundaries
        return _package(modeling_qwen3_5, "torch_chunk_gated_delta_rule")(query, key, value, g, beta, *settings)


class causal_conv1d_fn(nn.Module):
    def forward(self, hidden_states, weight, bias=None, activation=None, dilation=1, **kwargs):
        _admit("convolution", hidden_states, weight)
        convolve = _package(modeling_bamba, "causal_conv1d_fn")
        return convolve(hidden_states, weight, bias, kwargs.get("seq_idx"), activation=activation)


class mamba_chunk_scan_combined(nn.Module):
    def forward(
        self,
        hidden_states,
        dt,
        A,
        B,
        C,
        chunk_size,
        D=None,
        dt_bias=None,
        initial_states=None,
        dt_softplus=False,
        dt_limit=(0.0, torch.inf),
        return_final_states=False,
        **kwargs,
    ):
        _admit("Mamba-2", hidden_states, dt, A, B, C)
        assert initial_states is None
        settings = chunk_size, D, dt_bias, kwargs.get("seq_idx"), dt_softplus, dt_limit, return_final_states
        return _package(modeling_bamba, "mamba2_chunk_scan")(hidden_states, dt, A, B, C, *settings)


def _unwanted(file, name):
    """For a kernel that no layer on the shard may reach: one for decoding, or one that is a whole Mamba layer."""

    def forward(self, *args, **kwargs):
        raise AssertionError(f"{name} ran on the shard")

    forward.__signature__ = inspect.signature(type(inspect.unwrap(getattr(file, name))).forward)  # `kernels` insists
    return type(name, (nn.Module,), {"forward": forward})


mamba_split_conv1d_scan_combined = _unwanted(modeling_bamba, "mamba2_split_conv1d_scan_combined")
selective_state_update = _unwanted(modeling_bamba, "mamba2_selective_state_update")
causal_conv1d_update = _unwanted(modeling_bamba, "causal_conv1d_update")
recurrent_gated_delta_rule = _unwanted(modeling_qwen3_5, "torch_recurrent_gated_delta_rule")


class Qwen3_5GatedDeltaNet(nn.Module):
    """It looks up none of the functions in transformers' modelling file."""

    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        _admit("whole delta net", hidden_states)
        convolve = _package(modeling_bamba, "causal_conv1d_fn")
        mixed = convolve(self.in_proj_qkv(hidden_states).mT, self.conv1d.weight[:, 0], activation=self.activation).mT
        q, k, v = mixed.split([self.key_dim, self.key_dim, self.value_dim], -1)
        q, k = (x.unflatten(2, (self.num_k_heads, -1)) for x in (q, k))
        v, gate = (x.unflatten(2, (self.num_v_heads, -1)) for x in (v, self.in_proj_z(hidden_states)))
        decay = -self.A_log.exp() * functional.softplus(self.in_proj_a(hidden_states) + self.dt_bias)
        recur = recurrent_stand_in.torch_code(modeling_qwen3_5.torch_chunk_gated_delta_rule)
        out, _ = recur(q, k, v, decay, self.in_proj_b(hidden_states).sigmoid(), use_qk_l2norm_in_kernel=True)
        return self.out_proj(self.norm(out, gate).flatten(2))
