"""Fine-tune a vision-language model on long videos. A ring shares out each video's frames, and then its tokens.

accelerate launch --config_file configs/torch.yaml examples/finetune_video.py MODEL videos.jsonl

Each line of the data is {"frames": "talk/", "question": "...", "answer": "..."}, where the folder lies beside the file.
To fill one: ffmpeg -i talk.mp4 -vf fps=2 talk/%06d.jpg
"""

import argparse
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image

import ringspan
from ringspan.training import Progress, require_finite


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("data", type=Path, help="a .jsonl file with one video on each line")
    parser.add_argument("--output", type=Path, default="outputs/finetuned-video", help="where the model is saved")
    parser.add_argument("--fps", type=float, default=2, help="frames a second in the folders (default: 2)")
    parser.add_argument("--cp", type=int, default=os.environ.get("WORLD_SIZE", "1"), help="ranks in a ring")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps, each on one video for each ring")
    parser.add_argument("--lr", type=float, default=1e-5, help="AdamW's learning rate")
    return parser.parse_args()


def read_videos(path: Path) -> list[dict[str, Any]]:
    """With the frames' files in order. All are checked now, and not in the middle of the training."""
    videos = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    if not videos or not all(isinstance(v, dict) and v.keys() >= {"frames", "question", "answer"} for v in videos):
        raise ValueError(f'{path} must have lines with "frames", "question" and "answer".')
    for video in videos:
        folder = path.parent / video["frames"]
        video["frames"] = sorted(file for file in folder.iterdir() if file.suffix in (".jpg", ".jpeg", ".png"))
        if not video["frames"]:
            raise ValueError(f"{folder} has no .jpg or .png frames.")
    return videos


def load_processor(model: str) -> Any:
    try:
        return AutoProcessor.from_pretrained(model, trust_remote_code=False)
    except (ImportError, ValueError) as error:
        if find_spec("PIL") and find_spec("torchvision"):
            raise
        raise ValueError(f'{str(error).strip()}\npip install "ringspan[video]" adds Pillow and torchvision.') from None


def make_batch(processor: Any, video: dict[str, Any], fps: float) -> Any:
    """One row, in which only the answer is a target."""
    frames = [load_image(str(file)) for file in video["frames"]]
    if hasattr(processor, "video_processor"):
        timing = {"fps": fps, "total_num_frames": len(frames), "frames_indices": list(range(len(frames)))}
        content, media = (
            [{"type": "video"}],
            {"videos": [frames], "video_metadata": [timing], "do_sample_frames": False},
        )
    else:  # a model such as Gemma 3 takes the frames as images
        content, media = [{"type": "image"}] * len(frames), {"images": [frames]}
    question = {"role": "user", "content": [*content, {"type": "text", "text": video["question"]}]}
    prompt = processor.apply_chat_template([question], add_generation_prompt=True)
    answer = video["answer"] + processor.tokenizer.eos_token
    batch = processor(text=[prompt + answer], **media, add_special_tokens=False, return_tensors="pt")
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, : -len(processor.tokenizer.encode(answer, add_special_tokens=False))] = -100
    return batch


def main(args: argparse.Namespace) -> None:
    mesh = ringspan.init_mesh(cp=args.cp)
    device, replica, replicas = mesh.device_type, mesh.get_local_rank("dp"), mesh["dp"].size()
    videos = read_videos(args.data)
    args.output.mkdir(parents=True, exist_ok=True)  # fail now, not after the training
    processor = load_processor(args.model)
    model = AutoModelForImageTextToText.from_pretrained(
        args.model, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
    )
    # Older transformers have only the second name.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    dtype = torch.bfloat16 if device == "cuda" else None
    # The model also returns its encoder's features. Sharded, they stay on the ranks that made them.
    model = ringspan.parallelize(model, mesh, compute_dtype=dtype, outputs="sharded").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)

    progress = Progress(args.steps)
    for step in range(args.steps):
        # A ring's ranks all pass the same whole video; only replicas take different ones.
        batch = make_batch(processor, videos[(step * replicas + replica) % len(videos)], args.fps).to(device)
        loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        require_finite(model, step + 1, loss=loss, gradient_norm=norm)
        progress.step(step + 1, loss, tokens=replicas * batch["input_ids"].numel())

    model.save_pretrained(args.output)  # every rank takes part, and rank 0 writes
    if dist.get_rank() == 0:
        processor.save_pretrained(args.output)
        print(f"saved to {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
