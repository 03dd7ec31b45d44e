"""Sharded checkpoints that survive a crash and resume on any mesh. docs/checkpoints.md states the format."""

import copy
import io
import json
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
from ringspan.comm.timeouts import patient_group, prompt_group
from ringspan.files import manifest, storage
from ringspan.files.shard_files import reader_of
from ringspan.training.checkpoints.folder import CheckpointError, Folder
from ringspan.training.checkpoints.snapshot import Snapshot, local_slices
from ringspan.training.checkpoints.state import TrainingState, random_states, restore_random_state
from ringspan.training.checkpoints.writer import could_not_save

_SMALL_STATE, _RECORD = "state.pt", "record.json"


class Checkpoints:
    """The last `keep` checkpoints of a run, in a folder that all ranks share. Every rank makes every call.

    Args:
        folder: Where the checkpoints go, one subfolder for each. It may be a URL. The first `save` makes it.
        model: A plain or parallelized model, or a pipeline.
        optimizer: The model's optimizer, made after `parallelize`. None saves and loads the weights alone.
        keep: How many checkpoints to keep.
        **others: More to save, by name, such as an LR scheduler or a data stream. Each has `state_dict` and
            `load_state_dict`, holds only tensors and plain values, and is the same on all ranks.

    Raises:
        ValueError: `keep` is not a whole number of at least 1.
    """

    def __init__(
        self, folder: str | Path, model: nn.Module, optimizer: Optimizer | None = None, *, keep: int = 2, **others: Any
    ) -> None:
        if type(keep) is not int or keep < 1:
            raise ValueError(f"keep must be a whole number of at least 1, not {keep!r}.")
        self.folder = storage.locate(folder)
        self._model, self._optimizer, self._keep, self._others = model, optimizer, keep, others
        self._snapshot: Snapshot | None = None  # background saves use its memory again
        self._listed: list[int] | None = None  # the steps in a bucket, so that a save need not wait for its answer

    def steps(self) -> list[int]:
        """List the finished checkpoints, after waiting for one that is being written.

        Returns:
            Their steps, oldest first, and the same on every rank. A folder that does not exist has none.

        Raises:
            CheckpointError: The folder cannot be read, or a background save has failed.
        """
        self._listed = None
        steps = Folder(self.folder).steps(prompt_group())
        self._listed = list(steps) if storage.is_remote(self.folder) else None
        return steps

    def save(self, step: int, *, background: bool = False, record: dict[str, Any] | None = None) -> None:
        """Write a checkpoint, and then remove all but the last `keep`.

        Earlier checkpoints stay as they are until this one is complete and on disk.

        Args:
            step: The number of steps done. It must be above that of every checkpoint in the folder.
            background: Return once the state is copied to the host, and write while training goes on. The next
                call of any method waits for that, and so does the end of the program. The copy's memory is kept
                for the next save.
            record: Anything to store with the checkpoint as JSON, such as the run's settings. Rank 0's is stored.

        Raises:
            ValueError: `step` is not a whole number of at least 0.
            CheckpointError: The folder has a checkpoint that is as new, a weight is not finite, some rank could
                not write, or the background save before this one has failed.
            RingError: A rank did not arrive within the timeout.
        """
        folder, ranks = Folder(self.folder), prompt_group()
        if self._listed is not None:
            self.wait()
        earlier, path = self.steps() if self._listed is None else self._listed, folder.path(step)
        if earlier and step <= earlier[-1]:
            raise CheckpointError(
                f"{folder.path(earlier[-1])} is not older than step {step}. Load it, or move it away."
            )
        randomness = random_states(self._model)
        with fail_on_all_ranks(CheckpointError, could_not_save(path), ranks):
            state = TrainingState(self._model, self._optimizer)
            state.require_finite()
            slices = local_slices(state.weights | state.moments())
            files = self._small_files(state, randomness, record) if rank_and_world()[0] == 0 else {}
        snapshot = self._snapshot or Snapshot(pinned=background)
        self._snapshot = snapshot if background else self._snapshot
        my_share = snapshot.my_share(slices)
        with fail_on_all_ranks(CheckpointError, could_not_save(path), ranks):
            snapshot.take(my_share)
        folder.start_writing(step, files | snapshot.files(), outdated=[*earlier, step][: -self._keep])
        self._listed = None if self._listed is None else [*earlier, step][-self._keep :]
        if not background:
            self.wait()

    def wait(self) -> None:
        """Wait until a background save is on disk. Without one, the ranks only wait for each other.

        Raises:
            CheckpointError: Some rank could not write. Earlier checkpoints are untouched.
        """
        listed, self._listed = self._listed, None  # unknown after a failure
        Folder(self.folder).wait(prompt_group())
        self._listed = listed

    def load(self, step: int | None = None, *, verified: bool = False) -> int:
        """Restore the model, the optimizer, the others and the random generators, on any mesh.

        Nothing is changed unless all of the checkpoint's files are sound and fit the run.

        Args:
            step: Which checkpoint to load. None is the newest.
            verified: Skip the checksums, because `set_aside_damaged` has just compared them.

        Returns:
            The checkpoint's step, or 0 if `step` is None and there is no checkpoint yet.

        Raises:
            CheckpointError: There is no checkpoint of `step`, or it is damaged or does not fit the run.
        """
        folder, self._listed = Folder(self.folder), None
        steps = folder.steps(patient_group())
        if step is None and not steps:
            return 0
        step = steps[-1] if step is None else step
        if step not in steps:
            raise CheckpointError(f"{self.folder} has no checkpoint of step {step}, only of the steps {steps}.")
        path = folder.path(step)
        with fail_on_all_ranks(CheckpointError, _cannot_load(folder, step, steps)):
            if not verified:
                manifest.verify(path, step)

        failed = f"Cannot load {path} into this run. "
        with fail_on_all_ranks(CheckpointError, failed):
            reader = reader_of(path)
            stored: Any = reader.read_metadata().state_dict_metadata
            small = read_small_state(path)
            state = TrainingState(self._model, self._optimizer)
            self._check_fit(state, stored, small)
            moments = state.empty_moments(stored)
        all_weights = set().union(*gather_objects(set(state.weights)))  # a pipeline's ranks have different ones
        with fail_on_all_ranks(CheckpointError, failed):
            if spare := {name for name in stored if name.startswith("model/")} - all_weights:
                raise ValueError(f"It has {min(spare)}, which the model lacks.")
        self._restore_others(small["others"], failed)

        failed = f"Could not finish reading {path}, so do not go on with this model. "
        with fail_on_all_ranks(CheckpointError, failed), _as_ordinary_error():
            alone = not dist.is_initialized()
            dcp.load(state.weights | moments, storage_reader=reader, process_group=patient_group(), no_dist=alone)
            state.restore_optimizer(moments, small["optimizer"])
        with fail_on_all_ranks(CheckpointError, failed):
            restore_random_state(self._model, small["random"])
        return step

    def _small_files(self, state: TrainingState, randomness: list[Any], record: Any) -> dict[str, Any]:
        """Serialize all but the weights and moments now, so that further training cannot change it."""
        small = {
            "random": randomness,
            "optimizer": state.hyperparameters(),
            "optimizer class": type(self._optimizer).__name__,
            "others": {name: other.state_dict() for name, other in self._others.items()},
        }
        torch.save(small, buffer := io.BytesIO())
        buffer.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
            raise ValueError(f"A state_dict holds a {unsafe[0]}. Only tensors and plain values can be loaded safely.")
        files = {_SMALL_STATE: [buffer.getvalue()]}
        return files if record is None else files | {_RECORD: [json.dumps(record, indent=1).encode()]}

    def _check_fit(self, state: TrainingState, stored: dict[str, Any], small: dict[str, Any]) -> None:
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


def read_small_state(checkpoint: Path) -> dict[str, Any]:
    """All of a checkpoint that is no weight and no moment."""
    return torch.load(io.BytesIO(storage.read(checkpoint / _SMALL_STATE)), map_location="cpu", weights_only=True)


def set_aside_damaged(folder: str | Path) -> list[str]:
    """Rename the newest checkpoints while they are damaged, so that `load` finds a sound one. Every rank must call it.

    Args:
        folder: The folder of `Checkpoints`, to which no other job may be writing.

    Returns:
        A line to print for each checkpoint that has been set aside.

    Raises:
        CheckpointError: The folder cannot be read, or none of its checkpoints is sound. Nothing is renamed then.
    """
    checkpoints = Folder(storage.locate(folder))
    steps, faults = checkpoints.steps(patient_group()), {}
    for step in reversed(steps):
        with fail_on_all_ranks(CheckpointError, _cannot_load(checkpoints, step, steps)):
            found = manifest.find_damage(checkpoints.path(step), step)
        if not (fault := next(filter(None, gather_objects(found)), None)):
            break
        faults[step] = fault
    if steps and len(faults) == len(steps):
        raise CheckpointError(
            f"Cannot load {checkpoints.path(steps[-1])}, and there is no intact checkpoint before it. "
            f"{faults[steps[-1]]} Restore it from a copy, or move {folder} away to start again."
        )
    return [
        f"The checkpoint of step {step} is set aside as {checkpoints.set_aside(step)}. {fault}"
        for step, fault in faults.items()
    ]


def newest_record(folder: str | Path) -> tuple[int, dict[str, Any] | None]:
    """Read what the newest checkpoint was given as its `record`, with no model. Every rank must call it.

    Args:
        folder: The folder of `Checkpoints`.

    Returns:
        The checkpoint's step and its record, which is None if it has none. With no checkpoint, (0, None).

    Raises:
        CheckpointError: The folder cannot be read, or the newest checkpoint is damaged.
    """
    checkpoints = Folder(storage.locate(folder))
    steps = checkpoints.steps(patient_group())
    if not steps:
        return 0, None
    with fail_on_all_ranks(CheckpointError, _cannot_load(checkpoints, steps[-1], steps)):
        text = manifest.read(checkpoints.path(steps[-1]), steps[-1], _RECORD)
    return steps[-1], None if text is None else json.loads(text)


def _cannot_load(folder: Folder, step: int, steps: list[int]) -> str:
    older = [folder.path(other).name for other in steps if other < step]
    remedy = f" (move it away to resume from {older[-1]})" if older else ""
    return f"Cannot load {folder.path(step)}{remedy}. "


@contextmanager
def _as_ordinary_error() -> Iterator[None]:
    """torch reports a failed read as a BaseException that lists every traceback. Keep the first cause."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise OSError(f"Rank {rank}: {cause}") from error
