"""LoRA around a layer that tensor parallelism splits. The factor that touches the split features is split with them.

    colwise    x -> A -> B, split       ->  this rank's features      the gradient of A's output is summed
    rowwise    this rank's features -> A, split -> B  ->  whole       A's output is summed

Either sum has only r numbers for each token. Where a layer's input and output are both whole, so is its adapter.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ringspan import remedies
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Method
from ringspan_patches.parallel.adapters import NamedModule

# Styles of ringspan's own, for an adapter's parts.
DROPOUT, DORA, DORA_COLWISE = "dropout on split features", "DoRA", "DoRA on split features"


def styles_of_adapter(place: NamedModule, style: str) -> dict[nn.Module, str]:
    """For the LoRA around a linear layer that is split in `style`."""
    adapter = place.adapter
    variants = {type(variant).__name__ for variant in adapter.lora_variant.values()} - {"DoraLinearVariant"}
    if unknown := variants | {type(adapter).__name__} - {"Linear"}:
        raise UnsupportedError(
            f"{place.name} has PEFT's {min(unknown)}, but tensor parallelism splits only LoRA and DoRA on a module. "
            f"Use {remedies.tp()}=1."
        )
    styles = dict.fromkeys(adapter.lora_magnitude_vector.values(), DORA_COLWISE if style == "colwise" else DORA)
    if style == "colwise":
        styles |= dict.fromkeys(adapter.lora_B.values(), style)
    elif style == "rowwise":
        styles |= dict.fromkeys(adapter.lora_A.values(), style)
        styles |= {each: DROPOUT for each in adapter.lora_dropout.values() if isinstance(each, nn.Dropout)}
    return styles


class DropoutOnSplitFeatures:
    """The ranks share a random state, so each would drop the same places. They draw for all features instead."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.rank, self.size = mesh.get_local_rank(), mesh.size()

    def __call__(self, dropout: nn.Dropout, forward: Method, /, x: Tensor) -> Tensor:
        if not dropout.training or dropout.p in (0, 1):
            return forward(x)
        drawn = forward(x.new_ones(*x.shape[:-1], self.size * x.shape[-1]))
        return x.masked_fill(drawn.chunk(self.size, -1)[self.rank] == 0, 0) / (1 - dropout.p)


class SplitDora:
    """Takes the place of PEFT's forward, which needs the whole weight. It returns what is added to the layer's output.

    DoRA scales each output feature by its magnitude over the norm of its row in W + BA. That norm is a constant.
    """

    def __init__(self, mesh: DeviceMesh, splits_output: bool) -> None:
        self.mesh, self.splits_output = mesh, splits_output

    def __call__(self, dora: Any, _: Method, /, x: Tensor, **given: Any) -> Tensor:
        base, first, second, scaling = (given[name] for name in ("base_layer", "lora_A", "lora_B", "scaling"))
        scale = self._own_features(dora.weight / self._norms(base.weight, first.weight, second.weight, scaling))
        # After dropout, the layer's own result is of no use.
        product = base(x.to(base.weight.dtype)) if given.get("base_result") is None else given["base_result"]
        if base.bias is not None:
            product = product - self._own_features(base.bias)
        return (scale - 1) * product + scale * second(first(x)) * scaling

    @torch.no_grad()
    def _norms(self, weight: DTensor, first: Tensor, second: Tensor, scaling: float) -> Tensor:
        """[all output features]"""
        by_rows = weight.placements[0].is_shard(0)
        first = self._part(first.detach(), Replicate() if by_rows else Shard(1))
        second = self._part(second.detach(), Shard(0) if by_rows else Replicate())
        squares = (weight.to_local() + scaling * (second @ first)).float().square().sum(1)
        placement = Shard(0) if by_rows else Partial()
        whole = DTensor.from_local(squares, self.mesh, [placement], shape=weight.shape[:1], stride=(1,)).full_tensor()
        return whole.sqrt().to(first.dtype)

    def _own_features(self, x: Tensor) -> Tensor:
        return self._part(x, Shard(0) if self.splits_output else Replicate())

    def _part(self, x: Tensor, placement: Placement) -> Tensor:
        """A plain `x` is whole, and gets the gradient of all parts."""
        x = x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh, [Replicate()])
        return x.redistribute(self.mesh, [placement]).to_local()
