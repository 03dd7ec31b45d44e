"""Finding the files that a user means by a file, a folder, a glob, a URL or a name on the Hub."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ringspan.files import storage
from ringspan.training.corpora.ambiguity import check_one_format, check_unambiguous, refuse
from ringspan.training.corpora.files import name_in_zip
from ringspan.training.corpora.formats import FORMATS, HOW_TO_STATE, check_format, parse_name
from ringspan.training.corpora.listing import FolderEntry, look_up, matching, walk
from ringspan.training.corpora.records import DataFile, HubDataset, Record
from ringspan.training.tokens.token_folder import is_token_folder

_HUB_NAME = re.compile(r"(?P<scheme>hf:/+datasets/)?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)")
_BESIDE_DATA = re.compile(r"\.(png|jpe?g|gif|svg|webp|wav|flac|mp[34]|py|sh|ipynb|ya?ml|toml|cff|log)", re.IGNORECASE)
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


@dataclass(frozen=True)
class CorpusSource:
    """A corpus.

    Attributes:
        name: As the user gave it.
        parts: What is read, in order.
        identity: What changes if the content does.
    """

    name: str
    parts: list[DataFile] | list[HubDataset]
    identity: tuple[object, ...]

    def records(self, field: str) -> Iterator[Record]:
        for part in self.parts:
            yield from part.records(field)


def holds_tokens(path: str | Path) -> bool:
    """Whether a user's path is a token folder. The Hub is not asked about a data set's name."""
    if re.match("hf:/", str(path)) and _HUB_NAME.fullmatch(str(path)):
        return False
    return is_token_folder(storage.locate(path))


def find_source(
    path: str | Path, format: str = "auto", split: str = "train", subset: str | None = None
) -> CorpusSource:
    """Resolve the arguments of `tokenize` to a corpus: first as a local path, then as a glob, then on the Hub.

    Raises:
        ValueError: There is no such data, or its format is not clear.
    """
    name, format, hub = str(path), check_format(format), _HUB_NAME.fullmatch(str(path))
    if hub and (hub["scheme"] or not (any(parse_name(Path(name).name)[1:]) or Path(hub["owner"]).exists())):
        return CorpusSource(name, [HubDataset(hub["name"], subset, split)], (hub["name"], subset, split))
    path = storage.locate(path)
    found = look_up(path) if name else None
    entries = list(walk(found)) if found else matching(path) if re.search(r"[*?[]", name) else []
    if not (found or entries):
        searched = "" if path.is_absolute() else f" in the working folder {Path.cwd()}"
        searched = ", or no such bucket" if storage.is_remote(path) else searched
        raise ValueError(
            f"There is no data at {name}{searched}. Give a file, a folder, a glob that matches files, a URL of one of "
            "these, or a data set on the Hub as owner/name."
        )
    is_folder = bool(found and found.is_folder)
    base = str(path if is_folder else path.parent).rstrip("/") + "/"
    stamps = {entry.path: (str(entry.path).removeprefix(base), entry.size, entry.version) for entry in entries}
    if subset is not None:
        if not is_folder or storage.is_remote(path):
            raise ValueError(
                f"{name} has no subset {subset!r}. Only a data set on the Hub, or a local copy of one, has subsets."
            )
        return CorpusSource(name, [HubDataset(str(path.resolve()), subset, split)], (subset, split, *stamps.values()))
    files = [_data_file(entry, "auto" if is_folder else format) for entry in entries]
    if is_folder:
        files = _of_format(files, name, format)
    unknown = [file for file in files if file.format not in FORMATS]
    if unknown and found and not is_folder:
        suffix = files[0].format
        cause = (
            f"is a .{suffix} file, which is not read. Unpack or convert it" if suffix else "has no suffix of a format"
        )
        raise ValueError(f"{name} {cause}. {HOW_TO_STATE}")
    remedy = f"Move them away, or give a glob without them. If they are data, give a glob of them. {HOW_TO_STATE}"
    refuse(name, "files without the suffix of a format that is read", unknown, remedy)
    if is_folder:
        files = _of_split(files, path, split)
    elif split != "train" and any(_split_named(Path(file.path.name), split) != split for file in files):
        raise ValueError(f"{name} has no split {split!r}. A file or a glob is read in full, so leave the split out.")
    check_unambiguous(name, files)
    if is_folder:
        check_one_format(name, files)
    return CorpusSource(name, files, tuple((*stamps[file.path], file.format) for file in files))


def _data_file(entry: FolderEntry, format: str) -> DataFile:
    """Give a file its format: the stated one, or any that its name tells. The name inside a zip comes first."""
    if format == "auto":
        name = parse_name(entry.path.name)
        format = (name.compression == "zip" and parse_name(name_in_zip(entry.path)).format) or name.format
    return DataFile(entry.path, format, entry.size)


def _of_format(files: list[DataFile], folder: str, format: str) -> list[DataFile]:
    """Keep the files that are named for `format`. If none is, a stated format applies to all of them."""
    kinds = {"auto": FORMATS, "json": ("json", "jsonl")}.get(format, (format,))  # `datasets` calls both json
    if not files:
        raise ValueError(f"{folder} has no stored tokens, and no file that ends in .txt, .jsonl, .parquet or the like.")
    if not any(file.format in kinds for file in files):
        return files if format == "auto" else [DataFile(file.path, format, file.size) for file in files]
    files = [file for file in files if not _BESIDE_DATA.fullmatch(file.path.suffix)]
    if format == "auto":
        return files
    files = [file for file in files if file.format in kinds or not file.format]
    return [DataFile(file.path, file.format and format, file.size) for file in files]


def _of_split(files: list[DataFile], folder: Path, split: str) -> list[DataFile]:
    """Keep a split's files, by their names and subfolders as on the Hub. Those of no split are for training."""
    paths = [Path(*file.path.parts[len(folder.parts) :]) for file in files]
    if storage.exists(folder / "dataset_dict.json"):
        splits = [path.parts[0] for path in paths]
    else:
        split = _split_named(Path(split), "", whole=True) or split
        named = [_split_named(path, split) for path in paths]
        # Among other texts, the-acid-test.txt is a title.
        splits = [
            name if name and (all(named) or file.format != "text") else "train"
            for file, name in zip(files, named, strict=True)
        ]
    if split == "train" and len(set(splits)) == 1:
        return files
    if split not in splits:
        raise ValueError(f"{folder} has no split {split!r}. Its splits are {', '.join(sorted(set(splits)))}.")
    if (count := splits.count(split)) < len(files):
        print(f"{folder}: {count} of {len(files)} files are named for the split {split!r}", file=sys.stderr)
    return [file for file, name in zip(files, splits, strict=True) if name == split]


def _split_named(path: Path, wanted: str, whole: bool = False) -> str | None:
    """The split that the outermost part of `path` is named for. `wanted` may be a name of the user's own."""
    words = ({wanted: re.escape(wanted.lower())} if wanted else {}) | _SPLIT_WORDS
    for part in path.parts:
        for split, word in words.items():
            if re.search(f"^({word})$" if whole else f"(?<![a-z])({word})(?![a-z])", part.lower()):
                return split
    return None
