"""The command line of `ringspan check`."""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from ringspan.cli.check.job import CPU_SIZES, CheckJob, Sizes
from ringspan.cli.check.parts import PARTS
from ringspan.cli.check.report import Report, describe_machine
from ringspan.cli.check.results import Result

PASSED, FAILED, NOT_CHECKED = range(3)  # exit codes; argparse, too, fails with 2
_RANKS_ON_ONE_DEVICE = 4  # with fewer, head parallelism leaves no ring
_PART_SECONDS = 440  # with the time to end the ranks, under 8 minutes


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if problem := _problem(args):
        parser.error(problem)
    if args.device == "cuda" and not torch.cuda.is_available():
        print("There is no GPU that torch can use, so nothing was checked.", file=sys.stderr)
        return NOT_CHECKED

    gpus = torch.cuda.device_count() if args.device == "cuda" else 0
    ranks = args.ranks or (gpus if gpus > 1 else _RANKS_ON_ONE_DEVICE)
    names = [name for name in PARTS if name in args.parts or not args.parts]
    machine = describe_machine(gpus)
    try:
        report = Report(args.report, machine, replaces_all=len(names) == len(PARTS))
    except (OSError, ValueError) as error:
        parser.error(f"cannot write the report to {args.report}. {error}")
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print(f"{gpus} x {machine['card']}" if gpus else "CPU", f"with {versions}")

    results: list[Result] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job = CheckJob(gpus, ranks, Sizes() if gpus else CPU_SIZES, Path(folder))
        for name in names:
            results += _run_part(name, job, args.timeout, report)
    return _sum_up(results, report)


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:14}{part.summary}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "ringspan check",
        description="Check ringspan's results and speed on this machine's GPUs. One GPU is enough.",
        epilog=f"parts:\n{listing}\n\nExit codes: 0 nothing failed, 1 a check failed, 2 could not check.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="the parts to run (default: all)")
    add("--report", type=Path, default="ringspan-check.json", help="the file to add to (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses every part on gloo, at small sizes")
    add("--ranks", type=int, help=f"(default: one for each GPU, or {_RANKS_ON_ONE_DEVICE} that share a single one)")
    add("--timeout", type=int, default=_PART_SECONDS, help="seconds that a part may take (default: %(default)s)")
    return parser


def _problem(args: argparse.Namespace) -> str | None:
    if unknown := [name for name in args.parts if name not in PARTS]:
        return f"there is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}."
    if args.ranks is not None and args.ranks < 2:
        return "--ranks must be at least 2"
    if not 1 <= args.timeout <= 86400:
        return "--timeout must be from 1 to 86400 seconds"
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        return "it starts its own ranks, on one machine. Run it without a launcher."
    return None


def _run_part(name: str, job: CheckJob, seconds: int, report: Report) -> list[Result]:
    part, results, start = PARTS[name], [], time.monotonic()
    if part.one_process:
        job = replace(job, ranks=1)
    print(f"\n{name}: {part.summary}", *filter(None, [job.caveat]), sep="\n", flush=True)
    for result in part.run(name, job, seconds):
        print(result, flush=True)
        results.append(result)
    report.add(name, job, results, time.monotonic() - start)
    return results


def _sum_up(results: list[Result], report: Report) -> int:
    counts = Counter(result.status for result in results)
    print(f"\n{', '.join(f'{count} {status}' for status, count in counts.items())}. The report is {report.path}.")
    if failed := report.failed_parts():
        print(f"It has failures in: {', '.join(failed)}.")
    if absent := [name for name in PARTS if name not in report.parts]:
        print(f"It does not have these parts yet: {', '.join(absent)}.")
    return FAILED if counts["failed"] else PASSED
