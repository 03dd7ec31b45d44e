"""Train a LoRA on a Wan video model by flow matching, with each clip's tokens spread over a ring.

accelerate launch --config_file configs/torch.yaml examples/video_lora.py
accelerate launch --config_file configs/torch.yaml examples/video_lora.py --model MODEL --clips FOLDER

Without arguments, a small random model learns clips of a moving blob. Each .safetensors file in FOLDER is one clip:
"latents" [channels, frames, height, width] from the model's VAE, and "text" [tokens, width] from its text encoder.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor

import ringspan
from ringspan.training import Progress, require_finite

try:
    from diffusers import WanTransformer3DModel
    from peft import LoraConfig
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}. This example needs: pip install "ringspan[diffusion]"') from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a diffusers pipeline on the Hugging Face hub, or its folder")
    parser.add_argument("--clips", type=Path, help="a folder of .safetensors files")
    parser.add_argument("--output", type=Path, default="outputs/video-lora", help="where the adapter is saved")
    parser.add_argument("--cp", type=int, default=os.environ.get("WORLD_SIZE", "1"), help="ranks in a ring")
    parser.add_argument("--steps", type=int, default=30, help="optimizer steps, each on one clip for each ring")
    parser.add_argument("--lr", type=float, help="AdamW's learning rate: 1e-4, or 1e-2 for the random model")
    return parser.parse_args()


def load_model(name: str | None) -> WanTransformer3DModel:
    if name is not None:
        return WanTransformer3DModel.from_pretrained(name, subfolder="transformer", use_safetensors=True)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 24, "text_dim": 32, "ffn_dim": 192, "num_layers": 2}
    return WanTransformer3DModel(in_channels=4, out_channels=4, **sizes)


def moving_blob(number: int, channels: int, text_width: int) -> dict[str, Tensor]:
    """Clips differ in their length, which need not divide by cp."""
    frames = 5 + number % 4
    time, y, x = torch.meshgrid(torch.linspace(0, 1, frames), *[torch.linspace(0, 1, 32)] * 2, indexing="ij")
    blob = 3 * torch.exp(-30 * ((x - time) ** 2 + (y - 0.5) ** 2))
    return {"latents": blob.expand(channels, -1, -1, -1), "text": torch.ones(8, text_width)}


def main(args: argparse.Namespace) -> None:
    mesh = ringspan.init_mesh(cp=args.cp)
    device, replica, replicas = mesh.device_type, mesh.get_local_rank("dp"), mesh["dp"].size()
    files = sorted(args.clips.glob("*.safetensors")) if args.clips else []
    if args.clips and not files:
        raise ValueError(f"{args.clips} has no .safetensors files.")

    torch.manual_seed(0)
    model = load_model(args.model).requires_grad_(False)
    model.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0", "proj_out"]))
    model.enable_gradient_checkpointing()
    torch.manual_seed(replica)  # the ranks of a ring must draw the same noise, and each replica its own
    model = ringspan.parallelize(model, mesh).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=args.lr or (1e-4 if args.model else 1e-2))

    progress = Progress(args.steps)
    for step in range(args.steps):
        number, config = step * replicas + replica, model.config
        clip = (
            load_file(files[number % len(files)]) if files else moving_blob(number, config.in_channels, config.text_dim)
        )
        latents, text = (clip[name][None].to(device, torch.float32) for name in ("latents", "text"))
        noise, sigma = torch.randn_like(latents), torch.rand(1, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            velocity = model(latents.lerp(noise, sigma), 1000 * sigma, text).sample
        loss = (velocity.float() - (noise - latents)).square().mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        require_finite(model, step + 1, loss=loss, gradient_norm=norm)
        progress.step(step + 1, loss, tokens=replicas * latents[0, 0].numel() // 4)

    model.save_lora_adapter(args.output)  # every rank takes part, and rank 0 writes
    if dist.get_rank() == 0:
        print(f"saved to {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
