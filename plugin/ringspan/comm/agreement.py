"""Checking that the ranks of a ring were given the same thing, before a mismatch can hang them."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from ringspan.comm.transport import Transport
from ringspan.errors import RingError

_PRIME = 2**31 - 1
_MULTIPLIER = 48271  # with that prime, the MINSTD random generator
_SAMPLES = 32
_FLOAT_TOLERANCE = 0.05  # relative: floats may come from a device's own arithmetic, so they need only be close


def require_agreement(values: Mapping[str, object], transport: Transport, device: torch.device, remedy: str) -> None:
    """Raise on every rank unless all hold equal `values`. The names must be the same on all ranks.

    It costs one small collective and one wait for the device, so call it per batch, not per layer.
    """
    if transport.size == 1 or device.type == "meta":
        return
    fingerprints = torch.stack([_fingerprint(value, device) for value in values.values()])
    everyone = transport.all_gather(fingerprints).cpu()  # [ranks, values, 1 + samples]
    hashes, samples = everyone[..., 0], everyone[..., 1:].nan_to_num()
    samples_differ = (samples - samples[0]).norm(dim=-1) > _FLOAT_TOLERANCE * samples[0].norm(dim=-1)
    if differences := ((hashes != hashes[0]) | samples_differ).nonzero().tolist():
        rank, value = differences[0]
        raise RingError(
            f"Ranks {transport.names[0]} and {transport.names[rank]} are in one ring, "
            f"but differ in {list(values)[value]}. {remedy}"
        )


def _fingerprint(value: object, device: torch.device) -> Tensor:
    """[1 + samples]: a hash of all that must be equal, then a sample of what must be close."""
    label = (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value
    result = torch.zeros(1 + _SAMPLES, dtype=torch.float64, device=device)
    result[0] += zlib.crc32(repr(label).encode())
    if isinstance(value, Tensor) and value.numel():
        flat = value.detach().flatten()
        if flat.is_floating_point():
            result[1:] = _evenly_spaced_sample(flat).to(device)
        else:
            result[0] += _hash_integers(flat).to(device)
    return result


def _evenly_spaced_sample(flat: Tensor) -> Tensor:
    return flat[torch.arange(_SAMPLES, device=flat.device) * (len(flat) - 1) // (_SAMPLES - 1)]


def _hash_integers(flat: Tensor) -> Tensor:
    """A weighted sum, on the tensor's own device. Each place has its own weight, so that the order counts."""
    weights = torch.arange(1, len(flat) + 1, device=flat.device) * _MULTIPLIER % _PRIME
    weights = weights * weights % _PRIME
    return (flat.long() % _PRIME * weights % _PRIME).sum() % _PRIME
