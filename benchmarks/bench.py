"""Measure ringspan beside its peers on the CPU, and print a Markdown table. Give it two idle cores."""

import argparse
import os
from importlib import import_module
from pathlib import Path

from benchmarks import link
from benchmarks.report import HEADER, plot

# Each benchmark's module. They are imported on use, because some take seconds.
BENCHMARKS = {
    "loopback": "attention",
    "wire_bytes": "attention",
    "slow_link": "attention",
    "packed": "attention",
    "balance": "plans",
    "sub_rings": "plans",
    "latent_bytes": "latent",
    "device_traffic": "device_traffic",
    "graphs": "graphs",
    "own_losses": "outputs",
    "general_path": "general_path",
    "auto_memory": "memory_budget",
    "wan": "modules",
    "wan_slow_link": "modules",
    "encoders": "encoders",
    "shared_prefixes": "prefixes",
    "generation": "generation",
    "recurrences": "recurrences",
    "experts": "experts",
    "export": "export",
    "planning": "host",
}
NEED_PRIVATE_LINK = "wire_bytes", "slow_link", "wan_slow_link"
SHOWN_IN_DOCS = "wire_bytes", "slow_link", "balance"
DOCS_IMAGES = Path(__file__).parents[1] / "docs" / "images"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the code: the times mean nothing")
    parser.add_argument("--images", type=Path, help="a folder for all plots; else a full run redraws those in docs/")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")

    link.enter()
    import_module("torch").set_num_threads(1)
    table = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # DeepSpeed logs to stdout, on every rank
    print(HEADER, file=table)
    for name in arguments.names or BENCHMARKS:
        if name in NEED_PRIVATE_LINK and not link.is_private():
            print(f"| {name} | not measured: it needs `ip`, `tc` and the right to `unshare -n` | |", file=table)
            continue
        results = getattr(import_module(f"benchmarks.{BENCHMARKS[name]}"), name)(arguments.quick)
        print(*results, sep="\n", file=table)
        if arguments.images:
            plot(results, arguments.images / f"{name}.png")
        elif name in SHOWN_IN_DOCS and not arguments.quick:
            plot(results, DOCS_IMAGES / f"{name}.png")


if __name__ == "__main__":
    main()
