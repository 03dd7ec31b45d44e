"""The ring that a flag asked for: its process groups, and what its ranks must have in common."""

import hashlib
import io
import warnings
from collections.abc import Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from ringspan import remedies
from ringspan.comm import timeouts
from ringspan.comm.host_link import gather_on_host
from ringspan.comm.nccl import ring_group_options
from ringspan.comm.topology import Topology
from ringspan.comm.transport import GroupTransport
from ringspan.errors import UnsupportedError
from ringspan.options import Options
from ringspan_patches.integrations import request, size

if TYPE_CHECKING:
    from ringspan_patches.features.reporting import FirstLine
    from ringspan_patches.model.on_ring import OnRing

Value = TypeVar("Value")

_options: dict[str, Any] = {}  # from `enable`
_rings: dict[object, "Ring"] = {}  # those that this process has started, by their settings
_command_line: dict[str, Any] = {}  # the options from `ringspan run`
_by_ringspan_run = _checkpointing = False


def obey_the_command_line(options: Mapping[str, Any], checkpointing: bool) -> None:
    """Apply the flags of `ringspan run`. `checkpointing` turns on gradient checkpointing for every model."""
    global _by_ringspan_run, _checkpointing
    options = dict(options)
    if "cp" in options:
        size.give(options.pop("cp"), "`ringspan run --set`")
    add_options(options)
    _command_line.update(options)
    _by_ringspan_run, _checkpointing = True, checkpointing


def add_options(options: Mapping[str, Any]) -> None:
    Options.parse(_options | dict(options))
    for name in options.keys() & _command_line.keys():
        if options[name] != _command_line[name]:
            raise ValueError(
                f"{name} is {options[name]!r} in the script's ringspan.enable(), but {_command_line[name]!r} in "
                "`ringspan run --set`. Set it in one place."
            )
    if _rings and not options.items() <= _options.items():
        raise RuntimeError("The ring is already running. Give the options in the first call of ringspan.enable().")
    _options.update(options)


def start_ring(
    cp: int,
    tp: int,
    options: Mapping[str, Any],
    device: torch.device,
    framework: remedies.Framework | None = "accelerate",
) -> "Ring":
    """Start the ring, on every rank. `options` are those in the DeepSpeed config. Equal calls share one ring."""
    choose_remedies(framework, cp * tp, options)
    options = all_options(options)
    settings = cp, tp, frozenset(options.items()), device, dist.group.WORLD
    if settings not in _rings:
        _rings[settings] = Ring(cp, tp, options, device)
    return _rings[settings]


def all_options(in_the_config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a DeepSpeed config, with those from `enable` and the command line."""
    for name in in_the_config.keys() & _options.keys():
        if in_the_config[name] != _options[name]:
            raise ValueError(
                f"{name} is {in_the_config[name]!r} in the DeepSpeed config, but {_options[name]!r} in "
                f"{'`ringspan run --set`' if name in _command_line else 'ringspan.enable()'}. Set it in one place."
            )
    return _options | dict(in_the_config)


def choose_remedies(framework: remedies.Framework | None, ranks: int, in_the_config: Mapping[str, Any]) -> None:
    """`ranks` work on each batch."""
    replicas = dist.get_world_size() // ranks if dist.is_initialized() else 1
    in_the_script = _options.keys() - _command_line.keys()
    remedies.started(remedies.Start(framework, replicas, ranks, _by_ringspan_run, in_the_script, set(in_the_config)))


def get_ready(wrapped: nn.Module) -> None:
    """For a model that is about to go on the ring."""
    from ringspan_patches.attach import enable_activation_checkpointing
    from ringspan_patches.model.locate import transformers_model

    model = transformers_model(wrapped)
    if getattr(model, "is_distributed_loading_by_transformers", False):
        raise UnsupportedError(
            "The ring cannot be combined with a model that was loaded with `distributed_config`. "
            "Load it plainly, and give accelerate FSDP2, with tp_size if you want it."
        )
    if _checkpointing and not getattr(model, "is_gradient_checkpointing", False):
        enable_activation_checkpointing(model)


def forget_rings_and_options() -> None:
    global _by_ringspan_run, _checkpointing
    _rings.clear()
    size.forget()
    _options.clear()
    _command_line.clear()
    _by_ringspan_run = _checkpointing = False
    remedies.started(remedies.Start())


def stay_off(options: Mapping[str, Any]) -> None:
    """Warn of options that have no effect. If a ring runs, this is only a second engine or Accelerator beside it."""
    if not _rings and (unused := [*(_options | dict(options)), *["--checkpointing"] * _checkpointing]):
        warnings.warn(
            f"The context-parallel size is 1, so ringspan is off and ignores {', '.join(unused)}. "
            'Give a size, as in ringspan.enable(cp=4) or cp="dynamic". Without one, only `memory` has an effect.',
            stacklevel=1,
        )


class Ring:
    """This rank's ring. `transport` reaches its other ranks, and `peers` one rank of every other ring."""

    def __init__(self, cp: int, tp: int, options: Mapping[str, Any], device: torch.device) -> None:
        self.topology = Topology.of_world(dist.get_world_size(), cp, tp)
        self.dp, self.cp, self.tp = self.topology.dp, cp, tp
        self._first_line: FirstLine | None = None
        self.has_model, self._timeout_given = False, "timeout" in options
        timeouts.make_job_groups(owns_default_group=self._timeout_given)
        self.options, self.device = timeouts.choose(options), device
        self.transport = self._connect(self.topology.rings(), carries_a_ring=True)
        self.peers = self._connect(self.topology.peers())
        self.limit_wait(dist.group.WORLD)
        self.expert_mesh: DeviceMesh | None = None  # it is made with the first model that FSDP2 shards

    def limit_wait(self, *groups: Any) -> None:
        """Give these process groups of other libraries the `timeout` option, if the user has set it."""
        for group in groups if self._timeout_given else ():
            group.set_timeout(timedelta(seconds=self.options.timeout))

    def refuse_expert_parallel(self, backend: str) -> None:
        if (size := self.options.expert_parallel) > 1:
            raise UnsupportedError(
                f"expert_parallel={size} cannot be combined with {backend}. Use FSDP2, or leave the option out."
            )

    def attach(self, wrapped: nn.Module) -> list["OnRing"]:
        """Put a module on the ring, or each of its text models if it has several, unless they are there."""
        # Not before the script imports transformers.
        from ringspan_patches.model.locate import separate_models
        from ringspan_patches.model.on_ring import any_ring_of

        request.require_the_libraries_in_use()
        models: list[OnRing] = []
        for part in [wrapped] if any_ring_of(wrapped) else separate_models(wrapped):
            models += list(filter(None, map(any_ring_of, part.modules()))) or [self._attach_one(part)]
        self.has_model = True
        request.fulfil()
        return models

    def _attach_one(self, wrapped: nn.Module) -> "OnRing":
        from ringspan_patches.attach import attach
        from ringspan_patches.features.reporting import FirstLine
        from ringspan_patches.model.locate import transformers_model

        get_ready(wrapped)
        on_ring = attach(wrapped, self.transport, self.options, self.topology, self.peers if self.dp > 1 else None)
        self._first_line = self._first_line or FirstLine(self.topology)
        on_ring.add(self._first_line)
        if not hasattr(on_ring, "decoder"):  # so that noise which is drawn outside the model is the same in the ring
            on_ring.follow_the_first_ranks_draws(self.device)
        # Trainer's label smoothing shifts labels only for a model whose name it knows, and FSDP2 changes the name.
        model = transformers_model(wrapped)
        model._get_name = partial(str, model._get_name())
        return on_ring

    def first_ranks(self, value: Value) -> Value:
        """Broadcast `value` from the ring's first rank."""
        first, buffer = self.transport.rank == 0, io.BytesIO()
        torch.save(tree_map_only(torch.Tensor, _without_its_base, value), buffer)
        summary = torch.tensor([buffer.tell(), *hashlib.sha256(buffer.getbuffer()).digest()], device="cpu")
        summaries = gather_on_host(summary, self.transport, self.device)
        if (summaries == summary).all():  # as with most loaders. Nothing is sent, and no host waits for its GPU.
            return value
        if first:
            data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).to(self.device)
            self.transport.exchange([(peer, data) for peer in range(1, self.cp)], [])()
            return value
        data = torch.empty(int(summaries[0, 0]), dtype=torch.uint8, device=self.device)
        self.transport.exchange([], [(0, data)])()

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self.device)

        # These bytes come from the job's own first rank, like those of torch's broadcast_object_list.
        return torch.load(io.BytesIO(data.cpu().numpy().data), map_location=place, weights_only=False)

    def same_batches(self, batches: Iterator[Value]) -> Iterator[Value]:
        """Broadcast the first rank's batches. The other ranks load too, to keep their generators in step."""
        while (batch := self.first_ranks(next(batches, StopIteration))) is not StopIteration:
            yield batch  # type: ignore[misc]

    def _connect(self, groups: list[list[int]], carries_a_ring: bool = False) -> GroupTransport:
        timeout = timedelta(seconds=self.options.timeout)
        options = ring_group_options(timeout) if carries_a_ring else None
        group, _ = dist.new_subgroups_by_enumeration(groups, timeout, pg_options=options)
        return GroupTransport(group)

    def __deepcopy__(self, memo: object) -> "Ring":
        return self


def _without_its_base(x: torch.Tensor) -> torch.Tensor:
    """Copy a view, because `torch.save` writes all the storage behind it, which may be an entire corpus."""
    return x.clone() if x.layout == torch.strided and x.untyped_storage().nbytes() > x.nbytes else x
