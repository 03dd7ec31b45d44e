"""Replacing an export, in a folder that may hold other things too, so that old and new weights never load as a mix.

folder/
  .export.partial/new/          the new files, until all are on disk
  .export.partial/old/          the earlier export's files, moved aside
  .export.partial/moves.json    the renames that swap them, kept while they are under way

The files through which loaders find the weights leave first and arrive last. So during the renames the folder does
not load at all. If they fail they are undone: at once, or by the next export if the process was killed.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ringspan.files import atomic, manifest, storage

_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}(?=\.safetensors$)")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to save in. Unless the block raises, its files then move to `folder`."""
    if storage.is_remote(folder):
        storage.make_folder(cache := storage.cache_of(folder))
        with tempfile.TemporaryDirectory(dir=cache) as staging:
            yield Path(staging)
            upload(Path(staging), folder)
        return
    work = folder / ".export.partial"
    _abandon(folder, work)
    try:
        (work / "new").mkdir(parents=True)
        if (card := folder / "README.md").exists():  # PEFT adds to the model card that it finds
            shutil.copy(card, work / "new")
        yield work / "new"
        _swap(folder, work)
    finally:
        _abandon(folder, work)


def upload(local: Path, url: Path) -> None:
    """A bucket has no renames. An earlier export there does not load from the first request to the last."""
    new, present = list(map(Path, storage.files_under(local))), list(map(Path, storage.files_under(url)))
    for path in sorted(_replaced(present, new), key=_arrival, reverse=True):
        storage.delete(url / str(path))
    for path in sorted(new, key=_arrival):
        storage.upload(local / path, url / str(path))


def _swap(folder: Path, work: Path) -> None:
    new = [path.relative_to(work / "new") for path in (work / "new").rglob("*") if path.is_file()]
    old = _replaced([*(Path(x.name) for x in folder.iterdir()), *(x for x in new if (folder / x).is_file())], new)
    moves = [(folder / path, work / "old" / path) for path in sorted(old, key=_arrival, reverse=True)]
    moves += [(work / "new" / path, folder / path) for path in sorted(new, key=_arrival)]
    for path in new:
        atomic.sync(work / "new" / path)
    for _, target in moves:
        target.parent.mkdir(parents=True, exist_ok=True)
    journal = [[str(path.relative_to(folder)) for path in move] for move in moves]
    atomic.write(work / "moves.json", json.dumps(journal).encode())
    for source, target in moves:
        source.rename(target)
    for parent in {(folder / path).parent for path in new}:
        atomic.sync(parent)
    (work / "moves.json").unlink()


def _abandon(folder: Path, work: Path) -> None:
    if (journal := work / "moves.json").exists():
        for source, target in reversed(json.loads(journal.read_text())):
            if os.path.lexists(folder / target) and not os.path.lexists(folder / source):
                (folder / target).rename(folder / source)
        journal.unlink()
    if work.exists():
        shutil.rmtree(work)


def _replaced(present: list[Path], new: list[Path]) -> set[Path]:
    """Files of the same names, or of the same weights, however they were cut. Those of another variant stay."""
    names = {_SHARD_NUMBER.sub("", path.name) for path in new if path.suffix == ".safetensors" and len(path.parts) == 1}
    names |= {re.sub(r"^model(.*)\.safetensors$", r"model.safetensors.index\1.json", name) for name in names}
    return {path for path in present if path in new or _SHARD_NUMBER.sub("", str(path)) in names}


def _arrival(path: Path) -> int:
    """Shards, then their index, then a single file of weights, which loaders prefer to an index, then the config."""
    if path.name == manifest.NAME:
        return 4
    if path.name in ("config.json", "adapter_config.json"):
        return 3
    if path.suffix == ".safetensors":
        return 0 if _SHARD_NUMBER.search(path.name) else 2
    return 1 if ".index." in path.name else 0
