"""Pretrain a causal language model on long packed rows, or extend its context. Run it again, and it resumes.

torchrun --nproc-per-node 8 examples/pretrain.py configs/pretrain.yaml data=corpus.jsonl cp=4
"""

import sys
from contextlib import closing
from dataclasses import asdict

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, get_scheduler

import ringspan
from ringspan import training

Settings = training.PretrainSettings  # configs/pretrain.yaml explains each one


def train(stage: training.Stage, progress: training.Progress, preemption: training.Preemption) -> None:
    run = stage.settings
    torch.manual_seed(run.seed + stage.mesh.get_local_rank("dp"))  # for dropout; the weights follow rank 0's seed
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(stage.config, dtype=torch.float32, trust_remote_code=False)
    if run.recompute:
        model.gradient_checkpointing_enable()
    pipe = ringspan.pipeline(
        model,
        stage.mesh,
        run.microbatches,
        replicas=run.replicas,
        compute_dtype=torch.bfloat16 if run.bf16 else None,
        weights=None if run.from_scratch else run.model,
        **run.options,
    )
    groups = [
        {"params": [weight for weight in pipe.parameters() if weight.ndim > 1], "weight_decay": run.weight_decay},
        {"params": [weight for weight in pipe.parameters() if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, run.lr, betas=(0.9, 0.95), fused=True)
    decay = {"min_lr_rate": run.final_lr_share}
    schedule = get_scheduler("cosine_with_min_lr", optimizer, run.warmup_steps, run.steps, decay)
    checkpoints = stage.restore(pipe, optimizer, schedule)  # from this stage's newest, or the last of the one before
    if run.evaluate_only:
        stage.validate(pipe, progress, stage.steps.start - 1, preemption)
        return

    progress.restart_clock()
    for step in stage.steps:
        loss = pipe.step(next(stage.stream) | stage.keywords)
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
    curriculum = training.Curriculum(run)  # checks every stage, and compares the settings with the checkpoint's
    progress = training.Progress(
        curriculum.steps,
        curriculum.logs,
        curriculum.done,
        trackers=run.trackers,
        project=run.project,
        config=asdict(run),
    )
    with closing(progress), training.Preemption() as preemption:
        for stage in curriculum:
            train(stage, progress, preemption)
            if preemption.requested():
                if dist.get_rank() == 0:
                    print("stopped by a signal; the same command goes on, and no step is lost")
                break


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
