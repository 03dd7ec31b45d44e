"""What a layer on the shard calls in the place of its kernels.

Each function takes the kernel that it stands in for, a `Scan`, and the kernel's own arguments. In a trial run, which
looks for the *other* places that mix tokens, there is no scan, and the tokens pass through unmixed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ringspan_patches.features.recurrent.rules import DeltaRule, Mamba2
from ringspan_patches.features.recurrent.scan import Scan
from ringspan_patches.features.recurrent.spans import Pack, joined, split_into

Kernel = Callable[..., Any]


def convolution(
    kernel: Kernel, scan: Scan | None, x: Tensor, weight: Tensor, bias: Tensor | None = None, **rest: Any
) -> Tensor:
    """x and the result are [1, channels, local tokens]."""
    if scan is None:
        return x
    halos = scan.halos((weight.shape[-1] - 1) * rest.get("dilation", 1))
    extended = halos.added_to(x.mT)
    outputs = []
    for _, (part,) in split_into(halos.spans.packs([extended], together=True), [extended]):
        # causal_conv1d takes channels that come last in memory only in multiples of 8.
        part = part.mT.clone(memory_format=torch.contiguous_format) if len(weight) % 8 else part.mT
        outputs.append(kernel(part, weight, bias, **rest).mT)
    return halos.dropped_from(joined(outputs)).mT


def dynamic_convolution(
    kernel: Kernel, scan: Scan | None, x: Tensor, weight: Tensor, by_token: Tensor, **rest: Any
) -> Tensor:
    """x is [1, channels, local tokens], and the result its transpose. `by_token` is [1, local tokens, heads, width]."""
    if scan is None:
        return x.mT + 0 * by_token.sum((2, 3))[..., None]  # the probe's marks must come through both
    halos = scan.halos(by_token.shape[3] - 1)
    return halos.dropped_from(kernel(halos.added_to(x.mT).mT, weight, halos.spread(by_token), **rest))


def delta_rule(
    kernel: Kernel, scan: Scan | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **rest: Any
) -> tuple[Tensor, Tensor | None]:
    if scan is None:
        return v, None
    return scan.recur(DeltaRule(kernel, rest), [v, q, k, g, beta], [], bool(rest.get("output_final_state")))


def mamba2(
    kernel: Kernel,
    scan: Scan | None,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **rest: Any,
) -> Tensor | tuple[Tensor, Tensor | None]:
    if scan is None:
        return x
    final_states = bool(rest.get("return_final_states"))
    out, states = scan.recur(Mamba2(kernel, rest), [x, dt, B, C], [A, D, dt_bias], final_states)
    return (_gated(out, z), states) if final_states else _gated(out, z)


def mamba1(
    kernel: Kernel,
    scan: Scan | None,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    **rest: Any,
) -> Tensor | tuple[Tensor, Tensor | None]:
    """x, dt, z and the result are [1, channels, local tokens], and B and C [1, state size, local tokens].

    mamba_ssm gives this kernel's final state no gradient, so that cannot be passed on. But each channel is a head.
    """
    if scan is None:
        return x
    final_states = bool(rest.get("return_last_state"))

    def on_channels(_: Pack, *operands: Any) -> tuple[Tensor, Tensor | None]:
        x, dt, B, C, A, D, delta_bias = operands
        result = kernel(x.mT, dt.mT, A, B.mT, C.mT, D=D, delta_bias=delta_bias, **rest)
        out, state = result if final_states else (result, None)
        return out.mT, state

    out, states = scan.trade(
        on_channels, [x.mT, dt.mT], [A, D, delta_bias], shared=[B.mT, C.mT], final_states=final_states
    )
    return (_gated(out.mT, z), states) if final_states else _gated(out.mT, z)


def _gated(out: Tensor, z: Tensor | None) -> Tensor:
    """A Mamba kernel's last step. It treats each token alone, so the gate need not travel."""
    return out if z is None else out * silu(z)


def decline(*_: Any, **__: Any) -> None:
    """Mamba's all-in-one kernels leave no room for an exchange. None makes the layer go step by step."""


# By the names that the kernels have in transformers' modelling files.
STAND_INS: dict[str, Kernel] = {
    "causal_conv1d_fn": convolution,
    "dynamic_causal_conv1d_fn": dynamic_convolution,
    "torch_chunk_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "mamba2_chunk_scan": mamba2,
    "mamba2_split_conv1d_scan_combined": decline,
    "mamba_selective_scan": mamba1,
    "mamba_inner_fn": decline,
}
