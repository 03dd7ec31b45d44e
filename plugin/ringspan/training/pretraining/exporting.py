"""The finished model in `output`/model. It appears whole, and never in place of another."""

import hashlib
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world
from ringspan.files import atomic, manifest, storage
from ringspan.training.checkpoints.folder import Folder
from ringspan.training.corpora.waiting import on_rank_zero
from ringspan.training.pretraining import migration
from ringspan.training.pretraining.console import say
from ringspan.training.pretraining.output import RunOutput
from ringspan_patches.parallel.export.folder import upload
from ringspan_patches.parallel.pipeline.step import Pipeline

_ORIGIN = "exported_from.txt"  # which checkpoint it is, so that a finished run is not exported twice
_UNFINISHED = "upload.partial"  # in a bucket, it tells a killed job's upload from a model that must be kept


def is_exported(output: RunOutput, step: int, dtype: torch.dtype) -> bool:
    """Whether the export is that of this very checkpoint, and sound. Every rank must call it."""
    folder, damage = output.path / "model", None
    with fail_on_all_ranks(OSError):
        file = folder / _ORIGIN
        found = storage.exists(file) and storage.read(file) == _origin(output, step, dtype)
        if found:
            has_manifest = storage.is_remote(folder) or (folder / manifest.NAME).exists()
            damage = manifest.find_damage(folder, step) if has_manifest else migration.damage_in_export(folder)
    if damage := next(filter(None, gather_objects(damage)), None):
        say(f"{folder} is not what was exported, so it is exported again. {damage}")
    return all(gather_objects(found)) and not damage


def export(pipe: Pipeline, tokenizer: Any, output: RunOutput, step: int, dtype: torch.dtype) -> None:
    """Export the model. Every rank must call it, once the checkpoint of `step` is stored."""
    folder, leads = output.path / "model", rank_and_world()[0] == 0
    draft = atomic.partial(storage.cache_of(folder) if storage.is_remote(folder) else folder)
    failed = f"Could not export to {folder}; the same command tries again. "

    def finish_the_draft(_: object) -> None:
        tokenizer.save_pretrained(draft)
        (draft / _ORIGIN).write_bytes(_origin(output, step, dtype))
        manifest.write(draft, step, manifest.describe(draft, storage.files_under(draft)))

    output.require_ownership()
    with fail_on_all_ranks(OSError, failed):
        if leads:
            storage.delete(draft)
    pipe.save_pretrained(draft, dtype=dtype)
    try:
        on_rank_zero(finish_the_draft)
        output.require_ownership()
        on_rank_zero(lambda _: _publish(draft, folder))
    except ValueError as error:
        raise OSError(f"{failed}{error}") from error
    say(f"saved to {folder}")


def _publish(draft: Path, folder: Path) -> None:
    if storage.exists(folder / _UNFINISHED) and not storage.exists(folder / manifest.NAME):
        storage.delete(folder)
    if storage.exists(folder):
        names = (folder.with_name(f"model-earlier-{number}") for number in count(1))
        storage.move(folder, kept := next(name for name in names if not storage.exists(name)))
        say(f"The earlier export is kept as {kept}.")
    if not storage.is_remote(folder):
        atomic.publish(folder)
        return
    atomic.write(folder / _UNFINISHED, b"")
    upload(draft, folder)
    storage.delete(folder / _UNFINISHED)
    storage.delete(draft)


def _origin(output: RunOutput, step: int, dtype: torch.dtype) -> bytes:
    """Identify an export by its step, its dtype and the checkpoint's manifest, which has all checksums."""
    listing = storage.read(Folder(output.checkpoints).path(step) / manifest.NAME)
    return f"step {step}, {dtype}, manifest {hashlib.sha256(listing).hexdigest()}\n".encode()
