"""What ringspan keeps beside a model between its calls. Only this file changes it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ringspan.comm.host_link import any_rank, gather_on_host
from ringspan.comm.transport import Transport
from ringspan.nn.averaging import Averaging
from ringspan.nn.gathering import any_gathers
from ringspan.nn.intercept import plain_method, swapped
from ringspan.nn.randomness import adopt_random_state, random_state
from ringspan.options import Options
from ringspan_patches.model.attention import RingConfig
from ringspan_patches.model.call import Call
from ringspan_patches.model.family import find_kind
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.layers import give_kind
from ringspan_patches.model.probe.findings import FindingsCache

SomeFeature = TypeVar("SomeFeature", bound=Feature)


class Unsharded:
    """Every rank runs all tokens of the call, because it decodes with a K/V cache."""


@dataclass(frozen=True)
class HeadAlone:
    """Only the head runs. In place of the decoder's work, the model gets these outputs."""

    outputs: Any


@dataclass(frozen=True)
class Caller:
    """What the code that calls the model has said about its calls. See `OnRing.called_with`."""

    options: Options
    takes_sharded_outputs: bool = False  # it is a library's trainer, and no code of the user's sees them
    computes_padding: bool | None = None  # a pipeline decides it, because its stages must agree
    is_counted: bool = True  # by the meters
    is_checked: bool = True  # by the features


class OnRing:
    """Every interceptor on a module has this one object."""

    running: Any  # a record of the forward that is under way, or None

    def __init__(self, root: nn.Module, transport: Transport, options: Options, replicas: Transport | None) -> None:
        self.root, self.transport = root, transport
        self.replicas = replicas  # one rank of each ring, if there are several
        self.tensor_parallel: Transport | None = None
        self.is_pipeline_stage = False
        self.keeps_own_batch = False  # the ring is this rank alone, as under dynamic context parallelism
        self.blocks: list[nn.Module] = []  # those that can be called by hand. A decoder's layers cannot.
        self.averaging = Averaging()
        self.features: list[Feature] = []
        self.caller = Caller(options)
        self.running = None
        self.until_the_next_step = ExitStack()
        self._has_run = False

    # Setting up

    def add(self, feature: Feature) -> None:
        self.features.append(feature)

    def find(self, kind: type[SomeFeature]) -> SomeFeature | None:
        return next((feature for feature in self.features if isinstance(feature, kind)), None)

    def average_with(self, averaging: Averaging) -> None:
        """For whoever puts DDP or FSDP around the model."""
        self.averaging = averaging

    # Around calls

    @property
    def options(self) -> Options:
        return self.caller.options

    def is_first_forward(self) -> bool:
        """It is true only once."""
        has_run, self._has_run = self._has_run, True
        return not has_run

    def called_with(self, **changes: Any) -> AbstractContextManager[None]:
        """Inside, `caller` has these values."""
        return swapped(self, "caller", replace(self.caller, **changes))

    @contextmanager
    def run(self, activity: object) -> Iterator[None]:
        before, self.running = self.running, activity
        try:
            yield
        finally:
            self.running = before

    # The module and its ranks

    def gathers_weights(self) -> bool:
        """As under FSDP or ZeRO-3. Every forward then needs all ranks that share them."""
        return any_gathers(self.root.modules())

    def replicas_in_step(self) -> Transport | None:
        """One rank of each ring, if they gather weights together and so must call the same modules."""
        return self.replicas if self.replicas is not None and self.gathers_weights() else None

    def device_for(self, inputs: Mapping[str, Any]) -> torch.device:
        """The device of the messages. Offloaded weights wait on the CPU, which NCCL cannot reach."""
        on_device = (x for x in inputs.values() if isinstance(x, Tensor) and not x.is_cpu)
        return next(on_device, next(self.root.parameters())).device

    def on_any_rank(self, holds: bool, device: torch.device) -> bool:
        """Whether something holds on any rank that works on this batch."""
        for ranks in filter(None, (self.transport, self.tensor_parallel)):
            (holds,) = any_rank([holds], ranks, device)
        return holds

    def on_any_replica(self, holds: bool, device: torch.device) -> bool:
        """Whether something that holds for a whole ring does so for any ring that gathers weights with this one."""
        return any_rank([holds], replicas, device)[0] if (replicas := self.replicas_in_step()) else holds

    def follow_the_first_ranks_draws(self, device: torch.device) -> None:
        """So that a draw on a plain tensor, such as whether to skip a layer, is one draw for the whole ring."""
        if device.type != "meta" and not (first := self.first_ranks(mine := random_state(device), device)).equal(mine):
            adopt_random_state(first, device)

    def first_ranks(self, value: Tensor, device: torch.device) -> Tensor:
        """The value of the first rank that works on this batch, on all of them. `device` is that of the messages."""
        moment = "to follow the first rank"
        for ranks in filter(None, (self.transport, self.tensor_parallel)):
            values = gather_on_host(value, ranks, device, moment) if value.is_cpu else ranks.all_gather(value, moment)
            value = values[0]
        return value


class ModelOnRing(OnRing):
    """For a transformers model whose decoder reads text."""

    running: Call | Unsharded | HeadAlone | None

    def __init__(
        self,
        root: nn.Module,
        path: list[Any],
        transport: Transport,
        options: Options,
        replicas: Transport | None,
        is_pipeline_stage: bool,
    ) -> None:
        """`path` is the transformers models from the outermost down to the decoder. `root` is or wraps the first."""
        super().__init__(root, transport, options, replicas)
        self.path, self.model, self.decoder = path, path[0], path[-1]
        self.is_pipeline_stage = is_pipeline_stage
        self.summing_over_tp: Callable[[Tensor], Tensor] | None = None
        self.findings = FindingsCache()

    def equip(self) -> None:
        """Give the decoder's modules their kinds and interceptors. Those that have them are left as they are."""
        modules = list(self.decoder.modules())
        for feature in self.features:
            feature.equip(modules)
        for module in modules:
            if kind := find_kind(module):
                give_kind(module, kind)

    def split_heads_over(self, ranks: Transport, summing: Callable[[Tensor], Tensor]) -> None:
        """For tensor parallelism. `summing` returns its input, and all-reduces the gradient over those ranks."""
        self.tensor_parallel, self.summing_over_tp = ranks, summing

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """The model as it was, for generation."""
        with self.run(Unsharded()), ExitStack() as stack:
            for layer in self.decoder.modules():
                if isinstance(view := vars(layer).get("config"), RingConfig):
                    stack.enter_context(swapped(layer, "config", view.plain))
            yield

    def arguments_of_decoder(self) -> set[str]:
        return set(inspect.signature(plain_method(self.decoder)).parameters)


def ring_of(model: nn.Module) -> ModelOnRing | None:
    """For a transformers model itself, not for a wrapper around one."""
    return vars(model).get("_ringspan")


def any_ring_of(module: nn.Module) -> OnRing | None:
    """Also for a module that is no decoder."""
    return ring_of(module) or vars(module).get("_ringspan_module")
