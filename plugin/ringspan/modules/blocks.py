"""Finding a module's blocks: the repeated layers that do nearly all of its work."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from torch import nn

from ringspan.nn.weights import holders

# A block or a container of blocks, its qualified name, or the class of the blocks; or a list of those.
Blocks: TypeAlias = "nn.Module | str | type[nn.Module] | Iterable[nn.Module | str | type[nn.Module]]"


def find_blocks(root: nn.Module, given: "Blocks | None" = None) -> list[nn.Module]:
    """By default, the members of each outermost `ModuleList`, and of each `Sequential` that repeats a class."""
    if given is None:
        return list(dict.fromkeys(_in_stacks(root)))
    entries = given if isinstance(given, Iterable) and not isinstance(given, nn.Module | str) else [given]
    blocks = dict.fromkeys(block for entry in entries for block in _named_by(entry, root))
    if not blocks or root in blocks:
        raise ValueError(f"`blocks` must name some layers inside {type(root).__name__}, but is {given!r}.")
    return [module for module in root.modules() if module in blocks]


def _in_stacks(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList):
        yield from filter(_is_composite, _members(module))
        return
    in_sequence = module.children() if isinstance(module, nn.Sequential) else ()
    classes = Counter(type(child) for child in in_sequence if _is_composite(child))
    for child in module.children():
        yield from [child] if classes[type(child)] > 1 else _in_stacks(child)


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """A module that has no forward is only a container."""
    if type(module).forward is not nn.Module.forward:
        yield module
        return
    for child in module.children():
        yield from _members(child)


def _is_composite(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _named_by(entry: object, root: nn.Module) -> Iterable[nn.Module]:
    if isinstance(entry, type):
        return [module for module in root.modules() if isinstance(module, entry)]
    by_name = dict(root.named_modules(remove_duplicate=False))
    module = by_name.get(entry) if isinstance(entry, str) else entry
    if not isinstance(module, nn.Module) or module not in by_name.values():
        stacks = [repr(name) for name, each in by_name.items() if isinstance(each, nn.ModuleList | nn.Sequential)]
        what = repr(entry) if not isinstance(entry, nn.Module) else f"a {type(entry).__name__}"
        raise ValueError(
            f"`blocks` has {what}, which is not a submodule of {type(root).__name__}. Pass a container of layers, its "
            f"name, or the layers' class.{' Its containers include ' + ', '.join(stacks[:3]) + '.' if stacks else ''}"
        )
    return module.children() if isinstance(module, nn.Sequential) else _members(module)


def blocks_with_own_weights(root: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Those that share no weight with the rest of the model, and so can each be a unit of FSDP."""
    users = holders(root)

    def owns_its_weights(block: nn.Module) -> bool:
        inside = set(block.modules())
        return all(module in inside for weight in block.parameters() for module, _ in users[weight])

    return list(filter(owns_its_weights, blocks))
