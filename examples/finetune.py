"""Fine-tune a causal language model on texts or conversations, with each row spread over a ring.

accelerate launch --config_file configs/torch.yaml examples/finetune.py MODEL DATA --seq-len 32768
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringspan
from ringspan.training import PackedRows, Progress, require_finite, world_mean


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("data", help="a file, a folder, a glob, a URL, or a data set on the hub")
    parser.add_argument("--field", default="text", help="the field or column that holds the text, or the messages")
    parser.add_argument("--format", default="auto", help="text, jsonl, json, csv, tsv, parquet or arrow")
    parser.add_argument("--control-tokens", action="store_true", help="encode <|im_start|> in the data as that token")
    parser.add_argument("--output", type=Path, default="outputs/finetuned", help="where the model is saved")
    parser.add_argument("--seq-len", type=positive, default=2048, help="tokens in a row")
    parser.add_argument("--cp", type=positive, default=os.environ.get("WORLD_SIZE", "1"), help="ranks in a ring")
    parser.add_argument("--rows", type=positive, default=1, help="rows for each ring in a step")
    parser.add_argument("--steps", type=positive, default=100, help="optimizer steps")
    parser.add_argument("--lr", type=float, default=5e-5, help="AdamW's learning rate")
    parser.add_argument("--held-out", type=int, default=2, help="rows at the end of the data that are not trained on")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations to save memory")
    parser.add_argument("--seed", type=int, default=0, help="for the order of rows and for dropout")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    mesh = ringspan.init_mesh(cp=args.cp)
    device, replica, replicas = mesh.device_type, mesh.get_local_rank("dp"), mesh["dp"].size()
    say = print if dist.get_rank() == 0 else lambda *_: None
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(f"Cannot load the model {args.model}. Give a hub name or a model's folder. {cause}") from None
    how = {"format": args.format, "control_tokens": args.control_tokens}
    data = PackedRows.from_file(args.data, tokenizer, args.seq_len, args.field, **how)
    if not 0 <= args.held_out < len(data):
        raise ValueError(f"{args.data} makes {len(data)} rows, so --held-out must be from 0 to {len(data) - 1}.")
    training_rows = len(data) - args.held_out
    args.output.mkdir(parents=True, exist_ok=True)  # fail now, not after the training

    if args.checkpointing:
        # Older transformers have only the second name.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    model = ringspan.parallelize(model, mesh, compute_dtype=torch.bfloat16 if device == "cuda" else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)

    def count_targets(rows: torch.Tensor) -> int:
        """Rows of chat differ much in it. Dividing by the parts' mean count makes all targets weigh the same."""
        return max(1, int((data.batch(rows.flatten(), "cpu")["labels"] != -100).sum()))

    def report_held_out_loss(moment: str) -> float:
        model.eval()
        with torch.no_grad():
            parts = (rows := torch.arange(training_rows, len(data))).split(args.rows)
            keywords = {"num_items_in_batch": count_targets(rows) / len(parts), "output_logits": False}
            losses = torch.stack([model(**data.batch(part, device), **keywords).loss for part in parts])
        loss = world_mean(losses.mean())
        say(f"held-out loss {moment}: {loss:.4f}")
        return loss

    # All ranks shuffle alike. A ring's ranks take the same rows; only replicas take different ones.
    torch.manual_seed(args.seed)
    needed = args.steps * replicas * args.rows
    order = torch.cat([torch.randperm(training_rows) for _ in range(needed // training_rows + 1)])[:needed]
    torch.manual_seed(args.seed + replica)

    say(f"{training_rows} rows of {args.seq_len} tokens, on {replicas} x {args.cp} (dp x cp) {device} ranks")
    if args.held_out:
        report_held_out_loss("before")
    model.train()
    progress = Progress(args.steps)
    for step, rows in enumerate(order.view(args.steps, replicas, args.rows), 1):
        loss = model(**data.batch(rows[replica], device), num_items_in_batch=count_targets(rows) / replicas).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        require_finite(model, step, loss=loss, gradient_norm=norm)
        progress.step(step, loss, tokens=rows.numel() * args.seq_len)

    if args.held_out:
        require_finite(model, args.steps, held_out_loss=report_held_out_loss("after"))
    model.save_pretrained(args.output)  # every rank takes part, and rank 0 writes
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(args.output)
    say(f"saved to {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
