"""GPU code proves itself on the device before its first use.

It calls private functions of libraries that change often, and a changed convention can be silently wrong.
"""

import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from ringspan.kernels.base import Kernel, Scoring
from ringspan.kernels.tiled import TiledKernel
from ringspan.schedule.tiles import Tile, Tiles

_verdicts: dict[str, bool] = {}
_lock = Lock()

# Stages of tiles, as (queries, keys, cut by the lower diagonal, cut by the upper one).
_PROBES = [
    [(256, 256, False, True)],
    [(128, 256, False, False)],
    [(37, 37, False, True), (9, 14, False, True), (1, 70, False, False), (60, 1, False, False)],
    [(150, 159, True, True), (20, 29, True, False), (1, 3, False, False)],
]


def passes(subject: str, device: torch.device, trial: Callable[[], None]) -> bool:
    """Whether `trial` returns. It runs once for each subject and device, and warns if it raises."""
    subject = f"{subject} on {device}"
    with _lock:
        if subject not in _verdicts:
            # A new thread has none of the caller's autocast, grad mode, saved-tensor hooks or dispatch modes.
            with ThreadPoolExecutor(1) as thread:
                error = thread.submit(_run_on, device, trial).exception()
            if isinstance(error, torch.OutOfMemoryError):  # no verdict on the subject
                raise error
            _verdicts[subject] = error is None
            if error:
                warnings.warn(f"ringspan skips {subject}, which failed its self-check: {error!r}", stacklevel=1)
        return _verdicts[subject]


def _run_on(device: torch.device, trial: Callable[[], None]) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        trial()


def require_close(results: Iterable[Tensor], expected: dict[str, Tensor], tolerance: float) -> None:
    for result, (name, exact) in zip(results, expected.items(), strict=True):
        error = float((result - exact).norm() / exact.norm())
        if not error <= tolerance:  # NaN fails too
            raise ArithmeticError(f"{name} is off by {error:.1e}, and rounding explains {tolerance:.1e}")


def agrees_with_tiled(kernel: Kernel[Any], q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    """Forward and backward, for this dtype and these heads: libraries have separate code for each."""
    group, dims, softcap = q.shape[2] // v.shape[2], (q.shape[3], v.shape[3]), bool(scoring.softcap)
    subject = f"the {kernel.name} kernel for {q.dtype} ({dims=}, {group=}, {softcap=})"
    return q.is_meta or passes(subject, q.device, partial(_compare, kernel, q.device, q.dtype, group, dims, softcap))


def _compare(
    kernel: Kernel[Any], device: torch.device, dtype: torch.dtype, group: int, dims: tuple[int, int], softcap: bool
) -> None:
    scoring = Scoring(0.7 * dims[0] ** -0.5, 1.0 if softcap else None)  # not the default, and a cap that bites
    generator = torch.Generator().manual_seed(0)

    def random(rows: int, heads: int, dim: int) -> Tensor:
        return torch.randn(2, rows, heads, dim, generator=generator, device="cpu").to(device, dtype)

    for tiles in map(_lay_out, _PROBES):
        if kernel.covers([tiles]):
            _, queries, _, keys, _, _ = tiles.table[-1].tolist()
            grad, q = random(queries, 2 * group, dims[1]), random(queries, 2 * group, dims[0])
            k, v = random(keys, 2, sum(dims)).split(list(dims), dim=-1)  # side by side, as they arrive
            exact = _attend(TiledKernel(), tiles, scoring, *(x.double() for x in (grad, q, k, v)))
            results = _attend(kernel, tiles, scoring, grad, q, k, v)
            require_close(results.values(), exact, tolerance=max(4 * torch.finfo(dtype).eps, 1e-4))


def _lay_out(probe: list[tuple[int, int, bool, bool]]) -> Tiles:
    tiles, q, k = [], 0, 0
    for queries, keys, cuts_low, cuts_high in probe:
        low, high = k - q - (0 if cuts_low else queries - 1), k - q + keys - (queries if cuts_high else 1)
        tiles.append(Tile(q, q + queries, k, k + keys, low, high))
        q, k = q + queries, k + keys
    return Tiles(torch.tensor(tiles, device="cpu"), block=0)


def _attend(
    kernel: Kernel[Any], tiles: Tiles, scoring: Scoring, grad: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> dict[str, Tensor]:
    """One stage of a ring. The softmax's sum starts above zero, as if other ranks had keys too."""
    calls = list(kernel.calls(tiles, len(q), q.device))
    out, dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float64) for x in (grad, q, k, v))
    total = out.new_full(q.shape[:3], 10)
    for call in calls:
        part, lse = kernel.forward(call, q[:, call.queries], k[:, call.keys], v[:, call.keys], scoring)
        total[:, call.queries] += lse.double().exp()
        out[:, call.queries] += part * lse.double().exp()[..., None]
    out, lse = (out / total[..., None]).to(q.dtype), total.log().to(torch.promote_types(q.dtype, torch.float32))
    for call in calls:
        rows, keys = (slice(None), call.queries), (slice(None), call.keys)
        shares = kernel.backward(call, grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], scoring)
        for gradient, at, share in zip((dq, dk, dv), (rows, keys, keys), shares, strict=True):
            gradient[at] += share
    return {"the output": out, "the softmax's sum": total, "dQ": dq, "dK": dk, "dV": dv}
