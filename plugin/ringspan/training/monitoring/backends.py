"""TensorBoard and Weights & Biases, through accelerate's trackers, for `ringspan.training.Progress`."""

import logging
import os
import threading
import uuid
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from accelerate import tracking

from ringspan.training.monitoring.log_upload import WANDB_RUN_ID
from ringspan.training.monitoring.trackers import PATIENCE_AT_THE_END


class _PlainLogger(logging.LoggerAdapter):
    """Stands in for accelerate's logger, which refuses to work without a `PartialState`.

    Making that state on rank 0 would set its device and its threads, and fix the settings of any later `Accelerator`.
    """

    def log(self, *args: Any, **kwargs: Any) -> None:
        (_accelerates_logger if tracking.PartialState._shared_state else self.logger).log(*args, **kwargs)


_accelerates_logger = tracking.logger
tracking.logger = _PlainLogger(_accelerates_logger.logger)


class TensorBoard(tracking.TensorBoardTracker):
    """Events go straight into `logs`. The settings are left out, as TensorBoard would show them as another run."""

    main_process_only = False  # `Progress` makes trackers on rank 0 alone

    def __init__(self, logs: Path, done: int) -> None:
        import_module("torch.utils.tensorboard")  # a missing package is an error now, and not a warning later
        super().__init__("", logs, purge_step=done + 1)

    def start(self) -> None:
        _quieten_writer_threads()
        super().start()


def _quieten_writer_threads() -> None:
    """Silence the traceback of a writer's dying thread. The writer's next call raises the same error."""

    def report(failure: Any) -> None:
        if not type(failure.thread).__module__.startswith("tensorboard."):
            report_others(failure)

    if (report_others := threading.excepthook).__module__ != __name__:
        threading.excepthook = report


class WandB(tracking.WandBTracker):
    """The run's ID is kept in `logs`, so that a resumed run goes on in the same W&B run."""

    main_process_only = False

    def __init__(self, logs: Path | None, done: int, project: str | None, config: Mapping[str, Any] | None) -> None:
        import_module("wandb")
        # Without a limit, W&B waits for a lost network for ever, and the job keeps its GPUs.
        settings = {"finish_timeout": PATIENCE_AT_THE_END - 10, "finish_timeout_raises": True}
        super().__init__(project or os.environ.get("WANDB_PROJECT", "ringspan"), settings=settings)
        self._logs, self._resumes, self._config = logs, done > 0, dict(config or {})

    def start(self) -> None:
        if self._logs is not None:
            self._logs.mkdir(parents=True, exist_ok=True)
            self.init_kwargs |= {"dir": str(self._logs), "id": self._run_id(self._logs), "resume": "allow"}
        super().start()
        self.run.define_metric("*", step_metric="step")
        self.store_init_configuration(self._config)

    def log(self, values: dict[str, float], step: int) -> None:
        # W&B's own step may never go back, so it would drop the steps that a resumed run does again.
        super().log(values | {"step": step})

    def _run_id(self, logs: Path) -> str:
        file = logs / WANDB_RUN_ID
        earlier = file.read_text().strip() if self._resumes and file.exists() else None
        run_id = os.environ.get("WANDB_RUN_ID") or earlier or uuid.uuid4().hex[:12]
        if run_id != earlier:
            file.write_text(run_id)
        return run_id
