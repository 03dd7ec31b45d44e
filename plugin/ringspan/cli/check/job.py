"""What a check is given: the devices, the number of ranks and the sizes."""

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Sizes:
    """Tokens are counted per rank. The defaults are for a GPU."""

    head_dim: int = 128
    checked_tokens: int = 256  # two chunks of the least length that cuDNN takes
    played_ranks: int = 8  # in a ring that one process plays
    timed_tokens: int = 8192
    timed_heads: int = 32  # with these K/V heads and this head dim, Llama-8B's attention
    timed_kv_heads: int = 8
    timed_vocabulary: int = 16384
    rounds: int = 5


CPU_SIZES = Sizes(
    head_dim=16,
    checked_tokens=32,
    played_ranks=3,
    timed_tokens=32,
    timed_heads=4,
    timed_kv_heads=2,
    timed_vocabulary=64,
    rounds=1,
)


@dataclass(frozen=True)
class CheckJob:
    gpus: int  # 0 on the CPU
    ranks: int
    sizes: Sizes
    folder: Path  # temporary, and shared by the ranks

    @property
    def device(self) -> torch.device:
        """The calling rank's device."""
        return torch.device("cuda", torch.cuda.current_device()) if self.gpus else torch.device("cpu")

    @property
    def shares_gpus(self) -> bool:
        return 0 < self.gpus < self.ranks

    @property
    def shows_speed(self) -> bool:
        """Whether each rank has a GPU to itself, as in a real job."""
        return self.ranks <= self.gpus

    @property
    def caveat(self) -> str | None:
        """A warning about the figures if the ranks share GPUs or run on the CPU."""
        if self.shares_gpus:
            return f"{self.ranks} ranks share {self.gpus} GPU(s), which shows ordering and results, not speed."
        return None if self.gpus else "This ran on the CPU at small sizes, which says nothing about GPUs or speed."
