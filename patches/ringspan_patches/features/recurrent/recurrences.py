"""What a layer on the shard calls in the place of its kernels.

Each function takes the kernel that it stands in for, a `Scan`, and the kernel's own arguments. In a trial run, which
looks for the *other* places that mix tokens, there is no scan, and the tokens pass through unmixed.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ringspan_patches.features.recurrent.rules import DeltaRule, Mamba2
from ringspan_patches.features.recurrent.scan import Scan
from ringspan_patches.features.recurrent.spans import Pack, joined, split_into

Kernel = Callable[..., Any]
StandIn = Callable[..., Any]


def by_heads(streams: Sequence[str], weights: Sequence[str] = ()) -> StandIn:
    """A stand-in for any kernel whose heads, or channels, are independent: the ranks trade tokens for heads around it.

    The kernel is then called on one full document at a time, with a share of the heads, and must return one tensor
    that has the shape of the first stream.

    Args:
        streams: The names of its arguments that are [batch, tokens, heads, ...].
        weights: The names of those that are [heads, ...], or None. It must take no other tensor.
    """

    def stand_in(kernel: Kernel, scan: Scan | None, *args: Any, **kwargs: Any) -> Tensor:
        call, names = inspect.signature(kernel).bind(*args, **kwargs), [*streams, *weights]
        call.apply_defaults()
        tensors = {name for name, x in call.arguments.items() if isinstance(x, Tensor)}
        if unlisted := tensors - set(names):
            raise ValueError(f"{kernel.__name__} gets the tensor {min(unlisted)!r}. Add it to `streams` or `weights`.")
        if absent := (set(streams) - tensors) | (set(weights) - call.arguments.keys()):
            raise ValueError(f"by_heads lists {min(absent)!r}, but {kernel.__name__} gets only {sorted(tensors)}.")
        first, *others = given = [call.arguments[name] for name in streams]
        if scan is None:  # the probe's marks must come through all streams
            return first + 0 * sum(x.flatten(2).sum(2).view(*x.shape[:2], *[1] * (first.ndim - 2)) for x in others)

        def on_heads(_: Pack, *operands: Any) -> tuple[Tensor, None]:
            call.arguments.update(zip(names, operands, strict=True))
            return kernel(*call.args, **call.kwargs), None

        return scan.trade(on_heads, given, [call.arguments[name] for name in weights])[0]

    return stand_in


def convolution(
    kernel: Kernel, scan: Scan | None, x: Tensor, weight: Tensor, bias: Tensor | None = None, **rest: Any
) -> Tensor:
    """The stand-in for a causal 1-D convolution. x and the result are [1, channels, local tokens]."""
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


def delta_rule(
    kernel: Kernel, scan: Scan | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **rest: Any
) -> tuple[Tensor, Tensor | None]:
    """The stand-in for the gated delta rule, as in Gated DeltaNet."""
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
    """The stand-in for Mamba-2's chunked scan."""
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
    """The stand-in for Mamba's selective scan.

    x, dt, z and the result are [1, channels, local tokens], and B and C [1, state size, local tokens].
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
STAND_INS: dict[str, StandIn] = {
    "causal_conv1d_fn": convolution,
    "torch_chunk_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "mamba2_chunk_scan": mamba2,
    "mamba2_split_conv1d_scan_combined": decline,
    "mamba_selective_scan": mamba1,
    "mamba_inner_fn": decline,
}
