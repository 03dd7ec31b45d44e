"""How often the host waits for the device in one forward and backward, counted on the simulated device."""
# ruff: noqa: E402

from tests.support import devices

devices.choose("simulated")  # before torch is imported

import os

import torch

import ringspan
from tests.device.common import Waits, on_device, waits_of
from tests.device.features import FEATURES
from tests.parallel.training import packed_rows
from tests.support.models import tiny_model
from tests.support.ranks import Ranks

TARGETS = {
    **dict.fromkeys(("one sequence", "packed", "padded", "shared prefixes"), "2, none after the first layer"),
    **dict.fromkeys(("smoothing", "z-loss", "distillation"), "3"),
    **dict.fromkeys(("LLaVA", "Qwen3-VL"), "the plain model's + 4"),
}


def of_feature(name: str) -> tuple[Waits, Waits]:
    """On the ring under FSDP2, and in the plain model."""
    feature = FEATURES[name]
    batch, plain = on_device(feature.batch()), feature.reference().to("cuda", torch.bfloat16)
    plain.set_attn_implementation("sdpa")
    model = ringspan.parallelize(feature.model().bfloat16(), ringspan.init_mesh(cp=2), **feature.options)
    ours, theirs = (waits_of(lambda each=each: feature.loss(each, batch).backward()) for each in (model, plain))
    return ours, theirs


def of_pipeline() -> Waits:
    pipeline = ringspan.pipeline(tiny_model().bfloat16(), ringspan.init_mesh(cp=2, pp=2), microbatches=2)
    batch = on_device(packed_rows(4, seed=0))
    return waits_of(lambda: pipeline.step(batch))


def row(name: str, ranks: list[Waits], plain: object, target: str) -> str:
    worst = max(ranks, key=lambda waits: len(waits.places))
    return f"| {name} | {len(worst.places)} | {len(worst.in_the_layers)} | {plain} | {target} |"


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    print("| Waits of the host, simulated | ringspan | After the first attention | Plain model | Target: at most |")
    print("|---|---|---|---|---|")
    with Ranks() as ranks:
        for name, target in TARGETS.items():
            ours, plain = zip(*ranks(2, of_feature, name), strict=True)
            print(row(name, list(ours), len(plain[0].places), target), flush=True)
        print(row("a pipeline of 2 micro-batches", ranks(4, of_pipeline), "", "4"))


if __name__ == "__main__":
    main()
