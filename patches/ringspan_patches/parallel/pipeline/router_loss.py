"""The router's auxiliary loss, over a step that is cut into micro-batches and stages.

transformers takes that loss over all layers and tokens at once. With one choice of experts for each layer and token:

    loss = experts * sum over experts of (times it was chosen / choices) * (sum of its probabilities / choices)

That is no sum over micro-batches. But only the probabilities have a gradient, and the loss is linear in them.
So a first pass without gradients counts, and in the second each stage and micro-batch weighs its own probabilities
by the whole step's counts. In both, the model's own forward calls us in place of its `load_balancing_loss_func`.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ringspan.comm.failures import gather_objects
from ringspan.comm.host_link import any_rank
from ringspan.comm.transport import GroupTransport
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import plain_method, swapped
from ringspan.sharded import all_plain
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.provenance import TRANSFORMERS, written_by
from ringspan_patches.model.registry import forward_author, is_foreign_hook

_FUNCTION = "load_balancing_loss_func"
_REMEDY = "Turn output_router_logits off, or use pp=1 and microbatches=1."

RouterLogits = tuple[Tensor, ...] | None  # [tokens, experts] for each layer that routes


@dataclass(frozen=True)
class RouterLoad:
    """What the routers did with some tokens in some layers. Loads add up."""

    choices: Tensor  # layers x real tokens
    chosen: Tensor  # [experts]
    probability: Tensor  # [experts]

    @staticmethod
    def of(logits: tuple[Tensor, ...], top_k: int, attention_mask: Tensor | None) -> "RouterLoad":
        chosen = torch.zeros_like(logits[0], dtype=torch.float32)  # [tokens, experts]
        for layer in logits:
            best = layer.softmax(dim=-1).topk(top_k, dim=-1).indices
            chosen = chosen + torch.zeros_like(chosen).scatter(-1, best, 1.0)
        counts = _sum_over_real_tokens(chosen, attention_mask)
        return RouterLoad(counts.sum() / top_k, counts, probability_sums(logits, attention_mask))

    def __add__(self, other: "RouterLoad") -> "RouterLoad":
        return RouterLoad(
            self.choices + other.choices, self.chosen + other.chosen, self.probability + other.probability
        )

    def to(self, device: torch.device | str) -> "RouterLoad":
        return RouterLoad(*(each.to(device) for each in astuple(self)))

    def loss_of(self, probability: Tensor) -> Tensor:
        """The part of the loss that is due to some of this load's probabilities."""
        return (len(self.chosen) * (self.chosen * probability).sum() / self.choices.clamp(min=1) ** 2).float()


def probability_sums(logits: tuple[Tensor, ...], attention_mask: Tensor | None) -> Tensor:
    """[experts]. The logits may be sharded over the ring. Layers are added up first, so that it needs one sum."""
    probabilities = (layer.softmax(dim=-1).float() for layer in logits)
    return _sum_over_real_tokens(sum(probabilities, next(probabilities)), attention_mask)


def _sum_over_real_tokens(values: Tensor, attention_mask: Tensor | None) -> Tensor:
    if attention_mask is not None:
        values = values * attention_mask.flatten().to(values.device, values.dtype)[:, None]
    return all_plain(values.sum(dim=0)).double()


class RouterLoss:
    """One step's. Run all micro-batches inside `counting()`, and then all of them again inside `weighing()`."""

    def __init__(self, ring: ModelOnRing, peers: GroupTransport, device: torch.device) -> None:
        self._ring, self._peers, self._device = ring, peers, device
        self._load: RouterLoad | None = None  # None as long as no layer has routed
        self._coefficient = torch.zeros((), device=device)
        self.is_counting = False

    @property
    def value(self) -> Tensor:
        """What the model adds to the loss of the whole batch. It is known once the step has been counted."""
        return self._coefficient * (0 if self._load is None else self._load.loss_of(self._load.probability))

    @contextmanager
    def counting(self) -> Iterator[None]:
        with self._standing_in(self._count), swapped(self, "is_counting", True):
            yield
        # A stage of dense layers alone has no load, and does not know how many experts there are.
        mine = None if self._load is None else (self._load.to("cpu"), self._coefficient.cpu())
        if stages := [each for each in gather_objects(mine, self._peers.group) if each]:
            loads, coefficients = zip(*stages, strict=True)
            self._load, self._coefficient = sum(loads[1:], loads[0]).to(self._device), coefficients[0].to(self._device)

    def note_coefficient(self, added: Tensor) -> None:
        """While we count, we tell the model that its router's loss is 1. So what it has added is its coefficient."""
        self._coefficient = added.float()

    @contextmanager
    def weighing(self) -> Iterator[None]:
        """The model's loss gets the gradient of its share, but not the value, which would hide any other term."""
        with self._standing_in(self._weigh):
            yield

    @contextmanager
    def _standing_in(self, function: Callable[..., Tensor]) -> Iterator[None]:
        # No one else reads the router logits, so each rank need hold only those of its own tokens.
        with swapped(_home(self._ring.model), _FUNCTION, function), self._ring.called_with(takes_sharded_outputs=True):
            yield

    @torch.compiler.disable
    def _count(self, logits: RouterLogits, _: int, top_k: int, attention_mask: Tensor | None) -> Tensor:
        if logits:
            load = RouterLoad.of(logits, top_k, attention_mask)
            self._load = load if self._load is None else self._load + load
        return torch.ones((), device=self._device)

    @torch.compiler.disable
    def _weigh(self, logits: RouterLogits, _: int, top_k: int, attention_mask: Tensor | None) -> Tensor:
        if not logits or self._load is None or not torch.is_grad_enabled():
            return torch.zeros((), device=self._device)
        share = self._load.loss_of(probability_sums(logits, attention_mask))
        return share - share.detach()


class WithLoss(torch.autograd.Function):
    """The hidden states as they are. Their backward also starts that of `loss`, which no later stage sees."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, ctx.one


def wants_router_logits(ring: ModelOnRing, inputs: Mapping[str, Any]) -> bool:
    given = inputs.get("output_router_logits")
    return bool(getattr(ring.decoder.config, "output_router_logits", False) if given is None else given)


def has_router_loss(
    ring: ModelOnRing,
    outermost: nn.Module,
    parts: Sequence[Mapping[str, Any]],
    groups: Sequence[dist.ProcessGroup],
    device: torch.device,
) -> bool:
    """Whether any rank in `groups` has one in this step. All refuse any other use of the router logits."""
    wanted = any(wants_router_logits(ring, part) for part in parts)
    if not wanted and not hasattr(ring.decoder.config, "output_router_logits"):
        return False
    function = getattr(_home(ring.model), _FUNCTION, None)
    is_unusual = wanted and function is not None and not _is_the_usual_loss(function)
    is_seen = wanted and _own_code_sees_outputs(ring, outermost)
    for group in groups:
        wanted, is_seen, is_unusual = any_rank([wanted, is_seen, is_unusual], GroupTransport(group), device)

    name = type(ring.model).__name__
    if is_unusual:
        raise UnsupportedError(f"{name} has an auxiliary loss that ringspan cannot split. {_REMEDY}")
    if is_seen:
        raise UnsupportedError(
            f"{name} has a forward or a forward hook of its own, which would see the router logits of only one "
            f"micro-batch and stage. {_REMEDY}"
        )
    return wanted and function is not None  # some models return router logits and make no loss from them


def refuse_unannounced(outputs: Any) -> None:
    """For a micro-batch of a step that has not been counted."""
    if isinstance(outputs.get("aux_loss"), Tensor):
        raise UnsupportedError(
            "The model has added a router's auxiliary loss that the step did not expect, so it was not split over "
            "the micro-batches. Set output_router_logits in the config or in the batch, not in a hook or a wrapper."
        )


def _own_code_sees_outputs(ring: ModelOnRing, outermost: nn.Module) -> bool:
    """A hook on the decoder comes before the loss, and is harmless as long as it sees all layers."""
    modules = [outermost, *(ring.path if ring.is_pipeline_stage else [ring.model])]
    hooks = (hook for module in modules for hook in module._forward_hooks.values())
    return not forward_author(ring.model) or any(map(is_foreign_hook, hooks))


def _home(model: nn.Module) -> ModuleType:
    """Where the forward looks its functions up: the family's file in transformers, or in Liger."""
    return sys.modules[inspect.unwrap(plain_method(model)).__module__]


def _is_the_usual_loss(function: Callable[..., Tensor]) -> bool:
    arguments = ["gate_logits", "num_experts", "top_k", "attention_mask"]
    if not written_by(function, TRANSFORMERS) or list(inspect.signature(function).parameters) != arguments:
        return False
    logits = torch.arange(48.0, device="cpu").square().sin().view(2, 6, 4).unbind()  # 2 layers, 6 tokens, 4 experts
    mask = torch.tensor([[1, 1, 1], [1, 0, 0]], device="cpu")
    load = RouterLoad.of(logits, 2, mask)
    return torch.allclose(function(logits, 4, 2, mask).float(), load.loss_of(load.probability))
