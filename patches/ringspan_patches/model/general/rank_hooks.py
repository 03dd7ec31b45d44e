"""Hooks that only some ranks have, as for a log on rank 0.

Reading a sharded tensor needs all ranks. So all of them gather the module's inputs and outputs, and such a hook gets
those plain tensors. It may only look: a change would be on some ranks alone.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan.comm.host_link import any_rank, gather_on_host
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.sharded import ShardedTensor
from ringspan_patches.model.on_ring import OnRing
from ringspan_patches.model.registry import is_undeclared_hook, undeclared_hooks

HookId = tuple[int, int]  # the module's number, and a hash of the hook's name


@contextmanager
def serving_hooks(ring: OnRing, modules: Sequence[nn.Module], device: torch.device) -> Iterator[set[nn.Module]]:
    """Around a forward. It yields the modules that have a hook on any rank."""
    if device.type == "meta":
        yield set()
        return
    in_the_ring = _hooks_of_each_rank(modules, ring.transport, device)
    anywhere = set[HookId]().union(*in_the_ring)
    on_some_ranks = defaultdict(set)
    for number, name in anywhere - set.intersection(*in_the_ring):
        on_some_ranks[number].add(name)
    hooked = {modules[number] for number, _ in anywhere}
    if replicas := ring.replicas_in_step():  # a trial of an island gathers weights
        hooked = set(compress(modules, any_rank([module in hooked for module in modules], replicas, device)))
    rank_hooks = ring.until_the_next_step.enter_context(_RankHooks())
    for number, names in sorted(on_some_ranks.items()):
        rank_hooks.serve(modules[number], names)
    yield hooked
    if on_some_ranks and ring.on_any_rank(rank_hooks.has_changed_something, device):
        raise UnsupportedError(
            "A hook that only some ranks of a ring have changes a module's input or output. Register it on all ranks."
        )


def _hooks_of_each_rank(modules: Sequence[nn.Module], ranks: Transport, device: torch.device) -> list[set[HookId]]:
    mine = sorted({(number, _hash(hook)) for number, each in enumerate(modules) for hook in undeclared_hooks(each)})
    summary = torch.tensor([len(mine), zlib.crc32(repr(mine).encode())], device="cpu")
    summaries = gather_on_host(summary, ranks, device) if ranks.size > 1 else summary[None]
    if (summaries == summary).all():
        return [set(mine)] * ranks.size
    padded = torch.tensor(mine + [(-1, -1)] * (int(summaries[:, 0].max()) - len(mine)), device="cpu")
    return [
        {(number, name) for number, name in theirs if number >= 0}
        for theirs in gather_on_host(padded, ranks, device).tolist()
    ]


def _hash(hook: Any) -> int:
    hook = hook.hook if isinstance(hook, _OnPlainTensors) else hook
    return zlib.crc32(getattr(hook, "__qualname__", type(hook).__qualname__).encode())


class _RankHooks(ExitStack):
    """It lasts until the next step begins, because a checkpoint's recompute runs the hooks again."""

    def __init__(self) -> None:
        super().__init__()
        self.has_changed_something = False

    def serve(self, module: nn.Module, names: set[int]) -> None:
        """`names` are the hashes of those of the module's hooks that some rank lacks."""
        gathered = _Gathered()
        self.enter_context(module.register_forward_pre_hook(gathered.take_inputs, prepend=True, with_kwargs=True))
        self.enter_context(module.register_forward_hook(gathered.take_output, prepend=True))
        for table in module._forward_pre_hooks, module._forward_hooks:
            for key, hook in table.items():
                if is_undeclared_hook(hook) and _hash(hook) in names:
                    table[key] = _OnPlainTensors(hook, gathered, self)
                    self.callback(_put_back, table, key, hook)
        self.enter_context(module.register_forward_hook(gathered.let_go))


def _put_back(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:
        table[key] = hook


class _Gathered:
    """One call's sharded tensors as plain ones."""

    def __init__(self) -> None:
        self.inputs: tuple[Any, Any] = (), {}
        self.output: Any = None

    def take_inputs(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.inputs = _plain((args, kwargs))

    def take_output(self, _: nn.Module, args: Any, output: Any) -> None:
        self.output = _plain(output)

    def let_go(self, *_: Any) -> None:
        self.inputs, self.output = ((), {}), None


def _plain(values: Any) -> Any:
    """A mask has the square of the sequence's length, so it stays sharded."""
    return tree_map_only(Tensor, lambda x: x.full_tensor() if type(x) is ShardedTensor else x, values)


class _OnPlainTensors:
    def __init__(self, hook: Callable[..., Any], gathered: _Gathered, owner: _RankHooks) -> None:
        self.hook, self._gathered, self._owner = hook, gathered, owner

    def __call__(self, module: nn.Module, *given: Any) -> None:
        """It is given the arguments, then perhaps the keywords, and after the forward the output."""
        (args, kwargs), output = self._gathered.inputs, self._gathered.output
        is_after = self in module._forward_hooks.values()
        values = [args, kwargs][: len(given) - is_after] + [output] * is_after
        before = _versions(values)
        result = self.hook(module, *values)
        returns_the_same = result is None or result is (output if is_after else args)
        self._owner.has_changed_something |= not returns_the_same or _versions(values) != before


def _versions(values: Iterable[Any]) -> list[int]:
    return [x._version for x in tree_leaves(values) if isinstance(x, Tensor) and not x.is_inference()]
