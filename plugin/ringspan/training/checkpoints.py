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

    Args:
        folder: Where the checkpoints go, one subfolder for each. The first `save` makes it.
        model: A plain or parallelized model, or a pipeline.
        optimizer: The model's optimizer, made after `parallelize`. None saves and loads the weights alone.
        keep: How many checkpoints to keep.
        **others: More to save, by name, such as a schedule or a data stream. Each has `state_dict` and
            `load_state_dict`, holds only tensors and plain values, and is the same on all ranks.

    Raises:
        ValueError: `keep` is not a whole number of at least 1.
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
        """List the finished checkpoints.

        Returns:
            Their steps, oldest first, and the same on every rank. A folder that does not exist has none.

        Raises:
            CheckpointError: The folder cannot be read.
        """
        with fail_on_all_ranks(CheckpointError):
            names = [path.name for path in self.folder.iterdir()] if self._leads and self.folder.exists() else []
        return sorted(int(name[5:]) for name in gather_objects(names)[0] if re.fullmatch(r"step-\d{8,}", name))

    def save(self, step: int) -> None:
        """Write a checkpoint, and then remove all but the last `keep`.

        Earlier checkpoints stay as they are until this one is whole and on disk.

        Args:
            step: The number of steps done. It must be above that of every checkpoint in the folder.

        Raises:
            ValueError: `step` is not a whole number of at least 0.
            CheckpointError: The folder has a checkpoint that is as new, or some rank could not write.
        """
        earlier, path = self.steps(), self._path(step)
        if earlier and step <= earlier[-1]:
            raise CheckpointError(f"{self._path(earlier[-1])} is not older than step {step}. Load it, or move it away.")
        try:
            self._write(path, step)
        except CheckpointError:
            shutil.rmtree(atomic.partial(path), ignore_errors=True)  # give a full disk its space back
            raise
        with fail_on_all_ranks(CheckpointError, f"Saved {path}, but could not remove an older checkpoint. "):
            for old in [*earlier, step][: -self._keep] if self._leads else ():
                atomic.remove(self._path(old))

    def load(self, step: int | None = None) -> int:
        """Restore the model, the optimizer, the others and the random generators, on any mesh.

        Nothing is changed unless all of the checkpoint's files are sound and fit the run.

        Args:
            step: Which checkpoint to load. None is the newest.

        Returns:
            The checkpoint's step, or 0 if `step` is None and there is no checkpoint yet.

        Raises:
            CheckpointError: There is no checkpoint of `step`, or it is damaged or does not fit the run.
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
        all_weights = set().union(*gather_objects(set(state.weights)))  # a pipeline's ranks have different ones
        with fail_on_all_ranks(CheckpointError, failed):
            if spare := {name for name in stored if name.startswith("model/")} - all_weights:
                raise ValueError(f"It has {min(spare)}, which the model lacks.")
        self._restore_others(small["others"], failed)

        failed = f"Could not finish reading {path}, so do not go on with this model. "
        with fail_on_all_ranks(CheckpointError, failed), _as_ordinary_error():
            dcp.load(state.weights | moments, storage_reader=reader, no_dist=not dist.is_initialized())
            state.restore_optimizer(moments, small["optimizer"])
        with fail_on_all_ranks(CheckpointError, failed):
            restore_random_state(self._model, small["random"])
        return step

    def _path(self, step: int) -> Path:
        if type(step) is not int or step < 0:
            raise ValueError(f"step must be a whole number of at least 0, not {step!r}.")
        return self.folder / f"step-{step:08}"

    def _write(self, path: Path, step: int) -> None:
        """The ranks wait for each other after every block, so each block may rely on all the earlier ones."""
        draft, failed = atomic.partial(path), f"Could not save {path}; earlier checkpoints are untouched. "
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
        with fail_on_all_ranks(CheckpointError, failed), _as_ordinary_error():
            writer = dcp.HuggingFaceStorageWriter(str(draft), save_distributed=True)
            dcp.save(tensors, storage_writer=writer, no_dist=not dist.is_initialized())
        with fail_on_all_ranks(CheckpointError, failed):
            visible = [file.name for file in draft.iterdir()]
        names = list(set().union(*gather_objects(visible)))
        with fail_on_all_ranks(CheckpointError, failed):
            my_share = manifest.describe_my_share(draft, names)
        with fail_on_all_ranks(CheckpointError, failed):
            manifest.write(draft, step, my_share)
            if self._leads:
                atomic.publish(path)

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
def _as_ordinary_error() -> Iterator[None]:
    """torch reports a failed read or write as a BaseException that lists every traceback. Keep the first cause."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise OSError(f"Rank {rank}: {cause}") from error
