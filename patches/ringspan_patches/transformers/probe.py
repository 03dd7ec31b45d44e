"""Finding out, by running it on a few tokens, whether a decoder can be sharded.

Attention is replaced by something that looks at one token only. What is left must then treat each
token by itself, and by its position ID rather than by its place in the row.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ringspan.errors import UnsupportedError
from ringspan.kernels.base import Scoring
from ringspan.override import swapped
from ringspan_patches.transformers import families
from ringspan_patches.transformers.attention import Pass, RingMask
from ringspan_patches.transformers.batch import PositionRule, tokens_of
from ringspan_patches.transformers.masks import MaskFunction

_LENGTH = 11  # a prime, so that no other axis is likely to look like the tokens'
_PADDED = 2
_MARKED = 4


@dataclass(frozen=True)
class Findings:
    attention_layers: list[nn.Module]
    default_positions: PositionRule


class _Trial(Pass):
    """One run. `seen` has what attention was given and the decoder's output, each [tokens, ...]."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        super().__init__(names)
        self.attention_layers: list[nn.Module] = []
        self.seen: list[Tensor] = []
        self.outputs: list[tuple[nn.Module, Tensor]] = []  # of every module, as they finish

    def attend(
        self,
        module: nn.Module,
        mask: MaskFunction,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
    ) -> Tensor:
        if q.shape[1] != _LENGTH:
            raise UnsupportedError(f"{self.names[module]} attends over other rows than the batch's tokens.")
        self.attention_layers.append(module)
        self.seen += [q[0], k[0], v[0]]
        return v.repeat_interleave(q.shape[2] // v.shape[2], dim=2)

    def note(self, module: nn.Module, args: object, output: object) -> None:
        for x in tree_leaves(output):
            if isinstance(x, Tensor) and x.is_floating_point() and _LENGTH in x.shape:
                self.outputs.append((module, x.movedim(x.shape.index(_LENGTH), 0).reshape(_LENGTH, -1).clone()))


def probe(decoder: Any, forward: Callable[..., Any], names: dict[nn.Module, str], like: Mapping[str, Any]) -> Findings:
    """Refuse the decoder, or say what sharding must know about it. `like` is a real call's arguments."""
    config, name = decoder.config, names[decoder]
    key, tokens = _example_tokens(decoder, like)
    real = torch.arange(_LENGTH, device="cpu")[None] >= _PADDED

    def run(tokens: Tensor, positions: Tensor | None, real: Tensor | None = None, mark: bool = False) -> _Trial:
        trial = _Trial(names)
        mask = torch.ones(1, _LENGTH) if real is None else real
        given = {key: tokens, "attention_mask": mask.long(), "position_ids": positions}
        inputs = {name: x.to(tokens.device) for name, x in given.items() if x is not None}
        with ExitStack() as stack, without_trace(), trial.running():
            for module in decoder.modules():
                stack.enter_context(swapped(module, "training", False))
                stack.enter_context(module.register_forward_hook(trial.note))
            if mark and key == "input_ids":
                stack.enter_context(decoder.get_input_embeddings().register_forward_hook(lambda _, __, x: _marked(x)))
            elif mark:
                inputs[key] = _marked(tokens)
            trial.seen.append(_guarded(forward, inputs, names)[0][0])
        return trial

    rules = list(families.position_rules(config))
    positions = rules[0](tokens, real)
    plain = run(tokens, positions)
    if not plain.attention_layers:
        raise UnsupportedError(f"{name} never calls transformers' attention interface, so it cannot run on the ring.")
    if tokens.is_meta:  # no values to look at
        return Findings(plain.attention_layers, rules[0])

    # NaN spreads through any arithmetic, however small or zero the weights are now.
    marked = run(tokens, positions, mark=True)
    if any(map(_has_spread, marked.seen)) and not any(map(_has_spread, plain.seen)):
        layer = next((names[module] for module, x in marked.outputs if _has_spread(x)), name)
        raise UnsupportedError(f"{layer} mixes tokens outside attention, which sharding would cut apart.")

    order = torch.arange(_LENGTH, device="cpu") * 4 % _LENGTH
    shuffled = run(tokens[:, order], positions[:, order])
    tolerance = max(1e-3, *(4 * torch.finfo(x.dtype).eps for x in plain.seen))
    if not all(_close(a[order], b, tolerance) for a, b in zip(plain.seen, shuffled.seen, strict=True)):
        pairs = zip(plain.outputs, shuffled.outputs, strict=False)
        layer = next((names[module] for (module, a), (_, b) in pairs if not _close(a[order], b, tolerance)), name)
        raise UnsupportedError(
            f"{layer} ignores position IDs: it goes by a token's place in the row, which sharding changes."
        )

    unnumbered = run(tokens, None, real)
    for rule in rules:
        pairs_seen = zip(unnumbered.seen, run(tokens, rule(tokens, real), real).seen, strict=True)
        if all(_close(a[_PADDED:], b[_PADDED:], tolerance) for a, b in pairs_seen):
            return Findings(plain.attention_layers, rule)
    raise UnsupportedError(f"{name} numbers its tokens in a way that ringspan does not know.")


@contextmanager
def without_trace() -> Iterator[None]:
    """No gradients, and no cached casts: autocast would hand those, cut off from the weights, to the real run."""
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)


def _example_tokens(decoder: Any, like: Mapping[str, Any]) -> tuple[str, Tensor]:
    given, generator = tokens_of(like), torch.Generator().manual_seed(0)
    if given.ndim == 3:
        return "inputs_embeds", torch.randn(1, _LENGTH, given.shape[2], generator=generator, device="cpu").to(given)
    ids = torch.randint(decoder.config.vocab_size, (1, _LENGTH), generator=generator, device="cpu")
    return "input_ids", ids.to(given.device)


def _guarded(forward: Callable[..., Any], inputs: dict[str, Tensor], names: dict[nn.Module, str]) -> Any:
    try:
        return forward(**inputs, use_cache=False)
    except (AttributeError, TypeError) as error:
        if RingMask.__name__ not in str(error):
            raise
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        *_, layer = "The model", *(names[caller] for caller in callers if isinstance(caller, nn.Module))
        raise UnsupportedError(
            f"{layer} computes with the attention mask itself, outside transformers' attention interface."
        ) from None


def _marked(embeddings: Tensor) -> Tensor:
    return embeddings.index_fill(1, torch.tensor([_MARKED], device=embeddings.device), torch.nan)


def _has_spread(x: Tensor) -> bool:
    return bool(x[:_MARKED].isnan().any() or x[_MARKED + 1 :].isnan().any())


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """For most tokens: rounding may send one of them to another expert."""
    if a.shape != b.shape:
        return False
    a, b = a.flatten(1).float(), b.flatten(1).float()
    return bool(((a - b).norm(dim=1) > tolerance * a.norm(dim=1)).sum() <= 2)
