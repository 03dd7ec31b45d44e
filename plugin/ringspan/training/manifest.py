"""A checkpoint's list of its own files, by which damage is found before anything is loaded."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ringspan.comm.failures import gather_objects, rank_and_world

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


def write(folder: Path, step: int, my_share: dict[str, Any]) -> None:
    files = {name: entry for share in gather_objects(my_share) for name, entry in share.items()}
    if rank_and_world()[0] == 0:
        manifest = {"format": FORMAT, "step": step, "files": files}
        (folder / NAME).write_text(json.dumps(manifest, indent=1, sort_keys=True))


def verify(folder: Path, step: int) -> None:
    """Raise on some rank unless the folder is exactly as it was written."""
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
    present = {path.name for path in folder.iterdir()}
    if missing := listed.keys() - present:
        raise ValueError(f"{min(missing)} is missing.")
    if foreign := {name for name in present - listed.keys() if name.endswith((".safetensors", ".pt"))}:
        raise ValueError(f"{min(foreign)} does not belong to it.")
    for name, found in describe_my_share(folder, list(listed)).items():
        if found != listed[name]:
            raise ValueError(f"{name} is damaged: its size or checksum is not what was written.")
