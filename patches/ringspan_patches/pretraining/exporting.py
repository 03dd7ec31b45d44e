"""The finished model in `output`/model. It appears whole, and never in place of another."""

import hashlib
import shutil
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world
from ringspan.training import atomic
from ringspan.training.folder import Folder
from ringspan_patches.parallel.pipeline import Pipeline
from ringspan_patches.pretraining.console import say

_ORIGIN = "exported_from.txt"  # which checkpoint it is, so that a finished run is not exported twice


def is_exported(output: Path, step: int, dtype: torch.dtype) -> bool:
    """Whether the export is that of this very checkpoint. Every rank must call it."""
    file, found = output / "model" / _ORIGIN, False
    with fail_on_all_ranks(OSError):
        if rank_and_world()[0] == 0 and file.is_file():
            found = file.read_bytes() == _origin(output, step, dtype)
    return gather_objects(found)[0]


def export(pipe: Pipeline, tokenizer: Any, output: Path, step: int, dtype: torch.dtype) -> None:
    """Every rank must call it, once the checkpoint of `step` is on disk."""
    folder, leads = output / "model", rank_and_world()[0] == 0
    draft, failed = atomic.partial(folder), f"Could not export to {folder}; the same command tries again. "
    with fail_on_all_ranks(OSError, failed):
        if leads and draft.exists():
            shutil.rmtree(draft)
    pipe.save_pretrained(draft, dtype=dtype)
    with fail_on_all_ranks(OSError, failed):
        if leads:
            tokenizer.save_pretrained(draft)
            (draft / _ORIGIN).write_bytes(_origin(output, step, dtype))
            if folder.exists():
                names = (output / f"model-earlier-{number}" for number in count(1))
                say(f"The earlier export is kept as {folder.rename(next(x for x in names if not x.exists()))}.")
            atomic.publish(folder)
    say(f"saved to {folder}")


def _origin(output: Path, step: int, dtype: torch.dtype) -> bytes:
    """A checkpoint's manifest has the checksums of all its files."""
    manifest = Folder(output / "checkpoints").path(step) / "manifest.json"
    return f"step {step}, {dtype}, manifest {hashlib.sha256(manifest.read_bytes()).hexdigest()}\n".encode()
