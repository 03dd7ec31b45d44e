"""A checkpoint's list of its own files, by which damage is found before anything is loaded."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ringspan.comm.failures import rank_and_world

FORMAT = 1
NAME = "manifest.json"


def describe_my_share(folder: Path, names: list[str]) -> dict[str, Any]:
    """Size and checksum of every world-th file, so that the ranks read each byte once between them."""
    rank, world = rank_and_world()
    described = {}
    for name in sorted(names)[rank::world]:
        with (folder / name).open("rb") as file:
            described[name] = {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}
    return described


def write(folder: Path, step: int, files: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "step": step, "files": files}
    (folder / NAME).write_text(json.dumps(manifest, indent=1, sort_keys=True))


def verify(folder: Path, step: int) -> None:
    """Raise on some rank unless the folder is exactly as it was written."""
    listed = _listed_files(folder, step)
    present = {path.name for path in folder.iterdir()}
    if foreign := {name for name in present - listed.keys() if name.endswith((".safetensors", ".pt"))}:
        raise ValueError(f"{min(foreign)} does not belong to it.")
    for name, found in describe_my_share(folder, list(listed)).items():
        _compare(name, found, listed[name])


def read(folder: Path, step: int, name: str) -> bytes | None:
    """One small file, checked, or None if the checkpoint was written without it."""
    listed = _listed_files(folder, step)
    if name not in listed:
        return None
    data = (folder / name).read_bytes()
    _compare(name, {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}, listed[name])
    return data


def _compare(name: str, found: dict[str, Any], listed: dict[str, Any]) -> None:
    if found != listed:
        raise ValueError(f"{name} is damaged: its size or checksum is not what was written.")


def _listed_files(folder: Path, step: int) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / NAME).read_bytes())
        version = manifest["format"]
        listed = dict(manifest["files"]) if version == FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(f"Its {NAME} is missing or damaged.") from None
    if version != FORMAT:
        raise ValueError(f"It has format {version!r}, and this version of ringspan reads {FORMAT}. Upgrade ringspan.")
    if manifest.get("step") != step:
        raise ValueError(f"It holds step {manifest.get('step')}, so the folder has been renamed.")
    if missing := listed.keys() - {path.name for path in folder.iterdir()}:
        raise ValueError(f"{min(missing)} is missing.")
    return listed
