"""One training step with and without the ring."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.options import Options
from ringspan_patches.model.attach import attach


@dataclass(frozen=True)
class Outcome:
    batch: str
    refusal: str | None = None
    precision: str = ""
    plain_loss: float = torch.nan
    ring_loss: float = torch.nan
    errors: tuple[tuple[float, str], ...] = ()  # relative, for the loss and each gradient, worst first
    allowed: float = 0.0

    @property
    def worst(self) -> float:
        return self.errors[0][0] if self.errors else torch.inf

    @property
    def exact(self) -> bool:
        return self.worst <= self.allowed


def compare(
    model: Any, batches: Mapping[str, dict[str, Any]], transport: Transport, tolerance: float, bf16: bool = False
) -> list[Outcome]:
    """Every rank passes an equal fp32 model. Under `bf16`, the ring may err twice as much as one process does."""
    sharded = copy.deepcopy(model)
    attach(sharded, transport, Options())

    def check(name: str, precision: str) -> Outcome:
        batch = batches[name]
        result = {key: transport.all_gather(value).mean(0) for key, value in _step(sharded, batch, bf16).items()}
        expected = _step(model, batch, bf16=False)
        allowed = 2 * _errors(_step(model, batch, bf16), expected)[0][0] if bf16 else tolerance
        plain_loss, ring_loss = float(expected["loss"]), float(result["loss"])
        return Outcome(name, None, precision, plain_loss, ring_loss, _errors(result, expected), allowed)

    outcomes = {}
    for name in batches:
        try:
            outcomes[name] = check(name, "bf16" if bf16 else "fp32")
        except UnsupportedError as refusal:
            outcomes[name] = Outcome(name, str(refusal))

    # A deep or ill-conditioned model magnifies fp32 rounding past the tolerance. A fault would stay in fp64.
    near = [not bf16 and not found.exact and found.worst < 1000 * tolerance for found in outcomes.values()]
    retry = transport.all_gather(torch.tensor(near, device=model.device)).any(0).tolist()
    for name in compress(batches, retry):
        for each in model, sharded:
            each.double().set_experts_implementation("eager")  # the grouped kernel has no fp64
        with NoFloat32():
            outcomes[name] = check(name, "fp64")
    return list(outcomes.values())


class NoFloat32(TorchDispatchMode):
    """Models "widen" to fp32 in their norms and kernels, which in an fp64 run would narrow."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(dtype: torch.dtype) -> torch.dtype:
            return torch.float64 if dtype == torch.float32 else dtype

        args, kwargs = tree_map_only(torch.dtype, widened, (args, kwargs or {}))
        return op(*args, **kwargs)


def _step(model: Any, batch: dict[str, Any], bf16: bool) -> dict[str, Tensor]:
    inputs = tree_map_only(Tensor, lambda x: x.to(model.device, model.dtype if x.is_floating_point() else None), batch)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
        loss = model.train()(**inputs).loss
    loss.backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    model.zero_grad()
    return {"loss": loss.detach()} | gradients


def _errors(result: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[tuple[float, str], ...]:
    # Some gradients, a key bias's for one, are zero but for rounding. Those are measured against the largest.
    floor = 0.01 * max(float(value.norm()) for name, value in expected.items() if name != "loss")
    errors = {name: (result[name] - value).norm() / value.norm().clamp(min=floor) for name, value in expected.items()}
    return tuple(sorted(((float(error.nan_to_num(torch.inf)), name) for name, error in errors.items()), reverse=True))
