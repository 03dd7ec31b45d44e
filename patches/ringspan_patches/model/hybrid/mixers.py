"""Layers of hybrid models that mix tokens outside attention, and so need their rows in order.

Known kernels trade tokens for heads. Any other such layer runs on the gathered row.
"""

import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ringspan.errors import UnsupportedError
from ringspan.nn.override import Override
from ringspan_patches.model.attention import NAME, RingMask, current_pass, make_mask
from ringspan_patches.model.hybrid.recurrences import STAND_INS, Scan
from ringspan_patches.model.shard import Shard

_inside: ContextVar[Scan | Literal["whole rows"] | None] = ContextVar("ringspan_mixer", default=None)


class Mixer(Override):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.gathered = False

    @classmethod
    def of(cls, module: nn.Module) -> "Mixer":
        return module.forward if isinstance(module.forward, cls) else cls(module)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _inside.get() is not None:
            return self.plain(*args, **kwargs)
        inputs = self.by_name(args, kwargs)
        masks = {name: value.owner for name, value in inputs.items() if isinstance(value, RingMask)}
        run = next(iter(masks.values()), current_pass.get())
        if run is None and not torch.is_grad_enabled():  # generation
            return self.plain(*args, **kwargs)
        if run is None:
            raise UnsupportedError(
                f"{type(self.module).__name__} mixes tokens and gets no mask, so a recompute cannot tell its batch. "
                "Turn gradient checkpointing off."
            )
        inputs |= dict.fromkeys(masks)
        if not isinstance(run, Shard):
            return self._token_by_token(inputs) if self.gathered else self._call(Scan(None), inputs)
        if len(run.batch.doc_lengths) > len(run.batch.spans):
            warnings.warn(
                f"As in one process, {type(self.module).__name__} carries its state from one packed document into "
                "the next, because only position_ids mark them. Pass cu_seq_lens_q to keep them apart.",
                stacklevel=1,
            )
        if self.gathered or self._padding_matters(run):
            return self._on_gathered_rows(run, inputs, list(masks))
        return self._call(Scan(run.head_exchange, run.batch.spans), inputs)

    def _call(self, mode: Scan | Literal["whole rows"], inputs: dict[str, Any]) -> Any:
        token = _inside.set(mode)
        try:
            return self.plain(**inputs)
        finally:
            _inside.reset(token)

    def _padding_matters(self, shard: Shard) -> bool:
        """The plain layer runs over zeros there. In front that leaves its state empty, unless it has a bias."""
        projections = [module for module in self.module.modules() if isinstance(module, nn.Linear)]
        biased = any(projection.bias is not None for projection in projections)
        return shard.batch.padded_inside or (shard.batch.padded_in_front and biased)

    def _token_by_token(self, inputs: dict[str, Any]) -> Any:
        """For the probe: each token as a row of its own."""
        tokens = next(x for x in inputs.values() if isinstance(x, Tensor)).shape[1]

        def turned(shape: tuple[int, int], x: Tensor) -> Tensor:
            return x.transpose(0, 1) if x.shape[:2] == shape else x

        out = self._call("whole rows", tree_map_only(Tensor, partial(turned, (1, tokens)), inputs))
        return tree_map_only(Tensor, partial(turned, (tokens, 1)), out)

    def _on_gathered_rows(self, shard: Shard, inputs: dict[str, Any], masks: list[str]) -> Any:
        batch, name = shard.batch, shard.names[self.module]
        if len(batch.spans) > batch.rows:
            raise UnsupportedError(
                f"{name} runs on whole rows and cannot keep to cu_seq_lens_q. Use one document a row."
            )
        if (batch.padded_in_front or batch.padded_inside) and not masks:
            raise UnsupportedError(f"{name} would read the padding before a token. Pad on the right.")
        warnings.warn(
            f"Each {type(self.module).__name__} layer mixes tokens, so it runs on the gathered row. That is exact, "
            "but its time and memory on a rank do not fall with cp.",
            stacklevel=1,
        )

        def gather(x: Tensor) -> Tensor:
            return shard.gather(x) if x.shape[:2] == (1, len(shard.slots)) else x

        def take(x: Tensor) -> Tensor:
            return shard.take(x) if x.shape[:2] == (batch.rows, batch.length) else x

        inputs = tree_map_only(Tensor, gather, inputs)
        if batch.padded:
            inputs |= dict.fromkeys(masks, shard.real)
        return tree_map_only(Tensor, take, self._call("whole rows", inputs))


def intercept_kernels(decoder: nn.Module) -> None:
    """transformers has no hook for these functions. Outside a ring they stay exactly what they were."""
    for module in decoder.modules():
        source = vars(sys.modules[type(module).__module__])
        if "create_recurrent_attention_mask" in source:
            _intercept(source, "create_recurrent_attention_mask", _carrying_the_pass)
        if STAND_INS.keys() & source.keys() and any(isinstance(child, nn.Conv1d) for child in module.children()):
            Mixer.of(module)
            for name in STAND_INS.keys() & source.keys():
                _intercept(source, name, partial(_exchanging, STAND_INS[name]))


def _intercept(source: dict[str, Any], name: str, interceptor: Callable[..., Any]) -> None:
    plain = source[name]
    if not hasattr(plain, "_ringspan"):

        @wraps(plain, updated=())
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return interceptor(plain, *args, **kwargs)

        vars(intercepted)["_ringspan"] = True
        source[name] = intercepted


def _exchanging(stand_in: Callable[..., Any], plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    scan = _inside.get()
    return stand_in(plain, scan, *args, **kwargs) if isinstance(scan, Scan) else plain(*args, **kwargs)


def _carrying_the_pass(plain: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    if config._attn_implementation != NAME:
        return plain(config, *args, **kwargs)
    return make_mask(plain, kwargs.get("attention_mask"))
