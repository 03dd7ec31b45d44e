"""A script's settings, from a YAML file and the command line.

PyYAML parses, but leaves every value as text: its own guess would make text of 1e-4 and a number of 007.
pydantic then converts each value to the type of its field.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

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
    where: str  # how an error begins: the file and the line, or the argument


def read_settings(kind: type[Settings], path: str | Path, overrides: Iterable[str] = ()) -> Settings:
    """Fill a dataclass from a YAML file, and then from command-line arguments.

    A value is read by its field's type, so `1e-4` is a number for a float and `007` is text for a str. Inside
    a dict, which declares no types, whatever looks like a number, `true`, `false` or `null` is one, even in quotes.

    Args:
        kind: The dataclass. Its fields are int, float, bool, str or dict. A number must be finite, and at least
            its field's `metadata["least"]`, which is 0 unless given. Text must not be empty.
        path: A YAML file of at most 1 MiB, in UTF-8 or in UTF-16 with a byte-order mark.
        overrides: Arguments such as "lr=1e-4" or "options={timeout: 60}". Each replaces the file's whole value,
            and the last one for a name wins.

    Returns:
        An instance of `kind`. A field that is set nowhere has its default.

    Raises:
        ValueError: The file is missing or is not YAML; a name is unknown, or is twice in the file; a value does not
            fit its field; or a field without a default is not set. The message names the file and the line, or
            the argument.
    """
    known: dict[str, Field[Any]] = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    types, values = get_type_hints(kind), {}
    for entry in [*_file_entries(Path(path)), *map(_argument_entry, overrides)]:
        if entry.name not in known:
            close = get_close_matches(entry.name, known, n=1)
            hint = f"Write {close[0]!r}." if close else f"The settings are {', '.join(known)}."
            raise ValueError(f"{entry.where}: there is no setting {entry.name!r}. {hint}")
        values[entry.name] = _convert(entry, types[entry.name], known[entry.name].metadata.get("least", 0))
    for name, field in known.items():
        if name not in values and field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{path} does not set {name!r}. Add it there, or pass {name}=... after the file's name.")
    return kind(**values)


def _file_entries(path: Path) -> Iterator[_Entry]:
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is not a settings file. Give a YAML file of at most 1 MiB.")
    tree, values = _parse("".join(read_lines(path)), str(path))
    if not isinstance(values, dict):
        raise ValueError(f"{path}, line 1: write one `name: value` on each line.")
    seen = set()
    for key, _ in tree.value:
        name, where = key.value, f"{path}, line {key.start_mark.line + 1}"
        if name in seen:  # PyYAML would keep the last one without a word
            raise ValueError(f"{where}: {name!r} is set twice. Keep one.")
        seen.add(name)
        yield _Entry(name, values[name], where)


def _argument_entry(argument: str) -> _Entry:
    name, equals, value = argument.partition("=")
    where = f"argument {argument!r}"
    if not equals:
        raise ValueError(f"{where}: write name=value.")
    if value.startswith("{"):  # only a mapping is YAML, so that a file's name may hold ": " or " #"
        _, value = _parse(value, where)
    return _Entry(name, value, where)


def _parse(text: str, where: str) -> tuple[Any, Any]:
    """YAML's syntax tree, which knows the lines, and its values as text. No tag can run code."""
    try:
        return yaml.compose(text, yaml.BaseLoader), yaml.load(text, yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count("\n") + 1
        raise ValueError(f"{where}, line {line}: YAML does not allow the character {text[error.position]!r}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{where}, line {line}: {error.problem}.") from None


def _convert(entry: _Entry, field_type: Any, least: float) -> Any:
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
