"""Time Trainer's steps with `cp="dynamic"` on two CPU ranks, against plain data parallelism, a fixed cp and the peers.

All train on the same sequences, without padding. Give it two idle cores.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import chain
from random import Random
from statistics import median

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # the libraries read these when they are imported

from benchmarks import link

if __name__ == "__main__":
    link.enter()  # it restarts the program, so it comes before the slow imports

with redirect_stdout(sys.stderr):  # DeepSpeed logs to whatever stdout is during its import
    import torch
    import transformers

    import ringspan
    from benchmarks.attention import LINK_SHARE
    from benchmarks.training.contenders import OURS, PEERS, install_attention
    from benchmarks.training.interfaces import TRAINING_ARGUMENTS, EndStep, trainer_on, with_trainer
    from benchmarks.training.turns import Run, preload, take_turns
    from benchmarks.training.workloads import (
        IGNORED,
        RANKS,
        VOCABULARY,
        Batch,
        Gradients,
        Workload,
        check_gradients,
        small_llama,
    )
    from ringspan.costs.flops import flops_per_sequence

PLAIN, PLAIN_AGAIN, DYNAMIC, FIXED = "plain", "plain again", "dynamic", "fixed"
PACKING_PEERS = {peer.name: peer for peer in PEERS if "packed" in peer.kinds}
SEQUENCES, MEDIAN, SIGMA, LONGEST = 2, 1000, 1.3, 8192  # on a rank, and their lengths
BALANCED_LENGTH = 2048
Step = list[list[int]]  # the lengths that each rank brings
Row = tuple[str, float, str]  # a measure, its figure and its target


@dataclass(frozen=True)
class Steps(Workload):
    """Under a fixed cp, the ranks' sequences are packed into one batch. The first step warms up."""

    lengths: list[Step]

    @classmethod
    def of(cls, kind: str, lengths: list[Step]) -> "Steps":
        return cls(kind, [sum(chain(*step)) for step in lengths], lengths)

    def batches(self) -> list[Batch]:
        return [self._collated([*chain(*self._ids(step))]) for step in range(len(self.lengths))]

    def batches_by_rank(self) -> list[Batch]:
        return [self._collated(own) for step in range(len(self.lengths)) for own in self._ids(step)]

    def first_gradients(self) -> Gradients:
        """One process's, with the stock attention, a sequence at a time."""
        model, sequences = small_llama(), [*chain(*self._ids(0))]
        for ids in sequences:
            model(ids[None], labels=ids[None], num_items_in_batch=self.tokens[0] - len(sequences)).loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    def _ids(self, step: int) -> list[list[torch.Tensor]]:
        generator = torch.Generator().manual_seed(step)
        return [[torch.randint(VOCABULARY, (n,), generator=generator) for n in own] for own in self.lengths[step]]

    def _collated(self, sequences: list[torch.Tensor]) -> Batch:
        if self.kind == "dense":
            ids = torch.stack(sequences)
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}
        ids, positions = torch.cat(sequences)[None], torch.cat([torch.arange(len(each)) for each in sequences])[None]
        return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, IGNORED)}


def uneven_steps(rounds: int, shrink: int) -> Steps:
    """The lengths are even numbers, because the peers need to divide the tokens and the targets by two."""
    rng = Random(0)

    def length() -> int:
        return 2 * max(1, int(min(LONGEST, MEDIAN * rng.lognormvariate(0, SIGMA))) // shrink // 2)

    timed = [[[length() for _ in range(SEQUENCES)] for _ in range(RANKS)] for _ in range(rounds)]
    first = [[n // shrink for n in own] for own in ([4096, 256], [512, 128])]  # one is cut, and one moves
    return Steps.of("packed", [first, *timed])


def data_parallel(is_dynamic: bool, steps: Steps, end_step: EndStep) -> None:
    if is_dynamic:
        ringspan.enable(cp="dynamic")
    arguments = transformers.TrainingArguments(average_tokens_across_devices=True, **TRAINING_ARGUMENTS)
    model = steps.model()
    if not is_dynamic and steps.kind == "packed":
        install_attention(model, steps)
    trainer_on(steps.batches_by_rank(), transformers.Trainer, model, arguments, end_step).train()


LOOPS: dict[str, Callable[[Steps, EndStep], None]] = {
    PLAIN: partial(data_parallel, False),
    PLAIN_AGAIN: partial(data_parallel, False),
    DYNAMIC: partial(data_parallel, True),
    FIXED: partial(with_trainer, OURS),
} | {name: partial(with_trainer, peer) for name, peer in PACKING_PEERS.items()}


@contextmanager
def started(names: list[str], steps: Steps) -> Iterator[list[Run]]:
    """After their first step, whose gradients must be one process's."""
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(Run(name, partial(LOOPS[name], steps)))) for name in names]
        expected = steps.first_gradients()
        for run in runs:
            run.step()
            for gradients in run.gradients():
                check_gradients(run.name, gradients, expected)
        yield runs


def timed(runs: list[Run], steps: Steps) -> dict[str, list[float]]:
    rounds = [take_turns(runs, step) for step in range(1, len(steps.lengths))]
    seconds = {run.name: [each[run.name] for each in rounds] for run in runs}
    for name, each in seconds.items():
        print(f"{name}, ms:", *(f"{1000 * x:.0f}" for x in each), file=sys.stderr)
    return seconds


def computed_gain(steps: Steps) -> float:
    """The busiest rank's FLOPs over the mean, each summed over the timed steps: the most that pooling can gain."""
    model = small_llama()
    work = flops_per_sequence(model, model.model)(torch.tensor(steps.lengths[1:], dtype=torch.float64)).sum(2)
    return float(work.amax(1).sum() / work.mean(1).sum())


def uneven(rounds: int, shrink: int) -> Iterator[Row]:
    steps = uneven_steps(rounds, shrink)
    with started([PLAIN, DYNAMIC, FIXED], steps) as runs:
        total = {name: sum(each) for name, each in timed(runs, steps).items()}
    gain = total[PLAIN] / total[DYNAMIC]
    yield "Uneven batches: plain data parallelism's time over dynamic's", gain, ""
    yield "The same, computed from FLOPs for a perfect balance", computed_gain(steps), ""
    yield "The timed gain over the computed one", gain / computed_gain(steps), "at least 0.95"
    yield "Dynamic's time over that of a fixed cp", total[DYNAMIC] / total[FIXED], "at most 1.05"


def slow_link(rounds: int, shrink: int) -> Iterator[Row]:
    """The gradients' all-reduce crosses the link too."""
    if not link.is_private():
        print("The slow link needs Linux, with unshare, ip and tc.", file=sys.stderr)
        return
    steps, config = uneven_steps(rounds, shrink), small_llama().config
    with started([DYNAMIC], steps) as runs:
        one_process = RANKS * sum(timed(runs, steps)[DYNAMIC])
    bytes_per_token = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
    rate = bytes_per_token * sum(steps.tokens[1:]) / (LINK_SHARE * one_process)
    with started([DYNAMIC, *PACKING_PEERS], steps) as runs, link.limited(rate * shrink):
        total = {name: sum(each) for name, each in timed(runs, steps).items()}
    yield f"MB/s of a link on which all K+V take {LINK_SHARE} of the ranks' summed time", rate * shrink / 1e6, ""
    for name in PACKING_PEERS:
        yield f"On that link: {name}'s time over dynamic's", total[name] / total[DYNAMIC], "at least 1.5"


def balanced(rounds: int, shrink: int) -> Iterator[Row]:
    steps = Steps.of("dense", [[[BALANCED_LENGTH // shrink] * SEQUENCES] * RANKS] * (1 + rounds))
    with started([PLAIN, DYNAMIC, PLAIN_AGAIN], steps) as runs:
        seconds = timed(runs, steps)

    def over_plain(name: str) -> float:
        return median(ours / plain for ours, plain in zip(seconds[name], seconds[PLAIN], strict=True))

    yield "Balanced batches: dynamic's time over plain data parallelism's", over_plain(DYNAMIC), "at most 1.02"
    yield "Noise: plain data parallelism's time over its own", over_plain(PLAIN_AGAIN), ""


PARTS = {"uneven": (uneven, 12), "link": (slow_link, 6), "balanced": (balanced, 15)}  # with their rounds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dynamic_training", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(PARTS)}. With none named, all run.")
    parser.add_argument("--rounds", type=int, help="the timed steps of each contender")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the code: the times mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    preload()
    print("| Trainer on two CPU ranks | Figure | Target |\n|---|---|---|", flush=True)
    for part, rounds in map(PARTS.__getitem__, arguments.names or PARTS):
        for measure, figure, target in part(1, 16) if arguments.quick else part(arguments.rounds or rounds, 1):
            print(f"| {measure} | {figure:.3f} | {target} |", flush=True)


if __name__ == "__main__":
    main()
