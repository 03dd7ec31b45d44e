"""Checking that the ranks of a ring were given the same thing, before a mismatch can hang them."""

import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from ringspan import remedies
from ringspan.comm.timeline import waiting
from ringspan.comm.transport import Transport
from ringspan.errors import RingError
from ringspan.schedule.ranges import to_device

_PRIME = 2**31 - 1
_BLOCK = 1024  # integers that are hashed side by side
_ROWS, _SAMPLES = 15, 32  # values in one message, and numbers from each
_FLOAT_TOLERANCE = 0.05  # relative: floats may come from a device's own arithmetic, so they need only be close


class PartedWays(RingError):
    """The ranks have come to one exchange for different purposes. All of them raise it, so the ring can go on."""


def require_agreement(values: Mapping[str, object], transport: Transport, device: torch.device, remedy: str) -> None:
    """Raise on every rank unless all hold equal `values`. The names must be the same on all ranks.

    It costs one small collective, so call it per batch, not per layer. Only a value on the device makes the host
    wait for the device.
    """
    names = list(values)
    for first in range(0, len(names), _ROWS):
        table = _exchange("start a step", [values[name] for name in names[first : first + _ROWS]], transport, device)
        hashes, samples = table[..., 0], table[..., 1:].nan_to_num()  # [ranks, values, ...]
        samples_differ = (samples - samples[0]).norm(dim=-1) > _FLOAT_TOLERANCE * samples[0].norm(dim=-1)
        if differences := ((hashes != hashes[0]) | samples_differ).nonzero().tolist():
            rank, value = differences[0]
            raise RingError(
                f"Ranks {transport.names[0]} and {transport.names[rank]} are in one ring, "
                f"but differ in {names[first + value]}. {remedy}"
            )


def meet(purpose: object, transport: Transport, device: torch.device) -> None:
    """Raise on every rank unless all have come for the same purpose. For collectives that users set off."""
    try:
        _exchange(purpose, [], transport, device)
    except PartedWays:
        raise
    except RingError as error:  # the others may be waiting somewhere else
        raise RingError(f"{_only_some()} {error}") from error.__cause__


def _only_some() -> str:
    return (
        "If only some ranks read a sharded output, as in `if rank == 0: print(logits)`, they ask for a gather that the "
        f"others never join. Read it on every rank of the ring, or set {remedies.option('outputs', 'whole')}."
    )


def _exchange(purpose: object, values: list[object], transport: Transport, device: torch.device) -> Tensor:
    """[ranks, rows, 1 + samples]. It always has one size, so ranks that are out of step still hear each other."""
    table = torch.zeros(1 + _ROWS, 1 + _SAMPLES, dtype=torch.float64, device="cpu")
    if transport.size == 1 or device.type == "meta":
        return table[None, 1:]
    for fingerprint, value in zip(table, [purpose, *values], strict=False):
        _take_fingerprint(fingerprint, value)
    everyone = gather_on_host(table, transport, device)
    if elsewhere := (everyone[:, 0, 0] != everyone[0, 0, 0]).nonzero()[:, 0].tolist():
        raise PartedWays(
            f"Ranks {transport.names[0]} and {transport.names[elsewhere[0]]} are out of step. {_only_some()}"
        )
    return everyone[:, 1:]


def gather_on_host(mine: Tensor, transport: Transport, device: torch.device, moment: str = "to start a step") -> Tensor:
    """[ranks, ...] from host to host, by way of `device`.

    A GPU may still be busy with the last optimizer step. A stream of its own lets these few numbers pass that work.
    """
    # The wait is timed on the stream that computes, so only as far as it leaves that one idle.
    with waiting(moment), torch.cuda.stream(_express_stream(device)) if device.type == "cuda" else nullcontext():
        return transport.all_gather(to_device(mine, device), moment).cpu()


@cache
def _express_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def outline(value: object) -> object:
    """What the host knows of a value without asking the device."""
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value


def _take_fingerprint(fingerprint: Tensor, value: object) -> None:
    """[1 + samples]: a hash of all that must be equal, then a sample of what must be close."""
    fingerprint[0] = zlib.crc32(repr(outline(value)).encode())
    if isinstance(value, Tensor) and value.numel():
        flat = value.detach().flatten()
        if flat.is_floating_point():
            fingerprint[1:] = flat[torch.arange(_SAMPLES, device=flat.device) * (len(flat) - 1) // (_SAMPLES - 1)].cpu()
        else:
            fingerprint[0] += int(_hash_integers(flat))


def _hash_integers(flat: Tensor) -> Tensor:
    """Weighted sums that wrap round, on the tensor's device. Each place has its own weight, so the order counts."""
    weights = _weights(flat.device)
    while True:
        whole_blocks = len(flat) // _BLOCK * _BLOCK
        blocks = flat[:whole_blocks].reshape(-1, _BLOCK)
        sums = blocks.long() @ weights if flat.is_cpu else (blocks * weights).sum(1)  # a GPU has no integer matmul
        rest = (flat[whole_blocks:] * weights[: len(flat) - whole_blocks]).sum()
        flat = torch.cat([sums, rest[None]]) % _PRIME
        if len(flat) == 1:
            return flat[0]


@cache
def _weights(device: torch.device) -> Tensor:
    return to_device(torch.randint(2**62, (_BLOCK,), generator=torch.Generator().manual_seed(0), device="cpu"), device)
