"""The list of a checkpoint's or an export's files, by which damage is found before anything is loaded."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ringspan.comm.failures import rank_and_world
from ringspan.files import atomic, storage

FORMAT = 1
NAME = "manifest.json"


class Damage(ValueError):
    """The files are not what was written. A storage that does not answer is no sign of that."""


def describe(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    """Each file's size and checksum."""

    def one(file: Path) -> dict[str, Any]:
        checksum, size = hashlib.sha256(), 0
        with file.open("rb") as content:
            while chunk := content.read(storage.CHUNK):
                checksum.update(chunk)
                size += len(chunk)
        return {"sha256": checksum.hexdigest(), "bytes": size}

    return {name: storage.retried(folder, lambda file=folder / name: one(file)) for name in names}  # type: ignore[misc]


def write(folder: Path, step: int, files: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "step": step, "files": files}
    atomic.write(folder / NAME, json.dumps(manifest, indent=1, sort_keys=True).encode())


def verify(folder: Path, step: int) -> None:
    """Raise on some rank unless the folder is exactly as it was written. Between them, they read each byte once."""
    listed, present = _listed_files(folder, step)
    if foreign := {name for name in present - listed.keys() if name.endswith((".safetensors", ".pt"))}:
        raise Damage(f"{min(foreign)} does not belong to it.")
    rank, world = rank_and_world()
    for name, found in describe(folder, sorted(listed)[rank::world]).items():
        _compare(name, found, listed[name])


def find_damage(folder: Path, step: int) -> str | None:
    """What `verify` finds on this rank, if it is damage."""
    try:
        verify(folder, step)
    except Damage as damage:
        return str(damage)
    return None


def read(folder: Path, step: int, name: str) -> bytes | None:
    """One small file, checked, or None if the checkpoint was written without it."""
    listed, _ = _listed_files(folder, step)
    if name not in listed:
        return None
    data = storage.read(folder / name)
    _compare(name, {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}, listed[name])
    return data


def _compare(name: str, found: dict[str, Any], listed: dict[str, Any]) -> None:
    if found != listed:
        raise Damage(f"{name} is damaged: its size or checksum is not what was written.")


def _listed_files(folder: Path, step: int) -> tuple[dict[str, Any], set[str]]:
    """Return the manifest's entries, and the names of the files that are in the folder."""
    try:
        manifest = json.loads(storage.read(folder / NAME))
        version = manifest["format"]
        listed = dict(manifest["files"]) if version == FORMAT else {}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise Damage(f"Its {NAME} is missing or damaged.") from None
    if version != FORMAT:
        raise ValueError(f"It has format {version!r}, and this version of ringspan reads {FORMAT}. Upgrade ringspan.")
    if manifest.get("step") != step:
        raise Damage(f"It holds step {manifest.get('step')}, so the folder has been renamed.")
    present = set(storage.files_under(folder))
    if missing := listed.keys() - present:
        raise Damage(f"{min(missing)} is missing.")
    return listed, present
