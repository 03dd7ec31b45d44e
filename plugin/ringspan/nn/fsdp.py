"""Sharding weights over dp x cp with torch's FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from ringspan.comm.timeline import waiting
from ringspan.errors import UnsupportedError
from ringspan.nn.averaging import CallArguments, WatchedAveraging, call_after_gradient, tensors_in_graph
from ringspan.nn.fsdp_weights import allow_direct_use, gather_arguments
from ringspan.nn.gathering import gathers
from ringspan.nn.gradient_hooks import FullGradient, keeping_hooks
from ringspan.nn.optimizer_check import NO_LONGER_TRAINED, watch_optimizers
from ringspan.nn.weights import ModelPart

# The methods of FSDP's groups of weights in which the host waits on gloo, and the stream that computes on NCCL.
_WAITS = {
    "unshard": "to gather weights",
    "wait_for_unshard": "to gather weights",
    "post_backward": "to average the gradients",
    "finalize_backward": "to average the gradients",
}


def shard_weights(
    model: nn.Module, layers: Iterable[nn.Module], mesh: DeviceMesh, compute_dtype: torch.dtype | None = None
) -> None:
    """Each layer's weights are gathered while it runs, and all others for the whole forward or backward."""
    precision = mixed_precision(compute_dtype)
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    # By default the root stays gathered until a backward. If none comes, an optimizer would be given
    # those copies, or leave them stale. A pipeline's step always ends with its weights sharded.
    fully_shard(model, mesh=mesh, mp_policy=precision, reshard_after_forward=not isinstance(model, ModelPart))


def mixed_precision(compute_dtype: torch.dtype | None) -> MixedPrecisionPolicy:
    """FSDP2's mixed-precision policy. Inputs are not cast, because that would round a count of targets."""
    return MixedPrecisionPolicy(compute_dtype, compute_dtype and torch.float32, cast_forward_inputs=False)


class _Slot(NamedTuple):
    """A weight's place in a module. While its unit runs, FSDP keeps the whole weight there."""

    module: nn.Module
    name: str
    shard: DTensor


class Sharding(WatchedAveraging):
    """Watches a model that FSDP has sharded.

    FSDP reduces the gradients that a unit has as one flat tensor. If one rank lacks a gradient, the sizes differ.
    So just before each unit is reduced, its missing gradients are set to zero.
    """

    def __init__(self, root: nn.Module, mesh: DeviceMesh) -> None:
        """`mesh` is the one that FSDP was given."""
        super().__init__()
        self._root: Any = root
        self._mesh = mesh
        units: list[nn.Module] = [module for module in root.modules() if isinstance(module, FSDPModule)]
        self._slots = {unit: list(_own_slots(unit)) for unit in units}
        self._users = Counter(slot.shard for slots in self._slots.values() for slot in slots)
        self._shards = {(slot.module, slot.name): slot.shard for slots in self._slots.values() for slot in slots}
        self._copies: set[Tensor] = set()  # the gathered weights, which FSDP puts in the shards' places
        self._whole_weights: dict[nn.Module, list[Tensor]] = {}
        self._reduced_last: dict[nn.Module, bool] = {}  # at the end of the backward, for want of an input's gradient
        for unit in self._slots:
            unit.register_forward_pre_hook(self._enter_unit, with_kwargs=True)
            if mesh.size() > 1:
                _time_waits(unit)
        root.register_forward_hook(self._note_forward, prepend=True)  # so that `_complete` comes before FSDP's end
        root.register_forward_pre_hook(gather_arguments, prepend=True, with_kwargs=True)
        for shard in self._users:
            allow_direct_use(shard, mesh)

    def weight_at(self, module: nn.Module, name: str) -> Tensor:
        shard = self._shards.get((module, name))
        return super().weight_at(module, name) if shard is None else shard

    def enter_part(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments | None:
        if self._root_is("FORWARD"):
            return None
        for hook in filter(gathers, list(self._root._forward_pre_hooks.values())):
            args, kwargs = hook(self._root, args, kwargs) or (args, kwargs)
        return args, kwargs

    @torch.compiler.disable
    def leave_part(self, outputs: Any) -> None:
        results = list(tensors_in_graph(outputs))
        for hook in filter(gathers, list(self._root._forward_hooks.values())):
            hook(self._root, (), results)

    def fault_in(self, weights: Sequence[Tensor]) -> str | None:
        if not self._copies.isdisjoint(weights):
            return (
                "The optimizer has FSDP's gathered copies of some weights, which get no gradient. Make it before the "
                "first forward, or call `.reshard()` on the model's FSDP modules first."
            )
        if self._unaveraged and not self._unaveraged.isdisjoint(weights):
            return (
                "FSDP has not averaged some gradients, so they have not reached the optimizer's weights. Run the last "
                "backward before a step with gradient synchronization on, and compute the loss from what the model "
                "returns, as a tensor, tuple or dict."
            )
        return None

    def drop_unused(self) -> None:
        # A module whose weight is used without a call, as by a fused loss, has had no hook put on it.
        self._in_use.update(shard for shard in self._users if shard not in self._hooked and shard.grad is not None)
        groups = [group for group in self._mesh.get_all_groups() if group.size() > 1]
        self._drop_unused(groups, torch.device(self._mesh.device_type))

    def _note_forward(self, root: nn.Module, args: object, outputs: Any) -> None:
        self.watch(outputs)

    @torch.compiler.disable
    def watch(self, outputs: Any) -> None:
        super().watch(outputs)
        # FSDP by itself misses results in a container that it does not know, such as a BatchEncoding.
        self._root._get_fsdp_state()._register_pre_backward_hook(list(tensors_in_graph(outputs)))

    @contextmanager
    def watching_inside(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Let a backward start inside these modules. By itself, FSDP gathers a unit only from the unit's outputs."""

        def note(unit: Any, module: nn.Module, args: object, outputs: Any) -> None:
            self.watch(outputs)
            unit._get_fsdp_state()._register_pre_backward_hook(list(tensors_in_graph(outputs)))

        inside = set(modules) if torch.is_grad_enabled() else set()
        with ExitStack() as stack:
            for unit, slots in self._slots.items():
                for module in inside.intersection(slot.module for slot in slots):
                    stack.enter_context(module.register_forward_hook(partial(note, unit), prepend=True))
            yield

    def _root_is(self, state: str) -> bool:
        return self._root._get_fsdp_state()._training_state.name == state

    def _backward_hook(self) -> Callable[[Tensor], None]:
        reduced_last = self._reduced_last.get(self._root, False)

        def begin(grad: Tensor) -> None:
            # The root runs once for each part that is called by hand. The call that the backward reaches last counts.
            if self._root in self._reduced_last:
                self._reduced_last[self._root] = reduced_last
            self._begin_backward(grad)

        return begin

    @torch.compiler.disable
    def _enter_unit(self, unit: nn.Module, args: object, kwargs: object) -> None:
        # A cast that autocast kept from an earlier forward would pass its gradient on after the unit is reduced.
        torch.clear_autocast_cache()
        if not torch.is_grad_enabled():
            return
        self._whole_weights[unit] = []
        for module, name, shard in self._slots[unit]:
            whole = getattr(module, name)
            if whole is not shard and whole.requires_grad and whole not in self._copies:
                self._copies.add(whole)
                whole.register_hook(partial(_run_hooks_of, shard))
            self._track(whole, shard)
            if shard.requires_grad and shard not in self._hooked:  # TRL's head, for one, uses the shard itself
                self._hooked.add(shard)
                shard.register_hook(partial(self._note_direct_use, shard))
                call_after_gradient(shard, self._note_reduced)
            if whole.requires_grad and self._users[shard] == 1:  # a tied weight's gradient comes at its last use
                self._whole_weights[unit].append(whole)
        # FSDP reduces a unit when the gradient of its inputs is known.
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.grad_fn is not None]
        self._reduced_last[unit] = not inputs
        if inputs:
            inputs[0].register_hook(lambda _: self._leave_unit(unit))

    def _leave_unit(self, unit: nn.Module) -> None:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "FSDP frees a layer's weights after its backward, so a gradient with create_graph=True cannot pass "
                'through it. Use DDP, as with data_parallel="ddp".'
            )
        self._fill(unit)

    def _note_direct_use(self, shard: DTensor, grad: DTensor | None) -> Tensor | None:
        """Note a gradient that reaches a shard directly. `_track` cannot: FSDP calls its hook for all shards."""
        self._arrived.add(shard)
        if shard.grad is not None and shard.is_cuda:  # FSDP may still be writing it, on streams of its own
            streams = self._root._get_fsdp_state()._comm_ctx
            for stream in streams.reduce_scatter_stream, streams.all_reduce_stream:
                torch.cuda.current_stream().wait_stream(stream)
        # FSDP adds its own part to the local tensor, whatever the placements are. Autograd copies a gradient that is
        # not contiguous, and in torch 2.11 the copy of uneven shards is replicated.
        return None if grad is None else grad.redistribute(placements=shard.placements).contiguous()

    def _note_reduced(self, shard: Tensor) -> None:
        self._unaveraged.discard(shard)

    def _fill(self, unit: nn.Module) -> None:
        for weight in self._whole_weights[unit]:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    def _weights(self) -> Sequence[Tensor]:
        return list(self._users)

    def _complete(self) -> None:
        if self._root_is("IDLE"):  # the backward has passed by the outputs, so FSDP's end has come first
            return
        for unit in filter(self._reduced_last.get, self._reduced_last):
            self._fill(unit)

    def _settle(self) -> None:
        self.drop_unused()


def _run_hooks_of(shard: Tensor, grad: Tensor) -> Tensor | None:
    """Run the user's hooks on a weight's shard for the gradient of its gathered copy."""
    hook = FullGradient.of(shard)
    return hook(grad) if hook else None


def _time_waits(unit: Any) -> None:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        for name, purpose in _WAITS.items():
            setattr(group, name, partial(_wait_in, purpose, getattr(type(group), name), group))


@torch.compiler.disable
def _wait_in(purpose: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with waiting(purpose):
        return method(*args, **kwargs)


def _own_slots(module: nn.Module) -> Iterator[_Slot]:
    """The weight slots of an FSDP unit, without those of the units nested in it."""
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(weight, DTensor):
            yield _Slot(module, name, weight)
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _own_slots(child)


@contextmanager
def replacing_weights(model: nn.Module) -> Iterator[None]:
    """Mark the parameters that sharding replaces, so that an optimizer which still has them raises."""
    for weight in model.parameters():
        vars(weight)[NO_LONGER_TRAINED] = weight.requires_grad
    with keeping_hooks([model]):
        yield
    for weight in model.parameters():
        vars(weight).pop(NO_LONGER_TRAINED, None)
    watch_optimizers()
