"""Checking that the ranks of a ring were given the same thing, before a mismatch can hang them."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from ringspan import remedies
from ringspan.comm.host_copies import HostCopies
from ringspan.comm.host_link import gather_on_host
from ringspan.comm.transport import Transport
from ringspan.errors import RingError
from ringspan.schedule.ranges import to_device

_PRIME = 2**31 - 1
_BLOCK = 1024  # integers that are hashed side by side
_ROWS, _SAMPLES = 15, 32  # values in one message, and numbers from each
_FLOAT_TOLERANCE = 0.05  # relative: floats may come from a device's own arithmetic, so they need only be close


def require_agreement(
    values: Mapping[str, object],
    transport: Transport,
    device: torch.device,
    remedy: str,
    copies: HostCopies | None = None,
    flags: Sequence[bool] = (),
) -> list[bool]:
    """Raise on every rank unless all hold equal `values`. Returns whether each of the `flags` is set on any rank.

    It costs one small collective for 15 values, so call it per batch, not per layer. Ranks may differ in their further
    names only if they differ in one of the first 15 values. If any is on a GPU, the host waits for it once.
    """
    if transport.size == 1 or device.type == "meta":
        return list(flags)
    names, fingerprints = list(values), _fingerprints(list(values.values()), copies or HostCopies())
    for first in range(0, len(names), _ROWS):
        table = _exchange("start a step", transport, device, fingerprints[first : first + _ROWS], flags)
        _require_one_purpose(table, transport)
        hashes, samples = table[:, 1:, 0], table[:, 1:, 1:].nan_to_num()  # [ranks, values, ...]
        samples_differ = (samples - samples[0]).norm(dim=-1) > _FLOAT_TOLERANCE * samples[0].norm(dim=-1)
        if differences := ((hashes != hashes[0]) | samples_differ).nonzero().tolist():
            rank, value = differences[0]
            raise RingError(
                f"Ranks {transport.names[0]} and {transport.names[rank]} are in one ring, "
                f"but differ in {names[first + value]}. {remedy}"
            )
    return table[:, 0, 1 : 1 + len(flags)].any(0).tolist()


def meet(purpose: object, transport: Transport, device: torch.device) -> None:
    """Raise on every rank unless all call this with the same purpose. It guards collectives in user code."""
    if transport.size == 1 or device.type == "meta":
        return
    try:
        tables = _exchange(purpose, transport, device)
    except RingError as error:  # the others may be waiting somewhere else
        raise RingError(f"{_only_some()} {error}") from error.__cause__
    _require_one_purpose(tables, transport)


def finish_together(block: str, has_failed: bool, transport: Transport, device: torch.device) -> bool:
    """A barrier after a block of user code. Returns whether the block failed, or fell out of step, on any rank.

    A rank that is still inside the block may call `meet` meanwhile. That call is answered, and raises there.
    """
    if transport.size == 1 or device.type == "meta":
        return has_failed
    while True:
        tables = _exchange(("the end of", block), transport, device, flags=[has_failed])
        if not _out_of_step(tables):
            return bool(tables[:, 0, 1].any())
        has_failed = True


def _out_of_step(tables: Tensor) -> list[int]:
    """The ranks that came to an exchange for another purpose than the first rank."""
    purposes = tables[:, 0, 0].tolist()
    return [rank for rank, purpose in enumerate(purposes) if purpose != purposes[0]]


def _require_one_purpose(tables: Tensor, transport: Transport) -> None:
    if ranks := _out_of_step(tables):
        raise RingError(f"Ranks {transport.names[0]} and {transport.names[ranks[0]]} are out of step. {_only_some()}")


def _only_some() -> str:
    return (
        "If only some ranks read a sharded tensor, as in `if rank == 0: print(logits)`, they ask for a gather that the "
        f"others never join. Read it on every rank of the ring, or set {remedies.option('outputs', 'whole')}."
    )


def _exchange(
    purpose: object,
    transport: Transport,
    device: torch.device,
    fingerprints: Tensor | None = None,
    flags: Sequence[bool] = (),
) -> Tensor:
    """All ranks' tables. They always have one size, so ranks that are out of step still hear each other.

    row 0      the purpose's hash | flags
    the rest   a value's hash     | its samples
    """
    table = torch.zeros(1 + _ROWS, 1 + _SAMPLES, dtype=torch.float64, device="cpu")
    table[0, : 1 + len(flags)] = table.new_tensor([_hash_outline(purpose), *flags])
    if fingerprints is not None:
        table[1 : 1 + len(fingerprints)] = fingerprints
    return gather_on_host(table, transport, device)


def outline(value: object) -> object:
    """A tensor's shape and dtype, which need no device sync. Any other value is returned as it is."""
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value


def _hash_outline(value: object) -> int:
    return zlib.crc32(repr(outline(value)).encode())


def _fingerprints(values: list[object], copies: HostCopies) -> Tensor:
    """[values, 1 + samples]: a hash of all that must be equal, then a sample of what must be close."""
    fingerprints = torch.zeros(len(values), 1 + _SAMPLES, dtype=torch.float64, device="cpu")
    hashes = list(map(_hash_outline, values))
    tensors = {row: x for row, x in enumerate(values) if isinstance(x, Tensor) and x.numel()}
    # What the host needs anyway is digested there. The rest, which may be a whole video, is digested where it is.
    on_host = copies.of(*(x if copies.expects(x) else _digest(x) for x in tensors.values()))
    for (row, x), read in zip(tensors.items(), on_host, strict=True):
        digest = _digest(read) if copies.expects(x) else read
        if not x.ndim:  # such as a count of targets, which must be equal even as a float
            hashes[row] += _hash_outline(digest.tolist())
        elif x.is_floating_point():
            fingerprints[row, 1:] = digest
        else:
            hashes[row] += int(digest)
    fingerprints[:, 0] = fingerprints.new_tensor(hashes)
    return fingerprints


def _digest(x: Tensor) -> Tensor:
    flat = x.detach().flatten()
    if flat.is_floating_point():
        return flat[torch.arange(_SAMPLES, device=flat.device) * (len(flat) - 1) // (_SAMPLES - 1)]
    return _hash_integers(flat)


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
