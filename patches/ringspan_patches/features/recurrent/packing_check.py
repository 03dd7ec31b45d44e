"""A numerical check of whether a recurrent kernel keeps packed documents apart.

transformers sends a call to a hub kernel, to an installed package or to plain torch. Some of those honour `cu_seqlens`
or `seq_idx`, some ignore it and some raise, all behind one signature. So two short documents run once packed and once
separately, and the outputs and gradients must agree. A kernel that fails gets one call for each document, which is
slower and gives the same result. No message between ranks depends on the verdict, so each rank has its own.
"""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.torch_version import TorchVersion

from ringspan.kernels.base import at_least_fp32
from ringspan.kernels.self_check import error_in_isolation, require_close
from ringspan.nn.randomness import undoing_draws
from ringspan_patches.features.recurrent.spans import Pack, Spans, split_into

# From a rule, a pack and normally distributed inputs to the kernel's results, with tokens or documents along axis 1.
Trial = Callable[..., Sequence[Tensor]]

_LENGTHS = 75, 60  # the boundary lies inside a chunk, and each document crosses the edge of a chunk of 64
_TOLERANCE = 0.05  # relative. Kernels multiply in bf16, and a leaked state is off by more than 0.3.
_verdicts: dict[Hashable, bool] = {}


def keeps_documents_apart(rule: Any, trial: Trial, streams: Sequence[Tensor]) -> bool:
    """Whether `rule`'s kernel, as it is dispatched now, may get packed documents with inputs like `streams`.

    Only the first call for a kernel, device, dtypes, head sizes and settings runs `trial` and waits for the device.
    """
    device, hub_layers = streams[0].device, _active_hub_layers()
    if hub_layers is None or device.type == "meta" or torch.compiler.is_exporting():
        return False
    fewest_heads = min(x.shape[2] for x in streams)
    inputs = tuple(((2 * x.shape[2] // fewest_heads, *x.shape[3:]), x.dtype) for x in streams)  # two groups of heads
    settings = _settings(rule.keywords)
    key = rule.kernel, getattr(rule.kernel, "forward", None), hub_layers, device, inputs, repr(settings)
    if key not in _verdicts:
        compare = partial(_compare, partial(trial, replace(rule, keywords=settings)), inputs, device)
        with undoing_draws(device):  # the context says which hub layers are active
            _verdicts[key] = error_in_isolation(device, partial(copy_context().run, compare)) is None
    return _verdicts[key]


def delta_rule_trial(rule: Any, pack: Pack, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    """Run a delta rule that forgets slowly. Each document has an initial state of its own, and returns a final one."""
    q, k = normalize(q, dim=3), normalize(k, dim=3)
    first_v, first_k = (x[0, pack.cu_seqlens[:-1]].to(at_least_fp32(v.dtype)) for x in (v, k))
    states = 0.3 * first_k[:, :1, :, None] * first_v[:, :, None]
    operands = v, q, k, -0.01 * g.sigmoid(), 0.1 * beta.sigmoid()
    out, states = rule.run(pack, *operands, initial_state=states, output_final_state=True)
    return [out, states[None]]


def state_space_trial(rule: Any, pack: Pack, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> list[Tensor]:
    """Run a selective state-space scan that forgets slowly, with no skip connection to hide a leaked state."""
    zeros = x.new_zeros(x.shape[2], dtype=at_least_fp32(x.dtype))
    return [rule.run(pack, x, dt.sigmoid(), B, C, zeros - 0.005, zeros, zeros)[0]]


def _compare(trial: Trial, inputs: Sequence[tuple[tuple[int, ...], torch.dtype]], device: torch.device) -> None:
    def results_and_gradients(packs: Sequence[Pack]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def random(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

        streams = [random((1, sum(_LENGTHS), *shape), dtype).requires_grad_() for shape, dtype in inputs]
        by_pack = (trial(pack, *part) for pack, part in split_into(packs, streams))
        results = [torch.cat(parts, dim=1) for parts in zip(*by_pack, strict=True)]
        grads = torch.autograd.grad(results, streams, [random(x.shape, x.dtype) for x in results])
        return [x.detach().float() for x in (*results, *grads)]

    packed = results_and_gradients([Pack(_LENGTHS, device)])
    separate = results_and_gradients(Spans(_LENGTHS, device).one_by_one())
    require_close(packed, {f"result {i}": x for i, x in enumerate(separate)}, _TOLERANCE)


def _settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that configure a kernel. Tensors and other integers describe the batch, and change at each step."""
    return {
        name: value
        for name, value in keywords.items()
        if name in ("chunk_size", "dt_limit") or isinstance(value, bool | str)
    }


def _active_hub_layers() -> tuple[Hashable, ...] | None:
    """The forwards to which the `kernels` package now sends the running layer's functions, or None if that is unknown.

    transformers swaps them at `train()` and `eval()`. Early versions of the package replace a function's own `forward`.
    """
    package: Any = sys.modules.get("kernels")
    if not hasattr(package, "use_kernelized_func"):
        return ()
    if active := getattr(sys.modules[package.use_kernelized_func.__module__], "_ACTIVE_KERNEL_FUNCS", None):
        return tuple(forward for _, forward in (active.get() or {}).values())
    return () if TorchVersion(package.__version__) < "0.19" else None
