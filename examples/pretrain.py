"""The loop of `ringspan pretrain`, to copy and change. Run it again, and it resumes.

torchrun --nproc-per-node 8 examples/pretrain.py configs/pretrain.yaml data=corpus.jsonl cp=4
"""

import sys

import torch.distributed as dist

from ringspan import training

Settings = training.PretrainSettings  # configs/pretrain.yaml explains each one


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


def main(run: Settings) -> None:
    """`pretrain` claims the output, checks the settings and the data, and calls `train` for each stage."""
    training.pretrain(run, train)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        main(training.read_settings(Settings, sys.argv[1], sys.argv[2:]))
        dist.destroy_process_group()
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command resumes from the last checkpoint")
