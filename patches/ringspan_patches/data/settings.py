"""Reading a script's settings from a YAML file and the command line."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import yaml

Settings = TypeVar("Settings")

_LARGEST_FILE = 2**20
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}


def read_settings(kind: type[Settings], path: str | Path, overrides: Iterable[str] = ()) -> Settings:
    """Fill the dataclass `kind` from a file, and then from arguments such as "lr=1e-4".

    Its fields are int, float, bool, str or dict. Numbers are at least 0, or a field's `metadata["least"]`.
    """
    known: dict[str, Field[Any]] = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    values = {}
    for where, name, node in (*_entries(Path(path)), *map(_argument, overrides)):
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"Write {close[0]!r}." if close else f"The settings are {', '.join(known)}."
            raise ValueError(f"{where}: there is no setting {name!r}. {hint}")
        values[name] = _value(node, known[name], where)
    for name, field in known.items():
        if name not in values and field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{path} does not set {name!r}. Add it there, or pass {name}=... after the file's name.")
    return kind(**values)


def _entries(path: Path) -> Iterator[tuple[str, str, yaml.Node]]:
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is not a settings file. Give a YAML file of at most 1 MiB.")
    root, seen = _parse(path.read_bytes(), str(path)), set()
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path}, line 1: write one `name: value` on each line.")
    for key, node in root.value:
        where, name = f"{path}, line {key.start_mark.line + 1}", str(key.value)
        if name in seen:
            raise ValueError(f"{where}: {name!r} is set twice. Keep one.")
        seen.add(name)
        yield where, name, node


def _argument(text: str) -> tuple[str, str, yaml.Node]:
    name, equals, value = text.partition("=")
    where = f"argument {text!r}"
    if not equals:
        raise ValueError(f"{where}: write name=value.")
    return where, name, _parse(value.encode(), where) if value.startswith("{") else yaml.ScalarNode("", value)


def _parse(raw: bytes, where: str) -> Any:
    try:
        return yaml.compose(raw, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        line = raw[: error.position].count(b"\n") + 1
        raise ValueError(f"{where}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{where}, line {line}: {error.problem}.") from None


def _value(node: yaml.Node, field: Field[Any], where: str) -> Any:
    """By the field's type and not by YAML's guess, for which 1e-4 is text and 007 a number."""
    kind: Any = field.type
    value = node.value if kind is str else _plain(node)
    if kind is dict and value is None:
        return {}
    if (kind is float and type(value) is int) or (kind is int and type(value) is float and value.is_integer()):
        value = kind(value)
    if type(value) is not kind or value == "":
        raise ValueError(f"{where}: {field.name} must be {_KINDS[kind]}, not {_plain(node)!r}.")
    if kind in (int, float) and not (least := field.metadata.get("least", 0)) <= value < math.inf:
        raise ValueError(f"{where}: {field.name} must be at least {least}, and finite, not {value}.")
    return value


def _plain(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _plain(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    for number in int, float:
        with suppress(ValueError):
            return number(node.value)
    return {"true": True, "false": False, "null": None, "~": None, "": None}.get(node.value.lower(), node.value)
