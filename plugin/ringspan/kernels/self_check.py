"""GPU kernels, and kernels from other packages, are checked numerically on the device before their first use.

They call functions of libraries that change often, and a changed convention can be silently wrong.
"""

import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan.errors import PerformanceWarning
from ringspan.kernels.base import Call, Kernel, Mods, Scoring, at_least_fp32
from ringspan.kernels.sparse import NO_KEY, GatheredKernel
from ringspan.kernels.tiled import TiledKernel
from ringspan.schedule.tiles import Tile, Tiles
from ringspan.schedule.traced import TracedMod

_verdicts: dict[str, bool] = {}
_lock = Lock()


class _TileShape(NamedTuple):
    queries: int
    keys: int
    cuts_low: bool = False
    cuts_high: bool = False


# Each probe is the tiles of one ring step: causal, full, packed documents, and windows.
_PROBES = [
    [_TileShape(256, 256, cuts_high=True)],
    [_TileShape(131, 300)],
    [_TileShape(37, 37, cuts_high=True), _TileShape(9, 14, cuts_high=True), _TileShape(1, 70), _TileShape(60, 1)],
    [_TileShape(150, 159, cuts_low=True, cuts_high=True), _TileShape(20, 29, cuts_low=True), _TileShape(1, 3)],
    [_TileShape(45, 30, cuts_low=True)],
]


def passes(subject: str, device: torch.device, trial: Callable[[], None]) -> bool:
    """Whether `trial` returns. It runs once for each subject and device, and warns if it raises."""
    subject = f"{subject} on {device}"
    with _lock:
        if subject not in _verdicts:
            error = error_in_isolation(device, trial)
            _verdicts[subject] = error is None
            if error:
                warnings.warn(
                    f"ringspan skips {subject}, which failed its self-check: {error!r}",
                    PerformanceWarning,
                    stacklevel=1,
                )
        return _verdicts[subject]


def error_in_isolation(device: torch.device, trial: Callable[[], None]) -> BaseException | None:
    """Run `trial` without the caller's autocast, grad mode, saved-tensor hooks or dispatch modes, and return its error.

    Running out of memory says nothing about the code under trial, so that is raised.
    """

    def run() -> None:
        # The caller may be autograd's own thread for this device, in a recompute. A backward must not wait for that.
        with (
            torch.cuda.device(device if device.type == "cuda" else -1),
            torch.autograd.set_multithreading_enabled(False),
        ):
            trial()

    with ThreadPoolExecutor(1) as thread:  # all of those settings are local to a thread
        error = thread.submit(run).exception()
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    return error


def require_close(results: Iterable[Tensor], expected: dict[str, Tensor], tolerance: float) -> None:
    for result, (name, exact) in zip(results, expected.items(), strict=True):
        error = float((result - exact).norm() / exact.norm())
        if not error <= tolerance:  # NaN fails too
            raise ArithmeticError(f"{name} is off by {error:.1e}, and rounding explains {tolerance:.1e}")


def agrees_with_tiled(kernel: Kernel[Any], q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    """Whether a dense kernel's results and gradients match the tiled kernel's, for this dtype and these heads."""
    group, dims, softcap = q.shape[2] // v.shape[2], (q.shape[3], v.shape[3]), bool(scoring.softcap)
    subject = f"the {kernel.name} kernel for {q.dtype} ({dims=}, {group=}, {softcap=})"
    if scoring.mods:
        trial = partial(_compare_mods, kernel, q.device, q.dtype, group, dims, scoring.mods.score is not None)
        return q.is_meta or passes(f"{subject} with a {'score' if scoring.mods.score else 'mask'}_mod", q.device, trial)
    return q.is_meta or passes(subject, q.device, partial(_compare, kernel, q.device, q.dtype, group, dims, softcap))


def _compare(
    kernel: Kernel[Any], device: torch.device, dtype: torch.dtype, group: int, dims: tuple[int, int], softcap: bool
) -> None:
    scoring = Scoring(0.7 * dims[0] ** -0.5, 1.0 if softcap else None)  # not the default, and a cap that bites
    generator = torch.Generator().manual_seed(0)

    def random(tokens: int, heads: int, dim: int) -> Tensor:
        return torch.randn(2, tokens, heads, dim, generator=generator, device="cpu").to(device, dtype)

    covered = [tiles for tiles in map(_lay_out, _PROBES) if kernel.covers([tiles])]
    if not covered:
        raise ValueError("it covers none of the check's tiles")
    for tiles in covered:
        *_, last = tiles
        queries, keys = last.q_stop, last.k_stop
        grad, q = random(queries, 2 * group, dims[1]), random(queries, 2 * group, dims[0])
        k, v = random(keys, 2, sum(dims)).split(list(dims), dim=-1)  # side by side, as they arrive
        exact = _attend(TiledKernel(), tiles, scoring, *(x.double() for x in (grad, q, k, v)))
        results = _attend(kernel, tiles, scoring, grad, q, k, v)
        require_close(results.values(), exact, tolerance=max(4 * torch.finfo(dtype).eps, 1e-4))


def _compare_mods(
    kernel: Kernel[Any], device: torch.device, dtype: torch.dtype, group: int, dims: tuple[int, int], has_bias: bool
) -> None:
    """On irregular tiles in two sequences, with queries that see no key, and a bias table that needs a gradient."""
    generator, heads, length = torch.Generator().manual_seed(0), 2 * group, 300

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ((i + j + b + h) % 3 > 0) & (i % 7 > 0)

    tiles = replace(_lay_out([_TileShape(150, 200), _TileShape(140, 140, cuts_high=True)]), is_irregular=True)
    queries, keys, table = tiles.query_stop, tiles.key_stop, random(heads, 16).float()
    grad, q, k, v = (
        random(1, *shape)
        for shape in [(queries, heads, dims[1]), (queries, heads, dims[0]), (keys, 2, dims[0]), (keys, 2, dims[1])]
    )
    score = TracedMod.of(lambda x, b, h, i, j: x + table[h, (i - j) % 16], device, torch.float32) if has_bias else None
    h, i, j = (torch.arange(count, device=device) + first for count, first in ((heads, 0), (queries, 150), (keys, 9)))
    results = []
    for each, operands in (TiledKernel(), [x.double() for x in (grad, q, k, v)]), (kernel, [grad, q, k, v]):
        total = torch.zeros_like(table)
        mods = Mods(TracedMod.of(mask_mod, device), score, (length, length), h, i, j, gradients=(total,) * has_bias)
        found = _attend(each, tiles, Scoring(0.7 * dims[0] ** -0.5, mods=mods), *operands)
        results.append(found | ({"the bias's gradient": total} if has_bias else {}))
    require_close(results[1].values(), results[0], tolerance=max(4 * torch.finfo(dtype).eps, 1e-4))


def agrees_with_gathered(kernel: Kernel[Any], q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    """Whether a sparse kernel matches the gathered one, with key lists of every length from zero on."""
    heads, dims, joined = (q.shape[2], v.shape[2]), (q.shape[3], v.shape[3]), scoring.keys_begin_with_values
    subject = f"the {kernel.name} kernel for {q.dtype} ({dims=}, {heads=}, {joined=})"
    return q.is_meta or passes(
        subject, q.device, partial(_compare_sparse, kernel, q.device, q.dtype, heads, dims, joined)
    )


def _compare_sparse(
    kernel: Kernel[Any],
    device: torch.device,
    dtype: torch.dtype,
    heads: tuple[int, int],
    dims: tuple[int, int],
    joined: bool,
) -> None:
    generator, queries, keys, budget = torch.Generator().manual_seed(0), 36, 200, 140

    def random(*shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=generator, device="cpu").to(device, dtype)

    selected = torch.rand(queries, keys, generator=generator, device="cpu").topk(budget).indices.int()
    lengths = torch.linspace(0, budget, queries, device="cpu")[:, None]
    selected = selected.masked_fill(torch.arange(budget, device="cpu") >= lengths, NO_KEY).to(device)
    scoring = Scoring(0.7 * dims[0] ** -0.5, selected=selected, keys_begin_with_values=joined)
    grad, q = random(queries, heads[0], dims[1]), random(queries, heads[0], dims[0])
    k, v = random(keys, heads[1], dims[0] - dims[1] * joined), random(keys, heads[1], dims[1])
    tiles = _lay_out([_TileShape(queries, keys)])
    exact = _attend(GatheredKernel(), tiles, scoring, *(x.double() for x in (grad, q, k, v)))
    results = _attend(kernel, tiles, scoring, grad, q, k, v)
    exact = {name: x for name, x in exact.items() if x.numel()}
    require_close(map(results.__getitem__, exact), exact, tolerance=max(4 * torch.finfo(dtype).eps, 1e-4))


def _lay_out(probe: list[_TileShape]) -> Tiles:
    """Tiles of these shapes, each beginning where the last one ends."""
    tiles, q_start, k_start = [], 0, 0
    for shape in probe:
        q_stop, k_stop = q_start + shape.queries, k_start + shape.keys
        low = min(k_start - q_start, k_stop - q_stop) if shape.cuts_low else k_start - (q_stop - 1)
        high = k_stop - 1 - (q_stop - 1 if shape.cuts_high else q_start)
        tiles.append(Tile(q_start, q_stop, k_start, k_stop, low, high))
        q_start, k_start = q_stop, k_stop
    return Tiles.of(tiles)


def _attend(
    kernel: Kernel[Any], tiles: Tiles, scoring: Scoring, grad: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> dict[str, Tensor]:
    """One ring step, forward and backward. The softmax's sum starts above zero, as if other ranks had keys too."""

    def of(call: Call) -> Scoring:
        return replace(scoring, mods=scoring.mods.of_call(call)) if scoring.mods else scoring

    calls = list(kernel.calls(tiles, len(q), q.device))
    out, dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float64) for x in (grad, q, k, v))
    total = out.new_full(q.shape[:3], 10)
    for call in calls:
        part, lse = kernel.forward(call, q[:, call.queries], k[:, call.keys], v[:, call.keys], of(call))
        total[:, call.queries] += lse.double().exp()
        out[:, call.queries] += part * lse.double().exp()[..., None]
    out, lse = (out / total[..., None]).to(q.dtype), total.log().to(at_least_fp32(q.dtype))
    for call in calls:
        queries, keys = call.queries, call.keys
        operands = grad[:, queries], q[:, queries], k[:, keys], v[:, keys], out[:, queries], lse[:, queries]
        call_dq, call_dk, call_dv = kernel.backward(call, *operands, of(call))
        dq[:, queries] += call_dq
        dk[:, keys] += call_dk
        dv[:, keys] += call_dv
    return {"the output": out, "the softmax's sum": total, "dQ": dq, "dK": dk, "dV": dv}
