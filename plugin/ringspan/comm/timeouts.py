"""How long a rank waits for the others. docs/troubleshooting.md has the user's view.

Two groups span the whole job, because there are two kinds of wait:

    prompt    the ranks do like work, as in a step, so a late one has stalled     `timeout`
    patient   one rank may have far more to do, such as reading files             30 minutes, or `timeout` if longer

A default group that the user started is left as it is, and serves as the patient one. In a job with no mesh
and no ring, it serves as both.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringspan import remedies
from ringspan.comm import nccl, stalls
from ringspan.comm.timeline import waiting
from ringspan.errors import RingError
from ringspan.options import Options

PATIENCE = 1800  # seconds, which is torch's own default


@dataclass
class _Job:
    prompt: dist.ProcessGroup | None = None
    patient: dist.ProcessGroup | None = None  # only beside a default group that ringspan started
    on_host: dist.ProcessGroup | None = None  # only where the others have no backend for the CPU
    chosen: int | None = None  # the timeout that the user gave last
    limits: "weakref.WeakKeyDictionary[Any, timedelta]" = field(default_factory=weakref.WeakKeyDictionary)


_jobs: "weakref.WeakKeyDictionary[Any, _Job]" = weakref.WeakKeyDictionary()  # by the default group


def _job() -> _Job:
    return _jobs.setdefault(dist.group.WORLD, _Job()) if dist.is_initialized() else _Job()


def make_job_groups(owns_default_group: bool) -> None:
    """Create the job's process groups, on every rank. Only the first call of a job does anything."""
    job = _job()
    if job.prompt is None:
        patience = timedelta(seconds=PATIENCE)
        job.prompt = dist.new_group(timeout=patience, group_desc="ringspan_prompt")
        job.patient = dist.new_group(timeout=patience, group_desc="ringspan_patient") if owns_default_group else None
        limit([job.prompt])
        stalls.watch(seconds)


def choose(options: Mapping[str, Any]) -> Options:
    """Parse the options. A `timeout` among them holds for the job from now on, and without one the job's own stays."""
    job = _job()
    parsed = Options.parse({"timeout": seconds(), **options})
    if "timeout" in options:
        job.chosen = parsed.timeout
        limit(list(job.limits))  # earlier meshes too: DTensor's caches may put one in the place of an equal new one
        if job.patient is not None:
            job.patient.set_timeout(timedelta(seconds=max(PATIENCE, parsed.timeout)))
            dist.group.WORLD.set_timeout(timedelta(seconds=parsed.timeout))  # type: ignore[union-attr]
    return parsed


def seconds() -> int:
    """The job's timeout."""
    return _job().chosen or Options.timeout


def limit(groups: Iterable[Any]) -> None:
    """Give these groups the job's timeout. The default group is not ringspan's to change here."""
    timeout = timedelta(seconds=seconds())
    for group in groups:
        if group is not dist.group.WORLD:
            group.set_timeout(timeout)
            _job().limits[group] = timeout


def limit_of(group: dist.ProcessGroup) -> timedelta | None:
    """A group's timeout from `limit`. gloo's messages ignore it, so whoever waits for one must pass it on."""
    return _job().limits.get(group)


def prompt_group() -> dist.ProcessGroup | None:
    """All ranks, under the job's timeout. None is the default group."""
    return _job().prompt


def patient_group() -> dist.ProcessGroup | None:
    """All ranks, for waits that may rightly be long. None is the default group."""
    return _job().patient


def host_group() -> dist.ProcessGroup | None:
    """The prompt group, or where that cannot carry CPU tensors, one on gloo. Every rank must call it."""
    job = _job()
    if "cpu:" in dist.get_backend_config():
        return job.prompt
    if job.on_host is None:
        nccl.give_gloo_nccls_interface(dist.get_world_size())
        job.on_host = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds()), group_desc="ringspan_host")
        limit([job.on_host])
    return job.on_host


def all_reduce(tensor: torch.Tensor, moment: str, op: Any = dist.ReduceOp.SUM) -> None:
    """All-reduce in place, under the job's timeout. `moment` is for the error if a rank does not answer."""
    with explaining_silence("another rank", moment):
        dist.all_reduce(tensor, op, prompt_group())


@contextmanager
def explaining_silence(peers: str, moment: str, waits: bool = True) -> Iterator[None]:
    """Around communication: turn the backend's error into one that says who did not answer, and what to do."""
    try:
        with waiting(moment) if waits else nullcontext():
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = stalls.here.verdict or "A rank has died, raised or skipped a step: read its log."
        raise RingError(
            f"Rank {dist.get_rank()} got no answer from {peers} {moment}. {cause}{remedies.missed_step()} "
            f"If it was only slow, {remedies.longer_timeout()}. "
            f"torch says: {error}"
        ) from error
