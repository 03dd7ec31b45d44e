"""verl has no platform for the CPU. It loads this one through VERL_USE_EXTERNAL_MODULES."""

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


class _Device:
    """`torch.cpu`, with the names of `torch.cuda` that verl reads."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cpu, name, lambda *_, **__: 0)

    def mem_get_info(self, *_):
        return 1, 1

    def get_device_name(self, *_):
        return "CPU"


@PlatformRegistry.register(platform="cpu")
class PlatformCPU(PlatformCUDA):
    device_name = vendor_name = "cpu"
    device_module = _Device()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_device(self, *_):
        pass

    synchronize = empty_cache = set_allocator_settings = set_device
