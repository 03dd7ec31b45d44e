"""A script's settings, from a YAML file and the command line.

PyYAML parses, but leaves every value as text: its own guess would make text of 1e-4 and a number of 007.
pydantic then converts each value to the type of its field.
"""

import glob
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import pydantic
import yaml

from ringspan.files import storage
from ringspan.training.corpora.decoding import read_lines

Settings = TypeVar("Settings")

_LARGEST_FILE = 2**20
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_EXPECTED = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text", dict: "a mapping"}


class _Text(str):
    """A name or a value as it was typed."""

    where: str  # the line or the argument
    folder: Path | None = None  # that of its file


def read_settings(kind: type[Settings], path: str | Path, overrides: Iterable[str] = ()) -> Settings:
    """Fill a dataclass from a YAML file, and then from command-line arguments.

    A value is read by its field's type, so `1e-4` is a number for a float and `007` is text for a str. Inside
    a dict, which declares no types, whatever looks like a number, `true`, `false` or `null` is one, even in quotes.

    Args:
        kind: The dataclass. Its fields are int, float, bool, str or dict, perhaps `| None`, or lists. A number must
            be finite, at least its field's `metadata["least"]`, which is 0 unless given, and at most its
            `metadata["most"]`. Text must not be empty. With `metadata["path"]`, a relative path in the file is also
            looked for beside that file. A list holds text or dataclasses, whose first field may stand alone. With
            `metadata["changes"]`, it holds dicts with some of the fields of `kind` itself. A single item needs no
            brackets.
        path: A YAML file of at most 1 MiB, in UTF-8 or in UTF-16 with a byte-order mark.
        overrides: Arguments such as "lr=1e-4" or "options={timeout: 60}". Each replaces the file's whole value,
            and the last one for a name wins. "stages.2.lr=1e-4" sets a field in the second of a list of changes.

    Returns:
        An instance of `kind`. A field that is set nowhere has its default.

    Raises:
        ValueError: The file is missing or is not YAML; a name is unknown, or is twice in the file; a value does not
            fit its field; or a field without a default is not set. The message names the file and the line, or
            the argument.
    """
    path = Path(path).expanduser()
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path.absolute()} is not a settings file. Give a YAML file of at most 1 MiB.")
    values = _parse("".join(read_lines(path)), str(path), path.parent.resolve())
    if not isinstance(values, dict):
        raise ValueError(f"{path}, line 1: write one `name: value` on each line.")
    for argument in overrides:
        _override(kind, values, argument)
    values = _read_fields(kind, values)
    for name in _missing(kind, values):
        raise ValueError(f"{path} does not set {name!r}. Add it there, or pass {name}=... after the file's name.")
    return kind(**values)


def _override(kind: Any, values: dict[str, Any], argument: str) -> None:
    name, equals, value = argument.partition("=")
    where, hints = f"argument {argument!r}", get_type_hints(kind)
    if not equals:
        raise ValueError(f"{where}: write name=value.")
    if (inside := re.fullmatch(r"(\w+)\.(\d+)\.(\w+)", name)) and hints.get(inside[1]) == list[dict]:
        changes = values[inside[1]] = [dict(each or {}) for each in _items(values.get(inside[1], []))]
        if not 1 <= int(inside[2]) <= len(changes):
            raise ValueError(f"{where}: there are {len(changes)} {inside[1]}, and they are counted from 1.")
        values, name = changes[int(inside[2]) - 1], inside[3]
    # Only a mapping or a list is YAML, so that a file's name may hold ": " or " #".
    is_yaml = value.startswith("{") or (value.startswith("[") and value.endswith("]") and _item_type(hints.get(name)))
    values.pop(name, None)
    values[_typed(name, where)] = _parse(value, where) if is_yaml else _typed(value, where)


def _typed(value: str, where: str, folder: Path | None = None) -> _Text:
    text = _Text(value)
    text.where, text.folder = where, folder
    return text


def _parse(source: str, origin: str, folder: Path | None = None) -> Any:
    """Parse YAML into lists and mappings of `_Text`. No tag can run code."""

    class Loader(yaml.BaseLoader):
        def construct_scalar(self, node: Any) -> _Text:
            return _typed(node.value, f"{origin}, line {node.start_mark.line + 1}" if folder else origin, folder)

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            """Refuse a repeated key, of which PyYAML would silently keep the last value."""
            mapping, seen = super().construct_mapping(node, deep), set()
            for key, _ in node.value:
                if key.value in seen:
                    raise ValueError(f"{self.construct_scalar(key).where}: {key.value!r} is set twice. Keep one.")
                seen.add(key.value)
            return mapping

    try:
        return yaml.load(source, Loader)
    except yaml.reader.ReaderError as error:
        position, problem = error.position, f"YAML does not allow the character {source[error.position]!r}."
    except yaml.MarkedYAMLError as error:
        position, problem = error.problem_mark.index if error.problem_mark else 0, f"{error.problem}."
    if ":\xa0" in source:  # text from a web page has them, and YAML notices only on a later line
        position, problem = source.index(":\xa0"), "the colon is followed by a no-break space. Type a plain one."
    line = source.count("\n", 0, position) + 1
    raise ValueError(f"{origin}, line {line}: {problem}")


def _read_fields(kind: Any, given: dict[Any, Any]) -> dict[str, Any]:
    known, hints, values = {each.name: each.metadata for each in fields(kind)}, get_type_hints(kind), {}
    for name, value in given.items():
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"Write {close[0]!r}." if close else f"The settings are {', '.join(known)}."
            raise ValueError(f"{name.where}: there is no setting {name!r}. {hint}")
        item = _item_type(hints[name])
        if item is None or (value and isinstance(value, str) and str in _choices(hints[name])):
            values[str(name)] = _convert(name, value, str if item else hints[name], known[name])
        else:
            item = kind if known[name].get("changes") else item
            values[str(name)] = [_read_item(name, each, item, known[name]) for each in _items(value)]
    return values


def _read_item(name: _Text, value: Any, kind: Any, metadata: Mapping[str, Any]) -> Any:
    name = _typed(name, getattr(next(iter(value), None) if isinstance(value, dict) else value, "where", name.where))
    if metadata.get("changes"):
        return _read_fields(kind, value) if _convert(name, value, dict, {}) else {}
    if not is_dataclass(kind):
        return _convert(name, value, kind, {"least": None})
    values = _read_fields(kind, value if isinstance(value, dict) else {_typed(fields(kind)[0].name, name.where): value})
    for missing in _missing(kind, values):
        raise ValueError(f"{name.where}: this item of {name} does not set {missing!r}.")
    return kind(**values)  # type: ignore[operator]


def _convert(name: _Text, value: Any, hint: Any, metadata: Mapping[str, Any]) -> Any:
    if NoneType in _choices(hint) and _as_it_looks(value) is None:
        return None
    kind, looks = next((each for each in _choices(hint) if each in _EXPECTED), hint), _as_it_looks(value)
    expected = _EXPECTED.get(kind, f"of type {hint}")
    if kind is str and value and isinstance(value, _Text):
        return _find_path(value) if metadata.get("path") else str(value)
    if kind in (int, float):
        least, most = metadata.get("least", 0), metadata.get("most")
        expected += f" from {least} to {most:,}" if most else f" of at least {least}" * (least is not None)
        is_whole = kind is int and isinstance(looks, float) and looks.is_integer()  # a count may be written as 1e9
        kind = Annotated[kind, pydantic.Field(ge=least, le=most, strict=True, allow_inf_nan=False)]
        looks = int(looks) if is_whole else looks
    with suppress(pydantic.ValidationError):
        return pydantic.TypeAdapter(kind).validate_python({} if kind is dict and looks is None else looks)
    raise ValueError(f"{name.where}: {name} must be {expected}, not {value!r}.")


def _as_it_looks(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_it_looks(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_it_looks(item) for item in value]
    for number in int, float:
        with suppress(ValueError):
            return number(value)
    return _WORDS.get(value.lower(), str(value))


def _find_path(text: _Text) -> str:
    """Look for a relative path here and beside its file. If absent, it stays: it may be a Hub name, or new."""

    def matches(folder: Path) -> set[Path]:
        names = [text] if (folder / text).exists() else glob.glob(text, root_dir=folder, recursive=True)
        return {(folder / name).resolve() for name in names}

    if text.folder is None or storage.is_remote(text) or text[0] in "/~":
        return str(text)
    here, beside = matches(Path.cwd()), matches(text.folder)
    if here and beside and here != beside:
        raise ValueError(f"{text.where}: {text} is in both {Path.cwd()} and {text.folder}. Write an absolute path.")
    return str(text.folder / text if beside and not here else text)


def _choices(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) is UnionType else (hint,)


def _item_type(hint: Any) -> Any:
    """X for `list[X]` and `str | list[X]`, and None for any other type."""
    return next((get_args(each)[0] for each in _choices(hint) if get_origin(each) is list), None)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if _as_it_looks(value) in (None, {}) else [value]


def _missing(kind: Any, values: dict[str, Any]) -> list[str]:
    needed = (each.name for each in fields(kind) if each.default is MISSING and each.default_factory is MISSING)
    return [name for name in needed if name not in values]
