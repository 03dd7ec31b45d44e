"""CPU bodies for flash-linear-attention, causal_conv1d and mamba_ssm, as strict as the real ones.

Each has the real function's parameters, as far as they matter here, and runs transformers' torch code span by span.
"""

import inspect
import sys
from types import SimpleNamespace

import torch
from transformers.integrations import hub_kernels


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
        q, k, v, g, beta, initial_state=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None
    ):
        calls.append(cu_seqlens)
        assert initial_state is None and q.shape[2] == k.shape[2] and v.shape[2] % q.shape[2] == 0
        lengths = [q.shape[1]]
        if cu_seqlens is not None:
            assert len(q) == 1 and cu_seqlens.dtype == torch.int64 and cu_seqlens[0] == 0
            assert cu_seqlens_cpu is not None and cu_seqlens_cpu.equal(cu_seqlens), "the host would wait"
            lengths = cu_seqlens.diff().tolist()

        def one_span(*streams):
            return reference(*streams, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0]

        return _span_by_span(one_span, lengths, q, k, v, g, beta), None

    return chunk_gated_delta_rule


def _mamba2(reference, calls):
    def mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D=None, dt_bias=None, seq_idx=None, dt_softplus=False, dt_limit=(0.0, torch.inf)
    ):
        calls.append(seq_idx)
        assert dt.shape == x.shape[:3] and A.shape == x.shape[2:3] and x.shape[2] % B.shape[2] == 0

        def one_span(x, dt, B, C):
            return reference(x, dt, A, B, C, chunk_size, D, dt_bias, dt_softplus=dt_softplus, dt_limit=dt_limit)

        return _span_by_span(one_span, _lengths(seq_idx, *x.shape[:2]), x, dt, B, C)

    return mamba_chunk_scan_combined


# By their names in transformers: the package, the module inside it, and what makes the stand-in.
KERNELS = {
    "causal_conv1d_fn": ("causal_conv1d", "", _convolution),
    "torch_chunk_gated_delta_rule": ("fla", "ops.gated_delta_rule", _delta_rule),
    "mamba2_chunk_scan": ("mamba_ssm", "ops.triton.ssd_combined", _mamba2),
}


def torch_code(kernel):
    """What is inside the wrappers of ringspan, the `kernels` package and transformers."""
    kernel = inspect.unwrap(kernel)
    if isinstance(kernel, torch.nn.Module):
        kernel = inspect.getclosurevars(type(kernel).forward).nonlocals["func"]
    return inspect.unwrap(kernel)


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
