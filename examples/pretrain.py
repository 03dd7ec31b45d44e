"""Pretrain a causal language model on long packed rows. Run it again, on any mesh, and it resumes.

torchrun --nproc-per-node 8 examples/pretrain.py configs/pretrain.yaml data=corpus.jsonl cp=4
"""

import sys
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, get_scheduler
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import ringspan
from ringspan import training


def count(default: int, least: int = 1) -> int:
    return field(default=default, metadata={"least": least})


@dataclass
class Settings:
    """configs/pretrain.yaml explains each of these."""

    model: str
    data: str
    output: str = "outputs/pretrained"
    from_scratch: bool = True
    config: dict = field(default_factory=dict)
    rope_scaling: dict = field(default_factory=dict)
    text_field: str = "text"
    seq_len: int = count(8192, least=2)
    rows: int = count(8)
    microbatches: int = count(1)
    cp: int = count(1)
    tp: int = count(1)
    pp: int = count(1)
    replicas: int = count(1)
    bf16: bool = True
    recompute: bool = True
    options: dict = field(default_factory=dict)
    steps: int = count(1000)
    lr: float = 6e-4
    warmup_steps: int = 100
    final_lr_share: float = 0.1
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    seed: int = 0
    validation_tokens: int = count(262144)
    validate_every: int = count(100)
    save_every: int = count(100)
    keep: int = count(2)


def model_config(run: Settings) -> PreTrainedConfig:
    config, unknown = AutoConfig.from_pretrained(
        run.model, return_unused_kwargs=True, trust_remote_code=False, **run.config
    )
    if misspelt := unknown.keys() & run.config.keys():
        raise ValueError(f"The config of {run.model} has no {min(misspelt)!r}.")
    if run.rope_scaling:
        if "rope_type" not in (getattr(config, "rope_parameters", None) or {}):
            raise ValueError(f"{run.model} has no single RoPE to scale. Set its rope_parameters under `config`.")
        config.rope_parameters |= run.rope_scaling
        config.standardize_rope_params()  # notes the length that the model had, before it grows
        try:
            config.validate_rope()
            ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
        except (KeyError, TypeError) as error:
            raise ValueError(f"rope_scaling: {error}. Its rope_type is one of {list(ROPE_INIT_FUNCTIONS)}.") from None
    if run.rope_scaling.get("rope_type") != "dynamic":  # which scales by how far a row exceeds this
        config.max_position_embeddings = max(config.max_position_embeddings, run.seq_len)
    return config


def main(run: Settings) -> None:
    mesh, output = ringspan.init_mesh(cp=run.cp, tp=run.tp, pp=run.pp), Path(run.output)
    say = print if dist.get_rank() == 0 else lambda *_: None
    if run.rows % (mesh["dp"].size() * run.microbatches):
        raise ValueError(f"dp x microbatches = {mesh['dp'].size()} x {run.microbatches} must divide rows={run.rows}.")
    config, tokenizer = model_config(run), AutoTokenizer.from_pretrained(run.model, trust_remote_code=False)
    documents = training.tokenize(run.data, tokenizer, output / "tokens", run.text_field)
    documents, held_out = documents.hold_out(max(run.validation_tokens, run.seq_len))
    stream = training.PackedStream(documents, mesh, run.rows, run.seq_len, run.seed)

    torch.manual_seed(run.seed + mesh.get_local_rank("dp"))  # for dropout; the weights follow rank 0's seed
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    say(f"{model.num_parameters():,} weights, {documents.tokens:,} tokens, pp x dp x cp x tp = {mesh.shape}")
    flops = training.flops_per_token(model)
    if run.recompute:
        model.gradient_checkpointing_enable()
    pipe = ringspan.pipeline(
        model,
        mesh,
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
    checkpoints = training.Checkpoints(
        output / "checkpoints", pipe, optimizer, keep=run.keep, schedule=schedule, data=stream
    )
    if done := checkpoints.load():
        say(f"resuming after step {done}")

    @torch.no_grad()
    def validation_loss() -> torch.Tensor:
        batches = training.PackedStream(held_out, mesh, run.rows, run.seq_len)
        pipe.eval()
        losses = [pipe.step(batch) for batch in islice(batches, max(1, held_out.tokens // (run.rows * run.seq_len)))]
        pipe.train()
        return torch.stack(losses).mean()

    progress = training.Progress(run.steps, output / "logs", done)
    for step, batch in zip(range(done + 1, run.steps + 1), stream, strict=False):
        loss = pipe.step(batch)
        norm = training.clip_grad_norm(pipe, run.max_grad_norm).item()
        if not norm < float("inf"):
            raise ValueError(f"The gradient's norm is {norm} at step {step}. The last checkpoint is from before that.")
        lr = schedule.get_last_lr()[0]
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.step(step, loss, run.rows * run.seq_len, flops(batch["position_ids"]), lr=lr, grad_norm=norm)
        if step % run.validate_every == 0 or step == run.steps:
            progress.validation(step, validation_loss())
        if step % run.save_every == 0 or step == run.steps:
            checkpoints.save(step)

    pipe.save_pretrained(output / "model")  # every rank takes part, and rank 0 writes
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(output / "model")
    say(f"saved to {output / 'model'}")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        main(training.read_settings(Settings, sys.argv[1], sys.argv[2:]))
        dist.destroy_process_group()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command resumes from the last checkpoint")
