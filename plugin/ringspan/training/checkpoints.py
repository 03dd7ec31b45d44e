"""Sharded checkpoints that survive a crash and resume on any mesh. docs/pretraining.md states the format."""

import copy
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world
from ringspan.training import atomic, manifest
from ringspan.training.state import ShardedState, random_states, restore_random_state

_SMALL_STATE = "state.pt"


class CheckpointError(OSError):
    """A checkpoint could not be written, is damaged, or does not fit the run. It is raised on every rank."""


class Checkpoints:
    """The last `keep` checkpoints of a run, in a folder that all ranks share. Every rank makes every call.

    `model` is plain, parallelized or a pipeline. `others`, such as a schedule or a data stream, have
    `state_dict` and `load_state_dict`, and are the same on all ranks.
    """

    def __init__(
        self, folder: str | Path, model: nn.Module, optimizer: Optimizer | None = None, *, keep: int = 2, **others: Any
    ) -> None:
        if type(keep) is not int or keep < 1:
            raise ValueError(f"keep must be a whole number of at least 1, not {keep!r}.")
        self.folder = Path(folder)
        self._model, self._optimizer, self._keep, self._others = model, optimizer, keep, others
        self._leads = rank_and_world()[0] == 0

    def steps(self) -> list[int]:
        """The steps that have a finished checkpoint, oldest first."""
        with fail_on_all_ranks(CheckpointError):
            names = [path.name for path in self.folder.iterdir()] if self._leads and self.folder.exists() else []
        return sorted(int(name[5:]) for name in gather_objects(names)[0] if re.fullmatch(r"step-\d{8,}", name))

    def save(self, step: int) -> None:
        """Earlier checkpoints stay as they are until this one is whole and on disk."""
        earlier, path = self.steps(), self._path(step)
        if earlier and step <= earlier[-1]:
            raise CheckpointError(f"{self._path(earlier[-1])} is not older than step {step}. Load it, or move it away.")
        draft, failed = atomic.partial(path), f"Could not save {path}; earlier checkpoints are untouched. "
        try:
            with fail_on_all_ranks(CheckpointError, failed):
                state = ShardedState(self._model, self._optimizer)
                tensors = state.weights | state.moments()
            randomness = random_states(self._model)
            with fail_on_all_ranks(CheckpointError, failed):
                if self._leads:
                    self._start(draft, {"random": randomness, "optimizer": state.hyperparameters()})
            with fail_on_all_ranks(CheckpointError, failed):
                if not draft.is_dir():
                    raise ValueError("The folder must be on a file system that all machines share.")
            with _naming_the_cause(failed):
                writer = dcp.HuggingFaceStorageWriter(str(draft), save_distributed=True)
                dcp.save(tensors, storage_writer=writer, no_dist=not dist.is_initialized())
            names = gather_objects([file.name for file in draft.iterdir()])
            with fail_on_all_ranks(CheckpointError, failed):
                my_share = manifest.describe_my_share(draft, list(set().union(*names)))
            with fail_on_all_ranks(CheckpointError, failed):
                manifest.write(draft, step, my_share)
                if self._leads:
                    atomic.publish(path)
        except CheckpointError:
            shutil.rmtree(draft, ignore_errors=True)  # give a full disk its space back
            raise
        with fail_on_all_ranks(CheckpointError, f"Saved {path}, but could not remove an older checkpoint. "):
            for old in [*earlier, step][: -self._keep] if self._leads else ():
                atomic.remove(self._path(old))

    def load(self, step: int | None = None) -> int:
        """Restore the newest checkpoint, or that of `step`, and return its step: 0 if there is none yet.

        Nothing is changed unless all of its files are sound and fit the run.
        """
        steps = self.steps()
        if step is None and not steps:
            return 0
        step = steps[-1] if step is None else step
        if step not in steps:
            raise CheckpointError(f"{self.folder} has no checkpoint of step {step}, only of the steps {steps}.")
        path = self._path(step)
        older = [self._path(other).name for other in steps if other < step]
        remedy = f" (move it away to resume from {older[-1]})" if older else ""
        with fail_on_all_ranks(CheckpointError, f"Cannot load {path}{remedy}. "):
            manifest.verify(path, step)

        failed = f"Cannot load {path} into this run. "
        with fail_on_all_ranks(CheckpointError, failed):
            reader = dcp.HuggingFaceStorageReader(str(path))
            stored: Any = reader.read_metadata().state_dict_metadata
            small = torch.load(path / _SMALL_STATE, map_location="cpu", weights_only=True)
            state = ShardedState(self._model, self._optimizer)
            self._check_fit(state, stored, small)
            moments = state.empty_moments(stored)
        if spare := {name for name in stored if name.startswith("model/")}.difference(
            *gather_objects(set(state.weights))
        ):
            raise CheckpointError(f"{failed}It has {min(spare)}, which the model lacks.")
        self._restore_others(small["others"], failed)
        with _naming_the_cause(f"Could not finish reading {path}, so do not go on with this model. "):
            dcp.load(state.weights | moments, storage_reader=reader, no_dist=not dist.is_initialized())
        state.restore_optimizer(moments, small["optimizer"])
        restore_random_state(self._model, small["random"])
        return step

    def _path(self, step: int) -> Path:
        if type(step) is not int or step < 0:
            raise ValueError(f"step must be a whole number of at least 0, not {step!r}.")
        return self.folder / f"step-{step:08}"

    def _start(self, draft: Path, small: dict[str, Any]) -> None:
        for leftover in self.folder.glob(f"step-*{atomic.PARTIAL}"):
            shutil.rmtree(leftover)
        draft.mkdir(parents=True)
        others = {name: other.state_dict() for name, other in self._others.items()}
        with (draft / _SMALL_STATE).open("wb") as file:
            torch.save(small | {"optimizer class": type(self._optimizer).__name__, "others": others}, file)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(draft / _SMALL_STATE):
            raise ValueError(f"A state_dict holds a {unsafe[0]}. Only tensors and plain values can be loaded safely.")

    def _check_fit(self, state: ShardedState, stored: dict[str, Any], small: dict[str, Any]) -> None:
        for name, weight in state.weights.items():
            if name not in stored:
                raise ValueError(f"It lacks {name}.")
            if stored[name].size != weight.shape:
                raise ValueError(f"Its {name} is {list(stored[name].size)}, but the model's is {list(weight.shape)}.")
        for name in self._others.keys() - small["others"].keys():
            raise ValueError(f"It has no state for {name!r}, only for {sorted(small['others'])}.")
        own, saved = state.hyperparameters(), small["optimizer"]
        if self._optimizer is None:
            return
        if len(own) != len(saved):
            raise ValueError(f"Its optimizer has {len(saved)} parameter groups, and this one has {len(own)}.")
        if (kind := type(self._optimizer).__name__) != small["optimizer class"]:
            raise ValueError(f"Its optimizer is {small['optimizer class']}, not {kind}.")

    def _restore_others(self, saved: dict[str, Any], failed: str) -> None:
        before = {name: copy.deepcopy(other.state_dict()) for name, other in self._others.items()}
        try:
            with fail_on_all_ranks(CheckpointError, failed):
                for name, other in self._others.items():
                    other.load_state_dict(saved[name])
        except CheckpointError:
            for name, other in self._others.items():
                other.load_state_dict(before[name])
            raise


@contextmanager
def _naming_the_cause(prefix: str) -> Iterator[None]:
    """torch raises on all ranks, but with a BaseException that lists every traceback."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise CheckpointError(f"{prefix}Rank {rank}: {cause}") from error
