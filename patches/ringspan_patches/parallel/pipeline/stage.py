"""Cutting a decoder down to one pipeline stage.

The model's own forward still runs on every stage, and makes the masks and rotary tables as ever.
The modules of other stages give way to stand-ins, which hand the hidden states in and out.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ringspan.errors import UnsupportedError
from ringspan_patches.model.locate import path_to_decoder


class _Absent(nn.Module):
    """Stands in for another stage's module, and keeps the plain attributes that the model may read."""

    def __init__(self, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(module).items() if not name.startswith("_")})
        vars(self).pop("forward", None)
        self._forward = forward

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return self._forward(x)


class StageLayers:
    """Stage `index` of `count`. Set `received` before a forward, and take `sent` after it."""

    def __init__(self, model: Any, index: int, count: int, dtype: torch.dtype) -> None:
        self.is_first, self.is_last, self.dtype = index == 0, index == count - 1, dtype
        self.received: Tensor | None = None
        self.sent: Tensor | None = None
        decoder = path_to_decoder(model)[-1]
        before, self._layers, after = _parts(model, decoder)
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        self.width: int = decoder.config.hidden_size
        self._name = type(model).__name__
        if (depth := len(self._layers)) < count:
            raise ValueError(f"The model has {depth} layers, fewer than the pp={count} stages. Use a smaller pp.")

        # The last stage also has the head, so spare layers go to the first ones.
        own = torch.arange(depth, device="cpu").tensor_split(count)[index].tolist()
        absent = {layer: _Absent(layer, self._enter) for layer in self._layers[: own[0]]}
        absent |= {layer: _Absent(layer, self._leave) for layer in self._layers[own[-1] + 1 :]}
        if not self.is_first:
            absent |= {module: _Absent(module, _unchanged) for module in before}
            absent[embeddings] = _Absent(embeddings, self._embed)
        if not self.is_last:
            absent |= {module: _Absent(module, _unchanged) for module in (*after, head)}
        self.is_tied = head.weight is embeddings.weight and (self.is_first or self.is_last)
        if self.is_tied:  # both ends hold the weight, under both of its names
            absent[head if self.is_first else embeddings].weight = head.weight
        for name, module in list(model.named_modules()):
            if module in absent:
                model.set_submodule(name, absent[module])

    def _embed(self, ids: Tensor) -> Tensor:
        if self.received is None:  # the probe, which only needs tokens to differ
            return (ids[..., None] + torch.arange(self.width, device=ids.device)).sin().to(self.dtype)
        return self.received[:, : ids.shape[1]]

    def _enter(self, hidden: Tensor) -> Tensor:
        return hidden if self.received is None else self.received[:, : hidden.shape[1]]

    def _leave(self, hidden: Tensor) -> Tensor:
        self.sent = hidden
        return hidden

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the probe: refuse a model whose layers pass on more than the hidden states."""
        outputs: list[Tensor] = []

        def before(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not args or (layer is not self._layers[0] and args[0] is not outputs.pop()):
                self._refuse("does not hand each layer's output straight to the next")
            # The probe marks one token's embedding with NaN.
            if any(isinstance(x, Tensor) and x.isnan().any() for x in tree_leaves((args[1:], kwargs))):
                self._refuse("gives its layers more of the earlier results than the hidden states")

        def after(layer: nn.Module, args: object, output: Any) -> None:
            if not isinstance(output, Tensor) or (output.shape[2:], output.dtype) != ((self.width,), self.dtype):
                self._refuse(
                    f"has layers that return something else than [batch, length, {self.width}] in {self.dtype}"
                )
            outputs.append(output)

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(after))
            yield

    def _refuse(self, reason: str) -> None:
        raise UnsupportedError(f"{self._name} {reason}, so it cannot be cut into stages. Use pp=1.")


def _unchanged(x: Tensor) -> Tensor:
    return x


def _parts(model: Any, decoder: Any) -> tuple[list[nn.Module], nn.ModuleList, list[nn.Module]]:
    """The decoder's modules before its layers, the layers, and those after them, by the model's own pp_plan."""
    children = dict(decoder.named_children())
    planned = [children[name] for name in decoder.config.base_model_pp_plan or () if name in children]
    lists = [index for index, module in enumerate(planned) if isinstance(module, nn.ModuleList)]
    if len(lists) != 1:
        raise UnsupportedError(f"{type(model).__name__} has no pp_plan with one list of layers. Use pp=1.")
    (middle,) = lists
    placed: set[nn.Parameter] = set()
    ends = nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
    for module in (ends, *(module for module in planned if module not in ends and module is not planned[middle])):
        placed |= set(module.parameters())
    for layer in planned[middle]:
        if shared := placed & set(layer.parameters()):
            name = next(name for name, weight in model.named_parameters() if weight in shared)
            raise UnsupportedError(f"{name} is shared between layers, which may be on different stages. Use pp=1.")
        placed |= set(layer.parameters())
    for name, weight in model.named_parameters():
        if weight not in placed:
            raise UnsupportedError(f"The model's pp_plan gives {name} to no stage. Use pp=1.")
    return planned[:middle], planned[middle], planned[middle + 1 :]
