"""`training.pretrain`, and the loop that `ringspan pretrain` runs. examples/pretrain.py has that loop to copy."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict

from ringspan import training
from ringspan.training.preemption import SIGNALS
from ringspan.training.pretraining.console import say
from ringspan.training.pretraining.curriculum import Curriculum
from ringspan.training.pretraining.settings import PretrainSettings

Loop = Callable[[training.Stage, training.Progress, training.Preemption], None]


def train(stage: training.Stage, progress: training.Progress, preemption: training.Preemption) -> None:
    run, pipe = stage.settings, stage.make_model()
    optimizer, schedule = stage.make_optimizer(pipe)
    checkpoints = stage.restore(pipe, optimizer, schedule)  # from this stage's newest, or the last of the one before
    if run.evaluate_only:
        stage.validate(pipe, progress, stage.steps.start - 1, preemption)
        return

    progress.restart_clock()
    for step in stage.steps:
        loss = pipe.step(stage.next_batch())
        norm = training.clip_grad_norm(pipe, run.max_grad_norm).item()
        lr = optimizer.param_groups[0]["lr"]
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        training.require_finite(pipe, step, loss=loss, gradient_norm=norm)
        progress.step(step, loss, run.rows * run.seq_len, lr=lr, grad_norm=norm)

        is_last = step == stage.steps[-1]
        if step % run.validate_every == 0 or is_last:
            stage.validate(pipe, progress, step, preemption)
        if preemption.requested():
            checkpoints.save(step, record=stage.record)
            return
        if step % run.save_every == 0 or is_last:
            checkpoints.save(step, background=run.save_in_background, record=stage.record)

    checkpoints.wait()
    if stage.is_last:
        stage.export(pipe)


def pretrain(settings: PretrainSettings, loop: Loop = train) -> bool:
    """Run what is left of a pretraining run, and keep its status.json. Every rank must call it, on its main thread.

    Args:
        settings: The run's settings.
        loop: Trains one stage. The default is the one in examples/pretrain.py.

    Returns:
        Whether the run is finished. If not, a signal has stopped it, and the same call goes on.

    Raises:
        ValueError: The settings or the data are not valid, or the run has diverged.
        OSError: Another job owns the output, or files cannot be read or written.
        KeyboardInterrupt: A signal has come before the first step, or Ctrl-C has come twice.
    """
    with ExitStack() as stack:
        with _interruptible():
            curriculum = stack.enter_context(Curriculum(settings))
            trackers = {"trackers": settings.trackers, "project": settings.project, "config": asdict(settings)}
            progress = training.Progress(curriculum.steps, curriculum.logs, curriculum.done, **trackers)  # type: ignore[arg-type]
        with training.Preemption() as preemption, closing(progress):
            for stage in curriculum:
                loop(stage, progress, preemption)
                if preemption.requested():
                    break
            is_finished = not preemption.requested() if settings.evaluate_only else curriculum.is_finished
    if not is_finished:
        say("stopped by a signal; the same command goes on, and no step is lost")
    return is_finished


@contextmanager
def _interruptible() -> Iterator[None]:
    """Make every stop signal act as Ctrl-C in the block. Before the first step there is nothing to save."""
    earlier = {number: signal.signal(number, signal.default_int_handler) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
