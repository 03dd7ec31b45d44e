"""Running checks on ranks of their own, so that a crash, a CUDA fault or a hang costs only one check."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.parts import CheckPart
from ringspan.cli.check.rank import prepare, run_check
from ringspan.cli.check.results import Check, Result
from ringspan.cli.launcher import Ranks, RanksFailed


def run_part(name: str, part: CheckPart, job: CheckJob, seconds: float) -> Iterator[Result]:
    deadline = time.monotonic() + seconds
    if missing := missing_packages(part.needs):
        yield Result(name, "skipped", missing)
        return
    try:
        checks = resolve_name(part.checks)
    except Exception as error:  # a package that is there, but broken or too old
        yield Result(name, "failed", f"its checks cannot be imported: {error!r}")
        return
    yield from run_checks(checks, job, deadline, part.patience * seconds, part.fresh_ranks)


def run_checks(
    checks: Sequence[Check], job: CheckJob, deadline: float, patience: float, fresh: bool
) -> Iterator[Result]:
    """Nothing runs past `deadline`, on the monotonic clock. Ranks that are silent for `patience` seconds have hung.

    One set of ranks runs check after check, because starting is slow. New ones start after a failure, which may
    have left messages in flight or broken the CUDA context. With `fresh`, they start for every check.
    """
    ranks = Ranks(job.ranks, job.gpus, partial(prepare, job))
    try:
        for check in checks:
            if missing := missing_packages(check.needs):
                yield Result(check.name, "skipped", missing)
                continue
            results: dict[str, Result] = {}
            in_a_new_folder = replace(job, folder=Path(tempfile.mkdtemp(dir=job.folder)))
            try:
                for result in ranks.run(partial(run_check, check, patience, in_a_new_folder), patience, deadline):
                    if result.name not in results or result.status == "failed":
                        results[result.name] = result
            except RanksFailed as failure:
                ranks.kill()
                yield from results.values()
                print(failure.traceback or "", end="", file=sys.stderr)
                status: Any = "skipped" if check.is_peer else "failed"
                yield Result(check.name, status, failure.with_its_rank(), {"traceback": failure.traceback})
                continue
            yield from results.values()
            if fresh:
                ranks.dismiss()
        ranks.dismiss()
    finally:
        ranks.kill()


def missing_packages(needs: Sequence[str]) -> str | None:
    missing = [name for name in needs if find_spec(name) is None]
    extra = ', which comes with: pip install "ringspan[deepspeed]"' if "deepspeed" in missing else ""
    return f"it needs the package {' and '.join(missing)}{extra}" if missing else None
