"""Which ranks form a ring, and which replica each rank belongs to."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Topology:
    """The sizes of a job. Ranks are numbered pp x dp x cp x tp, as in accelerate and DeepSpeed.

    dp = 2, cp = 2, tp = 2      rank      0 1 2 3 4 5 6 7
                                replica   0 0 0 0 1 1 1 1
                                ring      a b a b c d c d
                                peers     x x y y x x y y
    """

    pp: int
    dp: int
    cp: int
    tp: int

    @classmethod
    def of_world(cls, world: int, cp: int, tp: int = 1, pp: int | None = None) -> "Topology":
        """Give dp the ranks that the other sizes leave. Without `pp`, the error does not mention pipelines."""
        ranks_per_replica = (pp or 1) * cp * tp
        if world % ranks_per_replica == 0:
            return cls(pp or 1, world // ranks_per_replica, cp, tp)
        if pp is not None:
            sizes, advice = f"pp x cp x tp = {pp} x {cp} x {tp} = {ranks_per_replica}", "change the sizes."
        else:
            sizes = f"The context-parallel size, {cp}," if tp == 1 else f"cp x tp = {cp} x {tp}"
            advice = "change the size."
            if world == 1:
                advice += " Use a launcher, and without GPUs give Trainer use_cpu=True."
        raise ValueError(
            f"{sizes} does not divide the world size, {world}. "
            f"Start a multiple of {ranks_per_replica} processes, or {advice}"
        )

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.pp, self.dp, self.cp, self.tp

    def replica_of(self, rank: int) -> int:
        """The rank's place along dp. Ranks of one replica train on the same batch."""
        return rank // (self.cp * self.tp) % self.dp

    def rings(self) -> list[list[int]]:
        """The ranks of each ring, in the ring's order."""
        return self._ranks().movedim(2, -1).reshape(-1, self.cp).tolist()

    def peers(self) -> list[list[int]]:
        """For each place in a ring, the rank that every ring has there: the job as it would be without cp."""
        return self._ranks().movedim(2, 0).reshape(self.cp, -1).tolist()

    def weight_shape(self, replicas: int) -> tuple[int, int, int, int]:
        """The shape with dp x cp regrouped into `replicas` copies of the weights, and the ranks that share each."""
        if type(replicas) is not int or replicas < 1 or self.dp % replicas:
            raise ValueError(f"replicas must be a whole number that divides dp={self.dp}, not {replicas!r}.")
        return self.pp, replicas, self.dp // replicas * self.cp, self.tp

    def _ranks(self) -> torch.Tensor:
        return torch.arange(self.pp * self.dp * self.cp * self.tp, device="cpu").view(self.shape)
