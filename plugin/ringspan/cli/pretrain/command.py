"""`ringspan pretrain`: train on ranks that torchrun, Slurm or the command itself starts."""

import argparse
import math
import os
import signal
import sys
import traceback
from dataclasses import replace
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from ringspan import training
from ringspan.cli.arguments import MOST_LOCAL_RANKS
from ringspan.cli.launcher import FAILED, REFUSED, Ranks, RanksFailed, result_of_rank_0
from ringspan.cli.pretrain import slurm
from ringspan.errors import RingError
from ringspan.files import storage
from ringspan.training.launcher import end_with_torchrun
from ringspan.training.monitoring.trackers import EXTRAS
from ringspan.training.preemption import SIGNALS
from ringspan.training.pretraining.lease import OutputInUse
from ringspan.training.pretraining.settings import PretrainSettings, check_sizes, stage_settings
from ringspan.training.pretraining.status import State, read_status, report_early_end
from ringspan.training.settings import read_settings

FINISHED, STOPPED = 0, os.EX_TEMPFAIL
_EXPLAINED = ValueError, OSError, ImportError, RingError  # their messages need no traceback


def main(args: argparse.Namespace) -> int:
    end_with_torchrun()
    is_launched = "RANK" in os.environ
    try:
        code = _write_starter(args.config) if args.init else _start(args, is_launched)
    except KeyboardInterrupt:
        _complain("interrupted; the same command resumes from the last checkpoint")
        code = STOPPED
    except _EXPLAINED as error:
        _complain(str(error))
        code = REFUSED if isinstance(error, OutputInUse) else FAILED
    except Exception:  # a scheduler still gets the documented code
        traceback.print_exc()
        code = FAILED
    return FINISHED if is_launched and code == STOPPED else code  # torchrun would restart the ranks


def _write_starter(path: Path) -> int:
    if path.exists():
        raise FileExistsError(f"{path} exists already, and stays as it is. Name a new file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    starter = files(__package__).joinpath("starter.yaml").read_text("utf-8")
    if find_spec("tensorboard") is None:  # so that it runs as it is
        starter = starter.replace("trackers: [tensorboard]", "trackers: []".ljust(23))
    path.write_text(starter, "utf-8")
    print(f"Wrote {path}. Set `model` and `data` there, and run: ringspan pretrain {path}")
    return FINISHED


def _start(args: argparse.Namespace, is_launched: bool) -> int:
    settings = _read(args.config, args.changes)
    stages = stage_settings(settings)
    for name in (name for name in settings.trackers if find_spec(name) is None):
        raise ImportError(f'Logging to {name} needs `pip install "ringspan[{EXTRAS[name]}]"`. Or set trackers=[].')
    if not is_launched and slurm.is_task_of_several():
        slurm.become_a_rank()
    if "RANK" in os.environ:
        if args.ranks not in (None, world := int(os.environ["WORLD_SIZE"])):
            raise ValueError(f"--ranks is {args.ranks}, but the launcher has started {world}. Leave it out.")
        return _train_here(settings)
    ranks = _count_ranks(args.ranks, stages)
    # Only a checkpoint tells which stages are finished, and those need not fit these ranks.
    if len(stages) == 1:
        check_sizes(stages[0], ranks)
    return _train_here(settings) if ranks == 1 else _train_on_own_ranks(settings, ranks)


def _read(config: Path, changes: list[str]) -> PretrainSettings:
    """Read the settings. A new output goes beside the config file, so that a resume finds it from any folder."""
    settings = read_settings(PretrainSettings, config, changes)
    if any(change.startswith("output=") for change in changes) or storage.is_remote(settings.output):
        return settings
    output = storage.locate(settings.output)
    return settings if output.exists() else replace(settings, output=str(config.parent.resolve() / output))


def _count_ranks(asked: int | None, stages: list[PretrainSettings]) -> int:
    gpus = torch.cuda.device_count()
    needed = math.lcm(*(run.cp * run.tp * run.pp * run.replicas for run in stages))
    ranks = (gpus or needed) if asked is None else asked
    if not 1 <= ranks <= (gpus or MOST_LOCAL_RANKS):
        limit = f"{gpus} GPUs" if gpus else f"no GPU, and at most {MOST_LOCAL_RANKS} ranks start on a CPU"
        raise ValueError(f"The run asks for {ranks} ranks, but this machine has {limit}.")
    return ranks


def _train_here(settings: PretrainSettings) -> int:
    code = _train(settings)
    dist.destroy_process_group()
    return code


def _train(settings: PretrainSettings) -> int:
    return FINISHED if training.pretrain(settings) else STOPPED


def _train_on_own_ranks(settings: PretrainSettings, count: int) -> int:
    ranks, received = Ranks(count, min(count, torch.cuda.device_count()), _leave_the_process_group), []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        ranks.send_signal(number)

    for number in SIGNALS:
        signal.signal(number, pass_on)
    try:
        (code,) = ranks.run(partial(result_of_rank_0, partial(_train, settings)))
        ranks.dismiss()
        return code
    except RanksFailed as failure:
        pids = ranks.pids
        ranks.kill()
        # While a rank imports, it has no handlers yet.
        is_stopped = failure.is_a(KeyboardInterrupt) or (bool(received) and not failure.kind)
        state: State = "stopped" if is_stopped else "failed"
        if read_status(output := storage.locate(settings.output)).get("pid") in pids:
            report_early_end(output, state, failure.with_its_rank())
        if is_stopped:
            raise KeyboardInterrupt from None
        _complain(
            str(failure) if failure.is_a(*_EXPLAINED) else f"{failure.with_its_rank()}\n{failure.traceback or ''}"
        )
        return REFUSED if failure.is_a(OutputInUse) else FAILED
    finally:
        ranks.kill()


def _leave_the_process_group(rank: int) -> None:
    """Detach a rank from the terminal's Ctrl-C. The command passes it on, and a second one would stop at once."""
    os.setpgid(0, 0)


def _complain(text: str) -> None:
    sys.stderr.write(f"ringspan pretrain: {text.rstrip()}\n")  # one write, or several ranks' lines would be mixed
