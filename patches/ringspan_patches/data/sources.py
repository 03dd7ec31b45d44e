"""Finding the files that a user means by a file, a folder, a glob or a name on the Hub."""

import glob
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ringspan.training.token_folder import is_token_folder
from ringspan_patches.data.decoding import read_blocks
from ringspan_patches.data.formats import HOW_TO_STATE, check_format, looks_like_a_file, named_format, unread_suffix
from ringspan_patches.data.records import DataFile, HubDataset, Record

_HUB_NAME = re.compile(r"(?P<scheme>hf:/+datasets/)?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|(config|dataset_infos?|dataset_dict)\.json|_success|_(common_)?metadata"
    r"|thumbs\.db|desktop\.ini|.*\.(lock|crc|md5|sha\d+)|__macosx|__pycache__",
    re.IGNORECASE,
)
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


class NoDataError(ValueError):
    """Nothing has the name that the user gave."""

    remedy = "Give a file, a folder, a glob that matches files, or a data set on the Hub as owner/name."


@dataclass(frozen=True)
class Source:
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


def find_source(path: str | Path, format: str = "auto", split: str = "train", subset: str | None = None) -> Source:
    """The arguments are those of `tokenize`. What exists on this machine comes before a glob, and that before the Hub.

    Raises:
        ValueError: There is no such data, or its format is not clear.
    """
    name, path, format = str(path), Path(path).expanduser(), check_format(format)
    if path.is_dir() and subset is not None:
        stamps = _stamps(list(_walk(path)), path)
        return Source(name, [HubDataset(str(path.resolve()), subset, split)], (subset, split, *stamps))
    if path.is_dir() and name:
        files, base = _of_split(_readable(list(_walk(path)), path, format), path, split), path
    elif path.is_file():
        files, base = [_named_outright(path, format)], path.parent
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True) if name else []), key=_in_number_order):
        found = dict.fromkeys(file for match in matches if _may_be_data(match) for file in _walk(match))
        files, base = [_named_outright(file, format) for file in found], Path(path.anchor)
    elif (hub := _HUB_NAME.fullmatch(name)) and (
        hub["scheme"] or not (looks_like_a_file(path) or Path(hub["owner"]).exists())
    ):
        return Source(name, [HubDataset(hub["name"], subset, split)], (hub["name"], subset, split))
    else:
        raise NoDataError(f"There is no data file {name}. {NoDataError.remedy}")
    if subset is not None:
        raise ValueError(f"{name} has no subset {subset!r}. Only a data set on the Hub, or a copy of one, has subsets.")
    if split != "train" and not path.is_dir() and any(_split_named(Path(f.path.name), split) != split for f in files):
        raise ValueError(f"{name} has no split {split!r}. A file or a glob is read whole, so leave the split out.")
    return Source(name, files, (*_stamps([file.path for file in files], base), *(file.format for file in files)))


def _stamps(files: list[Path], base: Path) -> list[tuple[str, int, int]]:
    return [(str(file.relative_to(base)), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _named_outright(path: Path, format: str) -> DataFile:
    if format != "auto":
        return DataFile(path, format)
    if suffix := unread_suffix(path):
        raise ValueError(f"{path} is a .{suffix} file, which is not read. Unpack or convert it. {HOW_TO_STATE}")
    if named := named_format(path):
        return DataFile(path, named)
    try:
        start = next(read_blocks(path), "")
    except ValueError as error:
        raise ValueError(f"{error} If it is no text: {HOW_TO_STATE}") from None
    if re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|PAR1\x15|ARROW1$', start):
        raise ValueError(f"{path} does not begin like prose, and its name tells no format. {HOW_TO_STATE}")
    return DataFile(path, "text")


def _may_be_data(path: Path) -> bool:
    return not (path.name.startswith(".") or _ABOUT_THE_DATA.fullmatch(path.name) or is_token_folder(path))


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files at any depth. `above` ends a loop of links."""
    if not path.is_dir():
        yield path
    elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        # From `save_to_disk`. Other Arrow files in it are caches of `map`.
        yield from (path / file["filename"] for file in json.loads((path / "state.json").read_bytes())["_data_files"])
    elif path.resolve() not in above:
        for child in sorted(filter(_may_be_data, path.iterdir()), key=_in_number_order):
            yield from _walk(child, (*above, path.resolve()))


def _in_number_order(path: Path) -> tuple[list[int | str], str]:
    """shard-2 comes before shard-10."""
    return [int(run) if index % 2 else run for index, run in enumerate(re.split("([0-9]+)", str(path)))], str(path)


def _readable(paths: list[Path], folder: Path, format: str) -> list[DataFile]:
    """The files of a known format. With a stated one: those that are named for it, or else all."""
    if format == "auto":
        files = [DataFile(path, named) for path in paths if (named := named_format(path))]
    else:
        kinds = {"json": ("json", "jsonl")}.get(format, (format,))  # `datasets` calls both json
        named_for_it = [path for path in paths if named_format(path) in kinds]
        files = [DataFile(path, format) for path in named_for_it or paths]
    if not files:
        raise ValueError(
            f"{folder} has no stored tokens, and no file that ends in .txt, .md, .jsonl, .json, .csv, .tsv, .parquet "
            f"or .arrow. If its data has other names: {HOW_TO_STATE}"
        )
    if left_out := sorted(set(paths) - {file.path for file in files}):
        names = ", ".join(str(path.relative_to(folder)) for path in left_out[:3])
        warnings.warn(
            f"Left out {len(left_out)} of the files in {folder} for their names, such as {names}. "
            "A glob reads all the files that it matches.",
            stacklevel=1,
        )
    return files


def _of_split(files: list[DataFile], folder: Path, split: str) -> list[DataFile]:
    """By the names of files and subfolders, as on the Hub. A file that is named for no split is for training."""
    if (folder / "dataset_dict.json").is_file():
        splits = [file.path.relative_to(folder).parts[0] for file in files]
    else:
        split = _split_named(Path(split), "", whole=True) or split
        named = [_split_named(file.path.relative_to(folder), split) for file in files]
        # Among other texts, the-acid-test.txt is a title.
        splits = [
            name if name and (all(named) or file.format != "text") else "train"
            for file, name in zip(files, named, strict=True)
        ]
    if split == "train" and len(set(splits)) == 1:
        return files
    if split not in splits:
        raise ValueError(f"{folder} has no split {split!r}. Its splits are {', '.join(sorted(set(splits)))}.")
    if split == "train" and (others := len(files) - splits.count(split)):
        warnings.warn(f"Left out {others} of the files in {folder}, which are named for other splits.", stacklevel=1)
    return [file for file, name in zip(files, splits, strict=True) if name == split]


def _split_named(path: Path, wanted: str, whole: bool = False) -> str | None:
    """The split that the outermost part of `path` is named for. `wanted` may be a name of the user's own."""
    words = ({wanted: re.escape(wanted.lower())} if wanted else {}) | _SPLIT_WORDS
    for part in path.parts:
        for split, word in words.items():
            if re.search(f"^({word})$" if whole else f"(?<![a-z])({word})(?![a-z])", part.lower()):
                return split
    return None
