"""Distil a long-context teacher into a student that has the same tokenizer, with a loss that is written by hand.

accelerate launch --config_file configs/torch.yaml examples/distil.py TEACHER STUDENT DATA --seq-len 131072
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringspan
from ringspan.training import PackedRows, Progress, require_finite


def distillation_loss(student: Tensor, teacher: Tensor, labels: Tensor, temperature: float, alpha: float) -> Tensor:
    """From logits [rows, length, vocabulary]. Nothing here knows that each rank holds only its own tokens of them."""
    student, teacher, targets = student[:, :-1].float(), teacher[:, :-1].float(), labels[:, 1:]
    log_student, log_teacher = ((logits / temperature).log_softmax(-1) for logits in (student, teacher))
    divergence = kl_div(log_student, log_teacher, log_target=True, reduction="none").sum(-1)
    soft = temperature**2 * divergence[targets != -100].mean()
    hard = cross_entropy(student.flatten(0, 1), targets.flatten())
    return alpha * soft + (1 - alpha) * hard


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("teacher", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("student", help="the same, for the model that is trained")
    parser.add_argument("data", help="a file, a folder, a glob, a URL, or a data set on the hub")
    parser.add_argument("--format", default="auto", help="text, jsonl, json, csv, tsv, parquet or arrow")
    parser.add_argument("--control-tokens", action="store_true", help="encode <|im_start|> in the data as that token")
    parser.add_argument("--output", type=Path, default="outputs/distilled", help="where the student is saved")
    parser.add_argument("--seq-len", type=int, default=2048, help="tokens in a row")
    parser.add_argument("--cp", type=int, default=os.environ.get("WORLD_SIZE", "1"), help="ranks in a ring")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--lr", type=float, default=5e-5, help="AdamW's learning rate")
    parser.add_argument("--temperature", type=float, default=2.0, help="divides both models' logits")
    parser.add_argument("--alpha", type=float, default=0.9, help="the teacher's share of the loss")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations to save memory")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    if args.steps < 1 or not args.temperature > 0 or not 0 <= args.alpha <= 1:
        raise ValueError("--steps and --temperature must be above 0, and --alpha from 0 to 1.")
    mesh = ringspan.init_mesh(cp=args.cp)
    device, replica, replicas = mesh.device_type, mesh.get_local_rank("dp"), mesh["dp"].size()
    names = args.teacher, args.student
    teachers_tokenizer, tokenizer = (AutoTokenizer.from_pretrained(name, trust_remote_code=False) for name in names)
    teacher, student = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False)
        for name in names
    )
    if teachers_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise ValueError("The teacher and the student have different vocabularies. Choose two of one family.")
    how = {"format": args.format, "control_tokens": args.control_tokens}
    data = PackedRows.from_file(args.data, tokenizer, args.seq_len, **how)
    args.output.mkdir(parents=True, exist_ok=True)  # fail now, not after the training

    if args.checkpointing:
        # Older transformers have only the second name.
        getattr(student, "activation_checkpointing_enable", student.gradient_checkpointing_enable)()
    dtype = torch.bfloat16 if device == "cuda" else None
    teacher = ringspan.parallelize(teacher.requires_grad_(False), mesh, compute_dtype=dtype, outputs="sharded").eval()
    student = ringspan.parallelize(student, mesh, compute_dtype=dtype, outputs="sharded").train()
    optimizer = torch.optim.AdamW(student.parameters(), lr=args.lr, weight_decay=0, fused=True)

    progress, known = Progress(args.steps), len(tokenizer)  # each model may pad its vocabulary in its own way
    for step in range(1, args.steps + 1):
        batch = data.batch(torch.tensor([((step - 1) * replicas + replica) % len(data)]), device)
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        with torch.no_grad():
            wanted = teacher(**inputs).logits[..., :known]
        logits = student(**inputs).logits[..., :known]
        loss = distillation_loss(logits, wanted, batch["labels"], args.temperature, args.alpha)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        require_finite(student, step, loss=loss, gradient_norm=norm)
        progress.step(step, loss, tokens=replicas * args.seq_len)

    student.save_pretrained(args.output)  # every rank takes part, and rank 0 writes
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(args.output)
        print(f"saved to {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
