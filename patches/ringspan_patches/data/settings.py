"""A script's settings, from a YAML file and the command line.

PyYAML parses, but leaves every value as text: its own guess would make text of 1e-4 and a number of 007.
pydantic then converts each value to the type of its field.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import pydantic
import yaml
from pydantic import BeforeValidator, InstanceOf

from ringspan_patches.data.decoding import read_lines

Settings = TypeVar("Settings")

_LARGEST_FILE = 2**20
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class _Entry(NamedTuple):
    name: str
    value: Any  # text, or lists and mappings of text
    origin: str  # the file or the argument
    node: yaml.Node | None = None  # the value's syntax tree, if it is in a file
    line: int | None = None

    @property
    def where(self) -> str:
        """How an error begins."""
        return self.origin if self.line is None else f"{self.origin}, line {self.line}"

    def children(self) -> Iterator["_Entry"]:
        """A mapping's entries, or a list's items, which go by the list's name."""
        is_mapping = isinstance(self.value, dict)
        if self.node is None:
            named = self.value.items() if is_mapping else ((self.name, item) for item in self.value)
            yield from (_Entry(name, value, self.origin) for name, value in named)
        elif is_mapping:
            for key, node in self.node.value:
                yield _Entry(key.value, self.value[key.value], self.origin, node, key.start_mark.line + 1)
        else:
            for item, node in zip(self.value, self.node.value, strict=True):
                yield _Entry(self.name, item, self.origin, node, node.start_mark.line + 1)


def read_settings(kind: type[Settings], path: str | Path, overrides: Iterable[str] = ()) -> Settings:
    """Fill a dataclass from a YAML file, and then from command-line arguments.

    A value is read by its field's type, so `1e-4` is a number for a float and `007` is text for a str. Inside
    a dict, which declares no types, whatever looks like a number, `true`, `false` or `null` is one, even in quotes.

    Args:
        kind: The dataclass. Its fields are int, float, bool, str or dict, perhaps `| None`, or lists. A number must
            be finite, and at least its field's `metadata["least"]`, which is 0 unless given. Text must not be empty.
            A list holds text or dataclasses, whose first field may stand alone. With `metadata["changes"]`, it holds
            dicts with some of the fields of `kind` itself. A single item needs no brackets.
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
    values = _read_fields(kind, _file(Path(path)).children())
    for argument in overrides:
        _override(kind, values, argument)
    for name in _missing(kind, values):
        raise ValueError(f"{path} does not set {name!r}. Add it there, or pass {name}=... after the file's name.")
    return kind(**values)


def _file(path: Path) -> _Entry:
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is not a settings file. Give a YAML file of at most 1 MiB.")
    tree, values = _parse("".join(read_lines(path)), str(path))
    if not isinstance(values, dict):
        raise ValueError(f"{path}, line 1: write one `name: value` on each line.")
    return _Entry("", values, str(path), tree)


def _override(kind: Any, values: dict[str, Any], argument: str) -> None:
    name, equals, value = argument.partition("=")
    where = f"argument {argument!r}"
    if not equals:
        raise ValueError(f"{where}: write name=value.")
    lists_of_changes = [field.name for field in fields(kind) if field.metadata.get("changes")]
    if (inside := re.fullmatch(r"(\w+)\.(\d+)\.(\w+)", name)) and inside[1] in lists_of_changes:
        changes, number = values.get(inside[1], []), int(inside[2])
        if not 1 <= number <= len(changes):
            raise ValueError(f"{where}: there are {len(changes)} {inside[1]}, and they are counted from 1.")
        values, name = changes[number - 1], inside[3]
    # Only a mapping or a list is YAML, so that a file's name may hold ": " or " #".
    is_list = value.startswith("[") and value.endswith("]") and _item_type(get_type_hints(kind).get(name))
    if value.startswith("{") or is_list:
        _, value = _parse(value, where)
    values |= _read_fields(kind, [_Entry(name, value, where)])


def _read_fields(kind: Any, entries: Iterable[_Entry]) -> dict[str, Any]:
    known, types = {field.name: field for field in fields(kind)}, get_type_hints(kind)
    values: dict[str, Any] = {}
    for entry in entries:
        if entry.name not in known:
            close = get_close_matches(entry.name, known, n=1)
            hint = f"Write {close[0]!r}." if close else f"The settings are {', '.join(known)}."
            raise ValueError(f"{entry.where}: there is no setting {entry.name!r}. {hint}")
        field_type, metadata = types[entry.name], known[entry.name].metadata
        item_type = _item_type(field_type)
        is_plain_text = get_origin(field_type) is UnionType and isinstance(entry.value, str) and entry.value
        if item_type is None or is_plain_text:
            values[entry.name] = _convert(entry, str if item_type else field_type, metadata.get("least", 0))
        elif metadata.get("changes"):
            values[entry.name] = [_read_changes(kind, item) for item in _items(entry)]
        else:
            values[entry.name] = [_read_item(item_type, item) for item in _items(entry)]
    return values


def _missing(kind: Any, values: dict[str, Any]) -> list[str]:
    needed = (field.name for field in fields(kind) if field.default is MISSING and field.default_factory is MISSING)
    return [name for name in needed if name not in values]


def _item_type(field_type: Any) -> Any:
    """X for `list[X]` and `str | list[X]`, and None for any other type."""
    choices = get_args(field_type)
    if len(choices) == 2 and choices[0] is str and get_origin(field_type) is UnionType:
        field_type = choices[1]
    return get_args(field_type)[0] if get_origin(field_type) is list else None


def _items(entry: _Entry) -> Iterable[_Entry]:
    if isinstance(entry.value, list):
        return entry.children()
    return [] if _as_it_looks(entry.value) in (None, {}) else [entry]


def _read_item(kind: Any, entry: _Entry) -> Any:
    if not is_dataclass(kind):
        return _convert(entry, kind, -math.inf)
    entries = entry.children() if isinstance(entry.value, dict) else [entry._replace(name=fields(kind)[0].name)]
    values = _read_fields(kind, entries)
    for name in _missing(kind, values):
        raise ValueError(f"{entry.where}: this item of {entry.name} does not set {name!r}.")
    return kind(**values)  # type: ignore[operator]


def _read_changes(kind: Any, entry: _Entry) -> dict[str, Any]:
    return _read_fields(kind, entry.children()) if _convert(entry, dict, 0) else {}


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would keep the last of two values for a name without a word."""
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice. Keep one", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def _parse(text: str, where: str) -> tuple[Any, Any]:
    """YAML's syntax tree, which knows the lines, and its values as text. No tag can run code."""
    try:
        return yaml.compose(text, yaml.BaseLoader), yaml.load(text, _Loader)
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count("\n") + 1
        raise ValueError(f"{where}, line {line}: YAML does not allow the character {text[error.position]!r}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = ""
        if ":\xa0" in text:  # text from a web page has them, and YAML notices only on a later line
            line = text[: text.index(":\xa0")].count("\n") + 1
            hint = " The colon is followed by a no-break space, so type a plain one."
        raise ValueError(f"{where}, line {line}: {error.problem}.{hint}") from None


def _convert(entry: _Entry, field_type: Any, least: float) -> Any:
    for plain in int, float, str:
        if field_type == plain | None:
            return None if _as_it_looks(entry.value) is None else _convert(entry, plain, least)
    rule, expected = _rule_for(field_type, least)
    try:
        return pydantic.TypeAdapter(rule).validate_python(entry.value)
    except pydantic.ValidationError:
        raise ValueError(f"{entry.where}: {entry.name} must be {expected}, not {entry.value!r}.") from None


def _rule_for(field_type: Any, least: float) -> tuple[Any, str]:
    """What a field accepts, as a type for pydantic and in words for the user."""
    whole_number = Annotated[int, pydantic.Field(ge=least), BeforeValidator(_as_whole_number)]
    number = Annotated[float, pydantic.Field(ge=least, allow_inf_nan=False), BeforeValidator(_as_number)]
    text = Annotated[InstanceOf[str], pydantic.Field(min_length=1)]  # `str` would refuse a path that is not UTF-8
    mapping = Annotated[dict, BeforeValidator(_as_mapping)]
    rules: dict[Any, tuple[Any, str]] = {
        int: (whole_number, f"a whole number of at least {least}"),
        float: (number, f"a finite number of at least {least}"),
        bool: (bool, "true or false"),
        str: (text, "text"),
        dict: (mapping, "a mapping"),
    }
    return rules.get(field_type, (Annotated[field_type, BeforeValidator(_as_it_looks)], f"of type {field_type}"))


def _as_number(value: Any) -> Any:
    """A number as Python spells it. Anything else stays as it is."""
    for number in int, float:
        with suppress(TypeError, ValueError):
            return number(value)
    return value


def _as_whole_number(value: Any) -> Any:
    """A count may be written as 1e9."""
    number = _as_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _as_mapping(value: Any) -> Any:
    """A name with nothing after it is an empty mapping."""
    mapping = _as_it_looks(value)
    return {} if mapping is None else mapping


def _as_it_looks(value: Any) -> Any:
    """For values that have no declared type."""
    if isinstance(value, dict):
        return {key: _as_it_looks(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_it_looks(item) for item in value]
    return _WORDS.get(value.lower(), _as_number(value))
