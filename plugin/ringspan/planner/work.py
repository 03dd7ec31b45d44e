"""Work and traffic, read from the plans that the ring would run."""

from collections.abc import Iterable
from dataclasses import dataclass

from ringspan.costs.hardware import Hardware
from ringspan.costs.latent import RankLoad
from ringspan.planner.job import BF16, Job, Setup
from ringspan.planner.shape import Shape
from ringspan.schedule.layout import Layout
from ringspan.schedule.mask import Mask
from ringspan.schedule.plan import make_plan


@dataclass(frozen=True)
class Work:
    """The work and traffic of each rank of a ring, summed over the attention layers."""

    pairs: list[int]  # of a query and a key that it sees
    fetched: list[int]  # tokens whose K/V arrive in the forward, and again in the backward
    returned: list[int]  # tokens whose dK and dV come home

    @property
    def imbalance(self) -> float:
        return max(self.pairs) * len(self.pairs) / sum(self.pairs)


def masks_of(shape: Shape, docs: list[int]) -> list[tuple[Mask, int]]:
    """Each kind of mask, and how many layers have it."""

    def mask(kind: str, size: int) -> Mask:
        if kind == "chunked" and size:
            return Mask.documents([min(size, doc - start) for doc in docs for start in range(0, doc, size)])
        return Mask.documents(docs, window=size or None)

    return [(mask(*kind), layers) for kind, layers in shape.masks.items()]


def count_work(layout: Layout, masks: list[tuple[Mask, int]], ranks: Iterable[int] | None = None) -> Work:
    """Count work and traffic from the ring's plans, for all ranks or only for some."""
    work = Work([], [], [])
    for rank in range(layout.cp) if ranks is None else ranks:
        plans = [(make_plan(layout, mask, rank), layers) for mask, layers in masks]
        steps = [(step, layers) for plan, layers in plans for step in plan.steps]
        work.pairs.append(sum(layers * tiles.work for plan, layers in plans for tiles in plan.all_tiles))
        work.fetched.append(sum(layers * step.fetch.incoming for step, layers in steps))
        work.returned.append(sum(layers * step.give_back.incoming for step, layers in steps))
    return work


def load_of(work: Work, shape: Shape, setup: Setup, length: int) -> RankLoad:
    """Return the busiest rank's load in a mean attention layer. It does its heads for all of its group."""
    shares = shape.attention_layers * setup.options.head_parallel
    return RankLoad(length / setup.cp, max(work.pairs) / shares, max(work.fetched) / shares)


def load_of_one_document(setup: Setup, length: int) -> RankLoad:
    """Estimate the busiest rank's load without a plan, for full causal attention over one document."""
    return RankLoad(length / setup.cp, length**2 / 2 / setup.cp, length * (setup.ring - 1) / setup.cp)


def sends_latent(job: Job, setup: Setup, load: RankLoad) -> bool:
    latent = job.shape.latent
    return bool(latent and latent.sends_latent(load, job.hardware, setup.cp * setup.tp, setup.options))


def kv_bytes(shape: Shape, setup: Setup, latent: bool) -> float:
    """What the ranks of a head-parallel group together receive for one token in one layer: K and V, or a latent."""
    if latent and shape.latent:
        own_heads = shape.latent._replace(heads=shape.heads // setup.tp)
        return BF16 * own_heads.numbers_sent(setup.options, latent)
    # Ranks that outnumber the K/V heads each get a copy of one.
    return BF16 * max(shape.kv_heads / setup.tp, setup.options.head_parallel) * (shape.head_dim + shape.value_dim)


def hiding_length(shape: Shape, hardware: Hardware, setup: Setup) -> int:
    """The shortest single document at which each ring step of a full-attention forward outlasts its transfer."""
    ring, sample_length = setup.ring, 64 * setup.ring
    steps = make_plan(Layout.zigzag([sample_length], ring), Mask.documents([sample_length]), ring // 2).steps
    keys_per_pair = max((step.fetch.incoming / step.tiles.work for step in steps), default=0)
    key_seconds = kv_bytes(shape, setup, latent=True) / hardware.bytes_per_second(setup.cp * setup.tp)
    pair_seconds = shape.flops.per_pair / setup.tp / hardware.attention_flops_per_second()
    return round(sample_length * keys_per_pair * key_seconds / pair_seconds)  # pairs grow as the square of the keys
