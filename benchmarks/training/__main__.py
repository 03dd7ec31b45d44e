"""Time whole training steps of ringspan and its peers on the CPU, and print a table. Give it two idle cores."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import dataclass
from functools import partial
from statistics import median

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # the libraries read these when they are imported

with redirect_stdout(sys.stderr):  # DeepSpeed logs to whatever stdout is during its import
    import torch
    import transformers

    from benchmarks.training.contenders import OURS, OURS_AGAIN, PEERS
    from benchmarks.training.interfaces import INTERFACES
    from benchmarks.training.turns import Run, preload, take_turns
    from benchmarks.training.workloads import KINDS, Workload, check_gradients, one_process_gradients


@dataclass(frozen=True)
class Size:
    tokens: int
    rounds: int


SIZES = {"short": Size(512, rounds=15), "long": Size(4096, rounds=5)}
QUICK = Size(64, rounds=1)
COLUMNS = [contender.name for contender in (OURS_AGAIN, *PEERS)]


@dataclass(frozen=True)
class Row:
    setting: tuple[str, ...]
    seconds: dict[str, list[float]]  # by contender and round

    def ratio(self, name: str) -> float:
        """A contender's time over ringspan's. The two times of a round are for the same batch, at the same moment."""
        return median(theirs / ours for theirs, ours in zip(self.seconds[name], self.seconds[OURS.name], strict=True))

    def __str__(self) -> str:
        ratios = [f"{self.ratio(name):.2f}" if name in self.seconds else "" for name in COLUMNS]
        return _table_row(*self.setting, f"{1000 * median(self.seconds[OURS.name]):.0f}", *ratios)


def measure(interface: str, kind: str, sizes: list[Size]) -> Iterator[Row]:
    """The first step at each size warms up and is checked, and the others are timed."""
    tokens = [size.tokens for size in sizes for _ in range(1 + size.rounds)]
    contenders = [OURS, *(peer for peer in PEERS if kind in peer.kinds), OURS_AGAIN]
    with ExitStack() as stack:
        loops = {each.name: partial(INTERFACES[interface], each, Workload(kind, tokens)) for each in contenders}
        runs = [stack.enter_context(closing(Run(name, loop))) for name, loop in loops.items()]
        steps = (take_turns(runs, step) for step in range(len(tokens)))
        for size in sizes:
            next(steps)
            expected = one_process_gradients(kind, size.tokens, seed=tokens.index(size.tokens))
            for run in runs:
                for gradients in run.gradients():
                    check_gradients(run.name, gradients, expected)
            rounds = [next(steps) for _ in range(size.rounds)]
            yield Row((interface, kind, f"{size.tokens:,}"), {name: [each[name] for each in rounds] for name in loops})


def summary(rows: list[Row]) -> str:
    again = [row.ratio(OURS_AGAIN.name) for row in rows]
    ratios = [
        (row.ratio(peer.name), peer.name, row.setting) for row in rows for peer in PEERS if peer.name in row.seconds
    ]
    ratio, peer, setting = min(ratios)
    return (
        f"Noise: ringspan's time over its own is {min(again):.2f} to {max(again):.2f}.\n"
        f"Lowest ratio of a peer: {ratio:.2f}, of {peer} ({', '.join(setting)} tokens)."
    )


def _table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    axes = [list(INTERFACES), list(KINDS), list(SIZES)]
    known = "; ".join(", ".join(axis) for axis in axes)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {known}. Of a group with none named, all run.")
    parser.add_argument("--quick", action="store_true", help="one tiny size, to try the code: the times mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(*axes):
        parser.error(f"there is no part {min(unknown)!r}; choose from {known}")
    interfaces, kinds, lengths = ([name for name in axis if name in arguments.names] or axis for axis in axes)
    sizes = [QUICK] if arguments.quick else [SIZES[length] for length in lengths]

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    preload()
    header = "Interface", "Step", "Tokens", "ringspan, ms", *COLUMNS
    print("Each later column is a time over ringspan's, so above 1 is slower.\n")
    print(_table_row(*header), "|---" * len(header) + "|", sep="\n", flush=True)
    rows = []
    for interface in interfaces:
        for kind in kinds:
            for row in measure(interface, kind, sizes):
                print(row, flush=True)
                rows.append(row)
    print(f"\n{summary(rows)}")


if __name__ == "__main__":
    main()
