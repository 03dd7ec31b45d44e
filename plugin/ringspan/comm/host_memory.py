"""Parking tensors in host memory until the backward. The copies run on a side stream, beside the layers:

               forward                              backward
    compute    | layer 1 | layer 2 | layer 3 | ...  | layer 3 | layer 2 | layer 1 |
    copies     | out 1 |   out 2 |   out 3 |        | in 2 |    in 1 |

Streams wait for each other by events, so the host never waits for either.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

PAGE, SLAB = 2**20, 2**28  # bytes
MOST_PREFETCHED = 2**31  # bytes. A layer that large takes so long that hiding its copy is not worth the memory.


class Arena:
    """Pinned memory that is cut into pages, and used again by every step, whatever the lengths of its tensors.

    torch's own pinned tensors are rounded up to a power of two and cached by size, which triples their memory.
    One stream makes all copies to and from it, in order, so a page may be given out again as soon as it is dropped.
    """

    def __init__(self, device: torch.device) -> None:
        self._streams = torch.get_device_module("cpu" if device.type == "meta" else device)
        self._device, self._is_gpu = device, device.type == "cuda"
        self._side_stream = self._streams.Stream(device) if self._is_gpu else self._streams.Stream()
        self._slabs: list[Tensor] = []
        self._free_pages: list[int] = []

    @property
    def nbytes(self) -> int:
        return len(self._slabs) * SLAB

    def take(self, size: int, holder: object) -> list[Tensor]:
        """Stretches of bytes that add up to `size`. They return to the arena when `holder` is gone."""
        per_slab, needed = SLAB // PAGE, -(-size // PAGE)
        while len(self._free_pages) < needed:
            self._free_pages += range(len(self._slabs) * per_slab, (len(self._slabs) + 1) * per_slab)
            self._slabs.append(torch.empty(SLAB, dtype=torch.uint8, device="cpu", pin_memory=self._is_gpu))
        self._free_pages.sort(reverse=True)
        pages = [self._free_pages.pop() for _ in range(needed)]
        weakref.finalize(holder, self._free_pages.extend, pages)

        # Neighbouring pages of one slab make one copy. Along such a run, a page's number less its place is constant.
        stretches = []
        for (slab, _), run in groupby(range(needed), lambda place: (pages[place] // per_slab, pages[place] - place)):
            places = list(run)
            start, length = pages[places[0]] % per_slab * PAGE, min(len(places) * PAGE, size - places[0] * PAGE)
            stretches.append(self._slabs[slab][start : start + length])
        return stretches

    @contextmanager
    def copying(self) -> Iterator[Any]:
        """Copies made inside run on the side stream, after all work so far. It yields the event of their end."""
        done = self._streams.Event()
        self._side_stream.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._side_stream):
            yield done
        done.record(self._side_stream)

    def wait_for(self, event: Any) -> None:
        """All further work comes after the event."""
        event.wait(self._streams.current_stream(self._device))


@cache
def arena_of(device: torch.device) -> Arena:
    return Arena(device)


def axes_in_memory(tensor: Tensor) -> list[int]:
    """A tensor's axes in memory order, from the largest stride to the smallest."""
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


class Parked:
    """A tensor's copy in host memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._arena, self._device = arena_of(tensor.device), tensor.device
        self._axes = axes_in_memory(tensor)  # it comes back with the same order, as compiled code insists
        source = tensor.detach().permute(self._axes).contiguous()
        self._shape, self._dtype, self.nbytes = source.shape, tensor.dtype, tensor.nbytes
        self._stretches = self._arena.take(tensor.nbytes, self)
        # The tensor on the device that a copy may still be reading or writing, and the event of that copy's end.
        self._busy: tuple[Tensor, Any] | None = None
        with self._arena.copying() as done:
            for stretch, part in self._beside(source):
                stretch.copy_(part, non_blocking=True)
        self._busy = source, done

    def let_go(self) -> Tensor | None:
        """Give the device's memory back, for work that comes after the copy."""
        if self._busy is None:
            return None
        (tensor, done), self._busy = self._busy, None
        self._arena.wait_for(done)
        return tensor

    def prefetch(self) -> None:
        if self._busy is None:
            target = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            with self._arena.copying() as done:
                for stretch, part in self._beside(target):
                    part.copy_(stretch, non_blocking=True)
            self._busy = target, done

    def fetch(self) -> Tensor:
        """The tensor, on its device again."""
        self.prefetch()
        tensor = self.let_go()
        assert tensor is not None
        return tensor.movedim(list(range(tensor.ndim)), self._axes)

    def _beside(self, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        parts = tensor.view(-1).view(torch.uint8).split([len(stretch) for stretch in self._stretches])
        return zip(self._stretches, parts, strict=True)

    def __del__(self) -> None:
        self.let_go()  # after an error, a copy must not write to memory that has been given out again


class Offloader:
    """Offloads one forward's saved tensors to the host, layer by layer. The backward fetches them in reverse."""

    def __init__(self) -> None:
        self.is_finished = False
        # Weak references, so that a tensor's pages are free as soon as its layer's backward is done.
        self._layers: list[list[weakref.ref[Parked]]] = [[]]

    def begin_layer(self) -> int:
        """Free the device memory of the previous layer's offloaded tensors, and return the new layer's number."""
        self._let_go()
        self._layers.append([])
        return len(self._layers) - 1

    def park(self, tensor: Tensor) -> Parked:
        parked = Parked(tensor)
        self._layers[-1].append(weakref.ref(parked))
        return parked

    def park_now(self, tensor: Tensor) -> Parked:
        """Offload a tensor and free its device memory at once, without overlapping the copy."""
        parked = Parked(tensor)
        parked.let_go()
        return parked

    def finish(self) -> None:
        """End the forward, and free the device memory of the last layer's offloaded tensors."""
        self._let_go()
        self.is_finished = True

    def prefetch(self, layer: int) -> None:
        parked = self._alive(layer)
        if sum(each.nbytes for each in parked) <= MOST_PREFETCHED:
            for each in parked:
                each.prefetch()

    def _let_go(self) -> None:
        for parked in self._alive(len(self._layers) - 1):
            parked.let_go()

    def _alive(self, layer: int) -> list[Parked]:
        return [parked for reference in self._layers[layer] if (parked := reference()) is not None]


def memory_of(device: torch.device) -> int:
    """All of its bytes, whether in use or not."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
