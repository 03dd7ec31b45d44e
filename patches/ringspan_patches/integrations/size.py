"""The size that `enable(cp=...)` or `ringspan run --set cp=...` has given. A config may give it too."""

from ringspan.options import Size, check_size

_given: Size | None = None
source = "ringspan.enable()"


def give(size: object, where: str) -> None:
    global _given, source
    agree_with(size := check_size(size), where)
    if _given is None:
        _given, source = size, where


def given() -> Size:
    return _given or 1


def agree_with(size: Size, where: str) -> Size:
    if _given not in (None, size):
        raise ValueError(f"cp is {size!r} in {where}, but {_given!r} in {source}. Set it in one place.")
    return size


def forget() -> None:
    global _given
    _given = None
