"""The makers' nominal figures for common GPUs and links, and the rates that a job achieves with them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # `ringspan plan --help` lists these tables, and must not wait for torch
    import torch

GIB = 2**30
GPUS_PER_MACHINE = 8
USABLE = 0.9  # of a GPU's memory; the rest is for CUDA and fragmentation
ACHIEVED = 0.5  # of the nominal rates, both in arithmetic and on the link

# Dense bf16 TFLOP/s. The first name that a device's name contains counts.
# They agree with TRL 1.20's trainer/utils.py, which has no RTX 4090. The RTX PRO 6000's two editions are NVIDIA's
# figures as quoted in https://github.com/NVIDIA-NeMo/Automodel/pull/3598.
PEAK_TFLOPS = {
    "GB300": 2500,
    "GB200": 2500,
    "B300": 2250,
    "NVIDIA B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H20": 148,
    "A100": 312,
    "L40S": 362,
    "RTX PRO 6000 Blackwell Max-Q": 439,
    "RTX PRO 6000 Blackwell Workstation": 504,
    "RTX PRO 6000": 500,
    "RTX 4090": 165,
    "MI355X": 2500,
    "MI325X": 1300,
    "MI300X": 1300,
}


def peak_flops(device: "torch.device") -> float | None:
    """Return the device's peak FLOP/s, or None if `PEAK_TFLOPS` does not list it."""
    import torch

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * peak for known, peak in PEAK_TFLOPS.items() if known in name), None)


class Gpu(NamedTuple):
    memory: float  # GiB
    tflops: float  # dense bf16
    bandwidth: float  # GB/s in one direction, to another GPU of its machine
    host_bandwidth: float = 64  # GB/s in one direction, over PCIe


class Measured(NamedTuple):
    """What `ringspan check` found on the user's own machine. Each replaces `ACHIEVED` times a nominal rate."""

    kernel_tflops: float | None = None
    packed_kernel_tflops: float | None = None
    layer_tflops: float | None = None
    link_gb_per_second: float | None = None  # inside the machine
    host_gb_per_second: float | None = None


GPUS = {
    "a100-40": Gpu(40, PEAK_TFLOPS["A100"], 300, 32),
    "a100": Gpu(80, PEAK_TFLOPS["A100"], 300, 32),
    "h100": Gpu(80, PEAK_TFLOPS["H100"], 450),
    "h200": Gpu(140, PEAK_TFLOPS["H200"], 450),
    "b200": Gpu(179, PEAK_TFLOPS["NVIDIA B200"], 900),
    "l40s": Gpu(45, PEAK_TFLOPS["L40S"], 32, 32),
    "rtx4090": Gpu(24, PEAK_TFLOPS["RTX 4090"], 32, 32),
}
# GB/s in one direction.
LINKS = {"nvlink3": 300, "nvlink4": 450, "nvlink5": 900, "pcie4": 32, "pcie5": 64}
LINKS |= {"ib200": 25, "ib400": 50, "ib800": 100, "eth25": 3, "eth100": 12}


def gpu_named_in(card: str) -> str | None:
    """The key of `GPUS` for a device's name, such as "NVIDIA H100 80GB HBM3"."""
    card = card.lower().replace(" ", "")
    return "a100-40" if "a100" in card and "40gb" in card else next((name for name in GPUS if name in card), None)


@dataclass(frozen=True)
class Hardware:
    gpu: Gpu
    host_memory: float  # GiB that each GPU may offload
    link: float | None = None  # GB/s between any two GPUs; by default the GPU's own, or `network` between machines
    network: float = LINKS["ib400"]  # GB/s for each GPU
    measured: Measured = Measured()  # noqa: RUF009 (it is frozen)

    @classmethod
    def of(cls, device: "torch.device") -> "Hardware":
        """The known GPU that is nearest in speed. Any other device counts as an H100 on a network link."""
        if (peak := peak_flops(device)) is None:
            return cls(GPUS["h100"], 0, LINKS["ib400"])
        return cls(min(GPUS.values(), key=lambda gpu: abs(gpu.tflops * 1e12 - peak)), 0)

    @property
    def budget(self) -> int:
        return int(USABLE * self.gpu.memory * GIB)

    @property
    def flops_per_second(self) -> float:
        """The FLOP/s achieved in a layer's matrix products."""
        return 1e12 * (self.measured.layer_tflops or ACHIEVED * self.gpu.tflops)

    def attention_flops_per_second(self, packed: bool = False) -> float:
        measured = (self.measured.packed_kernel_tflops if packed else None) or self.measured.kernel_tflops
        return 1e12 * (measured or ACHIEVED * self.gpu.tflops)

    @property
    def host_bytes_per_second(self) -> float:
        return 1e9 * (self.measured.host_gb_per_second or ACHIEVED * self.gpu.host_bandwidth)

    def bandwidth(self, span: int) -> float:
        """The nominal GB/s of the slowest link among `span` neighbouring ranks."""
        if self.link:
            return self.link
        return self.gpu.bandwidth if span <= GPUS_PER_MACHINE else min(self.gpu.bandwidth, self.network)

    def bytes_per_second(self, span: int) -> float:
        """Return the achieved rate of messages among `span` neighbouring ranks."""
        if self.link:
            return 1e9 * ACHIEVED * self.link
        inside = self.measured.link_gb_per_second or ACHIEVED * self.gpu.bandwidth
        return 1e9 * (inside if span <= GPUS_PER_MACHINE else min(inside, ACHIEVED * self.network))

    def collective_bytes_per_second(self, ranks: int, stride: int = 1) -> float:
        """Return the rate of a collective over every `stride`-th rank. It enters a machine once, by all ports."""
        ports = max(1, GPUS_PER_MACHINE // stride) if ranks * stride > GPUS_PER_MACHINE else 1
        return min(self.bytes_per_second(1), ports * self.bytes_per_second(ranks * stride))
