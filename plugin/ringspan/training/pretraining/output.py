"""A run's output, while this job owns it."""

import weakref
from typing import Any

from ringspan.comm.failures import fail_on_all_ranks, rank_and_world
from ringspan.comm.timeouts import patient_group
from ringspan.files import storage
from ringspan.training.checkpoints.folder import Folder
from ringspan.training.checkpoints.store import Checkpoints
from ringspan.training.pretraining.lease import Lease, OutputInUse
from ringspan.training.pretraining.status import report_early_end, write_status


class RunOutput:
    """A run's output folder. Rank 0 holds its lease, and every rank makes every call.

    Attributes:
        path: The folder or URL.
        is_finished: Whether all steps are done and exported.
    """

    def __init__(self, path: str) -> None:
        self.path = storage.locate(path)
        self.checkpoints = self.path / "checkpoints"
        self.is_finished = self._is_owned = False
        self._lease = Lease(self.path) if rank_and_world()[0] == 0 else None

    def claim(self) -> None:
        with fail_on_all_ranks(None):
            if self._lease:
                weakref.finalize(self, self._lease.release)
                try:
                    self._lease.acquire()
                    write_status(self.path, "running")
                except OutputInUse:
                    raise
                except OSError as error:
                    raise OSError(f"Cannot write to {self.path}: {str(error).rstrip('.')}. Check `output`.") from error
        self._is_owned = True

    def require_ownership(self) -> None:
        try:
            with fail_on_all_ranks(None, group=patient_group()):
                if self._lease:
                    self._lease.require()
        except OutputInUse:
            self._is_owned = False  # the status is now the other job's
            raise

    def close(self, error: BaseException | None) -> None:
        """Report how the run has ended, and let the next job in. After an error there is no collective."""
        if not self._is_owned:
            return
        self._is_owned = False
        try:
            if isinstance(error, KeyboardInterrupt):
                report_early_end(self.path, "stopped", "A signal has stopped the run between two checkpoints.")
            elif error:
                report_early_end(self.path, "failed", str(error) or repr(error))
                Folder(self.checkpoints).finish_alone()
            else:
                with fail_on_all_ranks(OSError):
                    if self._lease and self.is_finished:
                        write_status(self.path, "finished")
                    elif self._lease:
                        write_status(self.path, "stopped", "Steps are left. The same command goes on.")
        finally:
            if self._lease:
                self._lease.release()


class OwnedCheckpoints(Checkpoints):
    """Checkpoints that require the output's lease, because a save removes the older ones."""

    def __init__(self, output: RunOutput, *args: Any, **kwargs: Any) -> None:
        super().__init__(output.checkpoints, *args, **kwargs)
        self._output = output
        self.steps()  # now, so that no save waits for a bucket's listing

    def save(self, step: int, **kwargs: Any) -> None:
        self._output.require_ownership()
        super().save(step, **kwargs)
