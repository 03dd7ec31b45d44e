"""One training step with and without the ring."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.modules.blocks import Blocks
from ringspan.nn.averaging import tensors_in_graph
from ringspan.nn.randomness import undoing_draws
from ringspan.options import Options
from ringspan.sharded import Form
from ringspan_patches.attach import attach
from ringspan_patches.model.call import Step
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.layers import kind_of
from ringspan_patches.model.registry import undeclared_hooks
from ringspan_patches.model.shard import Shard
from ringspan_patches.verify.batches import PackedForTheRing

Loss = Callable[[Any, Any], Tensor]  # of a model and a batch

MOST_RANKS, TOLERANCE = 64, 1e-5
# Rounding that tips one token over a ReLU's kink, or to another expert, can grow to this multiple of the tolerance.
NEAR_MISS = 10_000


@dataclass(frozen=True)
class Outcome:
    """The comparison for one batch. It is true if the ring was exact."""

    batch: str
    refusal: str | None = None
    precision: str = ""
    plain_loss: float = torch.nan
    ring_loss: float = torch.nan
    errors: tuple[tuple[float, str], ...] = ()  # relative, for the loss and each gradient, worst first
    allowed: float = 0.0
    detour: str | None = None  # why the model took the general path

    @property
    def path(self) -> str:
        return "general" if self.detour else "fast"

    @property
    def worst(self) -> float:
        return self.errors[0][0] if self.errors else torch.inf

    @property
    def exact(self) -> bool:
        return self.worst <= self.allowed

    def __bool__(self) -> bool:
        return self.exact

    def __str__(self) -> str:
        if self.refusal:
            return f"{self.batch:7} refused   {self.refusal}"
        verdict = (
            f"{self.batch:7} {'exact' if self.exact else 'MISMATCH':9} loss {self.ring_loss:.6f}, "
            f"in one process {self.plain_loss:.6f}; worst errors in {self.precision}, of {self.allowed:.0e}:"
        )
        lines = [f"{error:.1e}  {name}" for error, name in self.errors[:3]]
        lines += [f"It takes the general path: {self.detour}"] * bool(self.detour)
        return "\n".join([verdict, *(f"{'':17} {line}" for line in lines)])


class _PathWatcher(Feature):
    def __init__(self, ring: Any) -> None:
        self._ring = ring
        self.detour: str | None = None  # of the last forward

    def after_layers(self, step: Step, shard: Shard) -> None:
        classes = ", ".join(sorted({type(module).__name__ for module in step.undeclared}))
        cause = f"undeclared code in {classes}." if classes else self._ring.findings.objection()
        cause = cause or _describe_hook_or_padding(step)
        self.detour = cause if step.decision.path == "general" else None

    def after_module(self, largest: Form | None) -> None:
        self.detour = "it is not a decoder-only transformers model." if largest else "no layer got a sequence to shard."


def _describe_hook_or_padding(step: Step) -> str:
    for module in step.survey.in_decoder:
        if undeclared_hooks(module):
            return f"{step.survey.names[module]} has a hook."
    for module in step.survey.in_decoder:
        if "padding" not in kind_of(module).supports:
            return f'{type(module).__name__} does not declare the capability "padding".'
    return "a layer needs the full sequence."


def compare(
    plain: nn.Module | None,
    sharded: nn.Module,
    batches: Mapping[str, Any],
    transport: Transport,
    tolerance: float,
    loss: Loss | None = None,
    bf16: bool = False,
    options: Options | None = None,
    blocks: "Blocks | None" = None,
) -> list[Outcome]:
    """Put `sharded` on the ring, and compare it with `plain`, which only the first rank needs and reports on.

    All are equal fp32 models in training mode. Under `bf16`, the ring may err twice as much as one process does.
    """
    ring = attach(sharded, transport, options or Options(), blocks=blocks)
    ring.add(watcher := _PathWatcher(ring))
    plain = plain if transport.rank == 0 else None

    def check(name: str, precision: str) -> Outcome:
        step = partial(_step, batch=batches[name], loss=loss or _own_loss)
        plain_step = partial(_plain_step, batch=batches[name], loss=loss or _own_loss)
        with undoing_draws(next(sharded.parameters()).device):  # so that the ring draws the same noise
            expected = {} if plain is None else plain_step(plain, bf16=False)
        try:
            result = {key: transport.all_gather(value).mean(0) for key, value in step(sharded, bf16=bf16).items()}
        except UnsupportedError as refusal:
            return Outcome(name, str(refusal))
        if plain is None:
            return Outcome(name)
        allowed = 2 * relative_errors(plain_step(plain, bf16=True), expected)[0][0] if bf16 else tolerance
        losses = float(expected["loss"]), float(result["loss"])
        return Outcome(name, None, precision, *losses, relative_errors(result, expected), allowed, watcher.detour)

    outcomes = {name: check(name, "bf16" if bf16 else "fp32") for name in batches}

    # A deep or ill-conditioned model magnifies fp32 rounding past the tolerance. A fault would stay in fp64.
    near = [not bf16 and not found.exact and found.worst < NEAR_MISS * tolerance for found in outcomes.values()]
    retry = transport.all_gather(torch.tensor(near, device=next(sharded.parameters()).device))[0].tolist()
    for name in compress(batches, retry):
        for model in sharded, *([] if plain is None else [plain]):
            to_float64(model)
        with NoFloat32():
            outcomes[name] = check(name, "fp64")
    return list(outcomes.values())


def to_float64(model: nn.Module) -> None:
    for module in model.double().modules():
        if isinstance(module, PreTrainedModel):
            module.set_experts_implementation("eager")  # the grouped kernel has no fp64
            if getattr(module, "use_kernels", False):  # nor have the hub's
                module.use_kernels = False


class NoFloat32(TorchDispatchMode):
    """Models "widen" to fp32 in their norms and kernels, which in an fp64 run would narrow."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(dtype: torch.dtype) -> torch.dtype:
            return torch.float64 if dtype == torch.float32 else dtype

        args, kwargs = tree_map_only(torch.dtype, widened, (args, kwargs or {}))
        result = op(*args, **kwargs)
        is_new = not any(isinstance(x, Tensor) for x in tree_leaves(args))  # and so has the default dtype
        return result.to(widened(result.dtype)) if is_new and isinstance(result, Tensor) else result


def _own_loss(model: Any, batch: Mapping[str, Any]) -> Tensor:
    return getattr(model(**batch), "loss", None)  # type: ignore[return-value]


def loss_or_outputs(model: Any, batch: Any) -> Tensor:
    """The model's loss, or else a fixed random mix of all its outputs, whose gradient any error in them changes."""
    outputs = model(**batch) if isinstance(batch, Mapping) else model(*batch if isinstance(batch, tuple) else [batch])
    if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
        return outputs["loss"]
    generator = torch.Generator().manual_seed(0)
    results = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad] or tensors_in_graph(
        outputs
    )
    mixes = ((x - torch.randn(x.shape, generator=generator).to(x.device)).square().mean() for x in results)
    return sum(mixes, torch.zeros(()))


def _plain_step(model: nn.Module, batch: Any, loss: Loss, bf16: bool) -> dict[str, Tensor]:
    if not isinstance(batch, PackedForTheRing):
        return _step(model, batch, loss, bf16)
    total: dict[str, Tensor] = {}
    for document, share in batch.documents():
        total = {name: share * x + total.get(name, 0) for name, x in _step(model, document, loss, bf16).items()}
    return total


def _step(model: nn.Module, batch: Any, loss: Loss, bf16: bool) -> dict[str, Tensor]:
    """The loss, and each trainable weight's gradient."""
    like = next(weight for weight in model.parameters() if weight.requires_grad)

    def own_copy(x: Tensor) -> Tensor:  # a loss may edit its batch
        return x.detach().to(like.device, like.dtype if x.is_floating_point() else None, copy=True)

    inputs = tree_map_only(Tensor, own_copy, dict(batch) if isinstance(batch, Mapping) else batch)
    model.zero_grad()
    with torch.enable_grad(), torch.autocast(like.device.type, torch.bfloat16, enabled=bf16):
        value = loss(model, inputs)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        raise ValueError(
            "There is no scalar loss to differentiate. Put labels into the batch, or pass a function "
            "loss(model, batch) that returns one."
        )
    value.backward()
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for name, x in weights.items()}
    model.zero_grad()
    return {"loss": value.detach().reshape(())} | gradients


def relative_errors(result: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[tuple[float, str], ...]:
    # Some gradients, a key bias's for one, are zero but for rounding. Those are measured against the largest.
    floor = 0.01 * max(float(value.norm()) for name, value in expected.items() if name != "loss") or 1e-30
    errors = {name: (result[name] - value).norm() / value.norm().clamp(min=floor) for name, value in expected.items()}
    return tuple(sorted(((float(error.nan_to_num(torch.inf)), name) for name, error in errors.items()), reverse=True))
