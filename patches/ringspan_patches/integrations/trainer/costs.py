"""A meter's figures in each of a trainer's training logs."""

from typing import Any

import torch.distributed as dist

from ringspan.training.monitoring.meter import Meter
from ringspan_patches.integrations.patching import Function, wrap_method

PREFIX = "ringspan/"


class CostLog:
    """Adds the ring's costs to a trainer's logs. It wraps the instance's methods, which subclasses override."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._meter: Meter | None = None
        self._is_due = False  # all ranks are about to log a step. A subclass may call `log` on one rank alone.
        wrap_method(trainer, "train", self._train)
        wrap_method(trainer, "get_batch_samples", self._start_with_the_first_batch)
        wrap_method(trainer, "_maybe_log_save_evaluate", self._between_steps)
        wrap_method(trainer, "log", self._log)

    def _train(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return plain(*args, **kwargs)
        finally:
            self._meter = None

    def _start_with_the_first_batch(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        # Trainer's logging uses the default group anyway, and NCCL would set memory aside for another.
        self._meter = self._meter or Meter(dist.group.WORLD if dist.is_initialized() else None)
        return plain(*args, **kwargs)

    def _between_steps(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        if self._meter is None:
            return plain(*args, **kwargs)
        control = self._trainer.control
        self._is_due, saves_or_evaluates = control.should_log, control.should_save or control.should_evaluate
        needs_a_barrier = saves_or_evaluates and not control.should_training_stop
        try:
            with self._meter.paused():
                result = plain(*args, **kwargs)
                # Rank 0 may still be busy, as with an upload. In the next step, that would look like a slow link.
                if needs_a_barrier:
                    self._trainer.accelerator.wait_for_everyone()
                return result
        finally:
            self._is_due = False

    def _log(self, plain: Function, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if self._meter and self._is_due and "loss" in logs:
            self._is_due = False
            logs |= {PREFIX + name: value for name, value in self._meter.read().as_dict().items()}
        return plain(logs, *args, **kwargs)
