"""CPU bodies for flash-linear-attention, causal_conv1d and mamba_ssm, as strict as the real ones.

Each has the real function's parameters, as far as they matter here, and runs transformers' torch code span by span.
"""

import sys
from types import SimpleNamespace

import torch
from transformers.integrations import hub_kernels

from ringspan.cli.check.recurrent import torch_code


def _span_by_span(reference, lengths, *streams, dim=1):
    parts = zip(*(x.split(lengths, dim) for x in streams), strict=True)
    return torch.cat([reference(*part) for part in parts], dim)


def _lengths(seq_idx, batch, tokens):
    if seq_idx is None:
        return [tokens]
    assert seq_idx.dtype == torch.int32 and seq_idx.shape == (batch, tokens) and seq_idx.is_contiguous()
    assert seq_idx[0, 0] == 0 and (seq_idx.diff() >= 0).all()
    return seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()


def _check_channels_last(x):
    if x.stride(1) == 1 and x.stride(2) > 1:
        assert x.shape[1] % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0


def _convolution(reference, calls):
    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, activation=None):
        calls.append(seq_idx)
        channels_last = x.stride(1) == 1 and x.stride(2) > 1
        assert channels_last or (x.stride(2) == 1 and seq_idx is None)
        assert initial_states is None and len(weight) == x.shape[1] and 2 <= weight.shape[1] <= 4
        _check_channels_last(x)
        lengths = _lengths(seq_idx, len(x), x.shape[2])
        out = _span_by_span(lambda x: reference(x, weight, bias, activation=activation), lengths, x, dim=2)
        if channels_last and out.requires_grad:
            out.register_hook(_check_channels_last)
        return out

    return causal_conv1d_fn


def _delta_rule(reference, calls):
    def chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=False,
        cu_seqlens=None,
        cu_seqlens_cpu=None,
    ):
        calls.append(cu_seqlens)
        assert len(q) == 1 and q.shape == k.shape and v.shape[2] % q.shape[2] == 0 and k.shape[3] <= 256
        lengths = [q.shape[1]]
        if cu_seqlens is not None:
            assert cu_seqlens.dtype == torch.int64 and cu_seqlens[0] == 0
            assert cu_seqlens_cpu is not None and cu_seqlens_cpu.equal(cu_seqlens), "the host would wait"
            lengths = cu_seqlens.diff().tolist()
        assert min(lengths) > 0
        starts = [None] * len(lengths)
        if initial_state is not None:
            assert initial_state.shape == (len(lengths), v.shape[2], k.shape[3], v.shape[3])
            assert initial_state.dtype == torch.float32
            starts = initial_state.split(1)

        settings = {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel, "output_final_state": True}
        spans = zip(starts, *(x.split(lengths, 1) for x in (q, k, v, g, beta)), strict=True)
        outputs, states = zip(*(reference(*x, initial_state=start, **settings) for start, *x in spans), strict=True)
        return torch.cat(outputs, 1), torch.cat(states) if output_final_state else None

    return chunk_gated_delta_rule


def _kimi_delta_rule(reference, calls):
    function = _delta_rule(reference, calls)
    function.__name__ = "chunk_kda"
    return function


def _mamba2(reference, calls):
    def mamba_chunk_scan_combined(
        x,
        dt,
        A,
        B,
        C,
        chunk_size,
        D=None,
        dt_bias=None,
        seq_idx=None,
        dt_softplus=False,
        dt_limit=(0.0, torch.inf),
        return_final_states=False,
    ):
        calls.append(seq_idx)
        assert dt.shape == x.shape[:3] and A.shape == x.shape[2:3] and x.shape[2] % B.shape[2] == 0
        settings = {"dt_softplus": dt_softplus, "dt_limit": dt_limit, "return_final_states": True}
        spans = zip(*(each.split(_lengths(seq_idx, *x.shape[:2]), 1) for each in (x, dt, B, C)), strict=True)
        results = [reference(x, dt, A, B, C, chunk_size, D, dt_bias, **settings) for x, dt, B, C in spans]
        out = torch.cat([out for out, _ in results], 1).to(x.dtype)
        return (out, results[-1][1]) if return_final_states else out  # only the last span's

    return mamba_chunk_scan_combined


def _mamba1(reference, calls):
    def selective_scan_fn(
        u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False
    ):
        calls.append(None)
        assert u.shape == delta.shape and B.shape == C.shape == (len(u), A.shape[1], u.shape[2])
        assert len(A) == u.shape[1] and delta_bias.stride() == (1,) and u.dtype == delta.dtype == B.dtype
        out, state = reference(u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state=True)
        return (out, state.detach()) if return_last_state else out

    return selective_scan_fn


# By their names in transformers: the package, the module inside it, and what makes the stand-in.
KERNELS = {
    "causal_conv1d_fn": ("causal_conv1d", "", _convolution),
    "torch_chunk_gated_delta_rule": ("fla", "ops.gated_delta_rule", _delta_rule),
    "chunk_kimi_delta_attention": ("fla", "ops.kda", _kimi_delta_rule),
    "mamba2_chunk_scan": ("mamba_ssm", "ops.triton.ssd_combined", _mamba2),
    "mamba_selective_scan": ("mamba_ssm", "ops.selective_scan_interface", _mamba1),
}


def stand_in(name, kernel, calls):
    """The package's function. It adds the boundaries of each call, or None, to `calls`."""
    return KERNELS[name][2](torch_code(kernel), calls)


def with_package(name, kernel, function, monkeypatch, device="cpu"):
    """The kernel as transformers would have made it, had it found `function` in a package that runs on `device`."""
    package, path, _ = KERNELS[name]
    module = SimpleNamespace(**{function.__name__: function})
    for part in reversed(path.split(".") if path else []):
        module = SimpleNamespace(**{part: module})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, package, module)
        patch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {package: (device,)}, raising=False)
        return hub_kernels.use_kernel_func_from_hub_with_fallback(function.__name__, package)(torch_code(kernel))
