"""`torch.cuda` for the CPU build, made of torch's generic streams and events, which the native device guard serves."""

import time
from types import SimpleNamespace

import torch
from torch import _C

from tests.simulated import DEVICES, library

GIB = 2**30
PROPERTIES = SimpleNamespace(  # an H100's
    name="Simulated device",
    major=9,
    minor=0,
    total_memory=80 * GIB,
    multi_processor_count=132,
    warp_size=32,
    clock_rate=1_980_000,  # kHz
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    L2_cache_size=50 * 2**20,
)


def index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _C._accelerator_getDeviceIndex() if index is None else index


def exchange_device(index):
    """The device that was current. -1 changes nothing."""
    if index < 0:
        return -1
    before = index_of()
    _C._accelerator_setDeviceIndex(index)
    return before


def set_device(device):
    exchange_device(index_of(device))


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **existing):
        if existing:
            return super().__new__(cls, **existing)
        return super().__new__(cls, torch.device("cuda", index_of(device)), priority=priority)

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(stream or current_stream())
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end):
        """The host's time, in milliseconds, which says nothing about a GPU's."""
        return 1000 * (end._recorded_at - self._recorded_at)

    def wait(self, stream=None):
        super().wait(stream or current_stream())


def stream_with_id(stream_id, device):
    return Stream(stream_id=stream_id, device_index=index_of(device), device_type=int(_C._autograd.DeviceType.CUDA))


def current_stream(device=None):
    return stream_with_id(_C._accelerator_getStream(index_of(device)).stream_id, device)


def set_stream(stream):
    if stream is not None:
        _C._accelerator_setStream(stream)


def nothing(*_):
    return None


def allocated(device=None):
    return library.native.allocated_bytes()


def peak(device=None):
    return library.native.peak_allocated_bytes()


REPLACEMENTS = {
    # Starting
    "init": nothing,
    "_lazy_init": nothing,
    "_lazy_call": lambda call, **_: call(),
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    # Devices
    "device_count": lambda: DEVICES,
    "current_device": index_of,
    "set_device": set_device,
    "_exchange_device": exchange_device,
    "_maybe_exchange_device": exchange_device,
    "get_device_properties": lambda device=None: PROPERTIES,
    "is_bf16_supported": lambda including_emulation=True: True,
    # Streams
    "Stream": Stream,
    "Event": Event,
    "current_stream": current_stream,
    "default_stream": lambda device=None: stream_with_id(0, device),
    "set_stream": set_stream,
    "synchronize": lambda device=None: _C._accelerator_synchronizeDevice(index_of(device)),
    "is_current_stream_capturing": lambda: False,
    # Memory. Nothing is cached, so as much is reserved as is allocated.
    "memory_allocated": allocated,
    "memory_reserved": allocated,
    "max_memory_allocated": peak,
    "max_memory_reserved": peak,
    "reset_peak_memory_stats": lambda device=None: library.native.reset_peak(),
    "mem_get_info": lambda device=None: (PROPERTIES.total_memory - allocated(), PROPERTIES.total_memory),
    "empty_cache": nothing,
}


def install():
    for module in torch.cuda, torch.cuda.random, torch.cuda.memory:
        vars(module).update({name: value for name, value in REPLACEMENTS.items() if hasattr(module, name)})
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICES))
    for generator in torch.cuda.default_generators:
        library.native.add_default_generator(generator._cdata)
    torch.accelerator.empty_cache = nothing
    _C._cuda_getDeviceCount = torch.cuda.device_count
    _C._cuda_isInBadFork = lambda: False
    _C._cuda_getCurrentRawStream = lambda index: current_stream(index).stream_id
    _install_storages()


def _install_storages():
    """The CPU build refuses to make or resize a CUDA storage. FSDP frees its gathered weights by resizing them."""
    resize_on_host = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        library.native.resize_storage(storage._cdata, size)
        return storage

    def new(cls, *size, **keywords):
        if torch.device(keywords.get("device") or "cpu").type != "cuda":
            return _C.StorageBase.__new__(cls, *size, **keywords)
        return torch.empty(size or 0, dtype=torch.uint8, device=keywords["device"]).untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.__new__ = resize_, staticmethod(new)
