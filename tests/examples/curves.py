"""Pretrain a small model with and without cp, and draw both curves: python -m tests.examples.curves PICTURE"""

import json
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import tests.conftest  # noqa: F401  (the ranks' environment)
from tests.pretraining.runs import logged, run
from tests.support.files import TEXTS, save_tiny_model
from tests.support.ranks import Ranks

STEPS, EVERY = 200, 20
SETTINGS = [
    "config={hidden_size: 64, intermediate_size: 192, head_dim: 16}",
    *f"seq_len=1024 rows=2 steps={STEPS} warmup_steps=20 lr=5e-3 bf16=false recompute=false packing=cut".split(),
    *f"validation_tokens=8192 validate_every={EVERY}".split(),
]


def main(picture):
    curves = {}
    with tempfile.TemporaryDirectory() as name, Ranks() as ranks:
        folder = save_tiny_model(Path(name))
        (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in dict.fromkeys(TEXTS)))
        for cp in 1, 2:
            arguments = [f"model={folder}", f"data={folder / 'text.jsonl'}", f"cp={cp}", *SETTINGS]
            ranks(cp, run, arguments, folder / str(cp), timeout=1200)
            curves[cp] = logged(folder / str(cp)), logged(folder / str(cp), "validation_loss")

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle("A 2-layer Llama on the Python language reference, in rows of 1,024 bytes (CPU, fp32)")
    for index, (axes, title) in enumerate(zip(figure.subplots(1, 2), ("training", "validation"), strict=True)):
        steps = range(EVERY, STEPS + 1, EVERY) if index else range(1, STEPS + 1)
        plain, ring = curves[1][index], curves[2][index]
        axes.plot(steps, plain, color="#9ecae1", linewidth=4, label="one process")
        axes.plot(steps, ring, color="#a63603", linewidth=1, label="cp = 2")
        axes.set(xlabel="step", ylabel=f"{title} loss")
        axes.legend(frameon=False)
        print(f"{title}: {plain[0]:.4f} to {plain[-1]:.4f}; cp=2 is at most {(ring - plain).abs().max():.1e} away")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
