"""`ringspan check`: run the requested parts, and write the report."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from ringspan.cli.arguments import RANKS_ON_ONE_DEVICE
from ringspan.cli.check.job import CPU_SIZES, CheckJob, Sizes
from ringspan.cli.check.launch import run_part
from ringspan.cli.check.parts import PARTS
from ringspan.cli.check.report import Report, describe_machine
from ringspan.cli.check.results import Result

PASSED, FAILED, NOT_CHECKED = range(3)  # exit codes; argparse, too, fails with 2


def main(args: argparse.Namespace) -> int:
    if args.device == "cuda" and not torch.cuda.is_available():
        print("There is no GPU that torch can use, so nothing was checked.", file=sys.stderr)
        return NOT_CHECKED

    gpus = torch.cuda.device_count() if args.device == "cuda" else 0
    ranks = args.ranks or (gpus if gpus > 1 else RANKS_ON_ONE_DEVICE)
    names = [name for name in PARTS if name in args.parts or not args.parts]
    machine = describe_machine(gpus)
    try:
        report = Report(args.report, machine, replaces_all=len(names) == len(PARTS))
    except (OSError, ValueError) as error:
        print(f"ringspan check: cannot write the report to {args.report}. {error}", file=sys.stderr)
        return NOT_CHECKED
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print(f"{gpus} x {machine['card']}" if gpus else "CPU", f"with {versions}")

    results: list[Result] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job = CheckJob(gpus, ranks, Sizes() if gpus else CPU_SIZES, Path(folder))
        for name in names:
            results += _run_and_report(name, job, args.timeout, report)
    return _sum_up(results, report)


def _run_and_report(name: str, job: CheckJob, seconds: int, report: Report) -> list[Result]:
    part, results, start = PARTS[name], [], time.monotonic()
    if part.one_process:
        job = replace(job, ranks=1)
    print(f"\n{name}: {part.summary}", *filter(None, [job.caveat]), sep="\n", flush=True)
    for result in run_part(name, part, job, seconds):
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
