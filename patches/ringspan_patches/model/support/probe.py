"""Finding out, by running it on a few tokens, whether a decoder can be sharded.

Attention is replaced by something that looks at one token only. What is left must then treat each
token by itself, and by its position ID rather than by its place in the row.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ringspan.errors import UnsupportedError
from ringspan.kernels.base import Scoring
from ringspan.nn.override import swapped
from ringspan_patches.model import families
from ringspan_patches.model.attention import Pass, RingMask
from ringspan_patches.model.batch import PositionRule, tokens_of
from ringspan_patches.model.hybrid.mixers import Mixer, intercept_kernels
from ringspan_patches.model.masks import MaskFunction

_LENGTH = 11  # a prime, so that no other axis is likely to look like the tokens'
_PADDED = 2
_MARKED = 4


@dataclass(frozen=True)
class Findings:
    attention_layers: list[nn.Module]
    default_positions: PositionRule
    separates_documents: bool  # at position resets


class _Trial(Pass):
    """One run. `seen` has what attention was given and the decoder's output, each [tokens, ...]."""

    def __init__(self, names: dict[nn.Module, str], columns: Tensor, marked: bool) -> None:
        super().__init__(names, columns)
        self.marked = marked  # one token is NaN
        self.attention_layers: list[nn.Module] = []
        self.masks: list[MaskFunction] = []
        self.seen: list[Tensor] = []
        self.outputs: list[tuple[nn.Module, Tensor]] = []  # of every module, as they finish
        self.mixers: list[nn.Module] = []  # hidden states in and out, and the mark has spread in between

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
        self.attention_layers.append(module)
        self.masks.append(mask)
        self.seen += [q[0], k[0], v[0]]
        return v.repeat_interleave(q.shape[2] // v.shape[2], dim=2)

    def note(self, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        taken, given = (
            [x for x in tree_leaves(tree) if type(x) is Tensor and x.is_floating_point() and _LENGTH in x.shape]
            for tree in ((args, kwargs), output)
        )
        self.outputs += [(module, x.movedim(x.shape.index(_LENGTH), 0).reshape(_LENGTH, -1).clone()) for x in given]
        per_token = taken and given and taken[0].shape[:2] == given[0].shape[:2] == (1, _LENGTH)
        if self.marked and per_token and _has_spread(given[0][0]) and not _has_spread(taken[0][0]):
            self.mixers.append(module)


def probe(decoder: Any, forward: Callable[..., Any], names: dict[nn.Module, str], like: Mapping[str, Any]) -> Findings:
    """Refuse the decoder, or say what sharding must know about it. `like` is a real call's arguments."""
    name, example = names[decoder], _example(decoder, like)
    tokens, columns = tokens_of(example), torch.arange(_LENGTH, device="cpu")[None]
    run = partial(_run, decoder, forward, names)
    rules = list(families.position_rules(decoder.config))
    numbered = example | {"position_ids": columns, "attention_mask": torch.ones_like(columns)}

    intercept_kernels(decoder)
    plain = run(numbered)
    if not plain.attention_layers and not any(isinstance(module.forward, Mixer) for module in decoder.modules()):
        raise UnsupportedError(f"{name} never calls transformers' attention interface, so it cannot run on the ring.")
    if tokens.is_meta:  # no values to look at
        return Findings(plain.attention_layers, rules[0], True)
    if any(x.isnan().any() for x in plain.seen):
        raise ValueError(f"{name} gives NaN on ordinary tokens. Load or initialize its weights first.")

    # NaN spreads through any arithmetic, however small or zero the weights are now.
    while any(map(_has_spread, (marked := run(numbered, mark=True)).seen)):
        _gather_first_mixer(decoder, marked)
        plain = run(numbered)

    order = columns[0] * 4 % _LENGTH
    shuffled = run({key: x[:, order] for key, x in numbered.items()})
    tolerance = max(1e-3, *(4 * torch.finfo(x.dtype).eps for x in plain.seen))
    if not all(_close(a[order], b, tolerance) for a, b in zip(plain.seen, shuffled.seen, strict=True)):
        pairs = zip(plain.outputs, shuffled.outputs, strict=False)
        layer = next((names[module] for (module, a), (_, b) in pairs if not _close(a[order], b, tolerance)), name)
        raise UnsupportedError(
            f"{layer} ignores position IDs and goes by a token's place in the row, which sharding changes."
        )

    zero, first = torch.tensor([0, _MARKED], device=tokens.device)
    separates = not any(
        mask(zero, zero, first, first - 1) for mask in run(example | {"position_ids": columns % _MARKED}).masks
    )

    real = columns >= _PADDED
    padded = example | {"attention_mask": real.long()}
    unnumbered = run(padded).seen
    for rule in rules:
        by_rule = run(padded | {"position_ids": rule(tokens, real)}).seen
        if all(_close(a[_PADDED:], b[_PADDED:], tolerance) for a, b in zip(unnumbered, by_rule, strict=True)):
            return Findings(plain.attention_layers, rule, separates)
    raise UnsupportedError(f"{name} numbers its tokens in a way that ringspan does not know.")


def _run(
    decoder: Any,
    forward: Callable[..., Any],
    names: dict[nn.Module, str],
    inputs: dict[str, Tensor],
    mark: bool = False,
) -> _Trial:
    device = tokens_of(inputs).device
    inputs = {key: x.to(device) for key, x in inputs.items()}
    trial = _Trial(names, inputs.get("position_ids", torch.arange(_LENGTH, device=device)).flatten(), mark)
    with ExitStack() as stack, without_trace(), trial.running(), torch.compiler.set_stance("force_eager"):
        for module in decoder.modules():
            stack.enter_context(swapped(module, "training", False))
            stack.enter_context(module.register_forward_hook(trial.note, with_kwargs=True))
        if mark and "input_ids" in inputs:
            stack.enter_context(decoder.get_input_embeddings().register_forward_hook(lambda _, __, x: _marked(x)))
        elif mark:
            inputs["inputs_embeds"] = _marked(inputs["inputs_embeds"])
        try:
            trial.seen.append(forward(**inputs, use_cache=False)[0][0])
        except (AttributeError, TypeError, LookupError) as error:
            callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
            *_, layer = decoder, *(caller for caller in callers if isinstance(caller, nn.Module))
            if RingMask.__name__ in str(error):
                raise UnsupportedError(f"{names[layer]} applies the attention mask itself, outside the ring.") from None
            raise UnsupportedError(
                f"{names[layer]} fails when it is given position IDs and the ring: {error!r}"
            ) from error
    return trial


def _gather_first_mixer(decoder: nn.Module, marked: _Trial) -> None:
    """Have the first layer that spread the mark, and all of its class, run on gathered rows; or refuse."""
    layer = next(iter(marked.mixers), decoder)
    if layer is decoder or set(layer.modules()) & set(marked.attention_layers) or Mixer.of(layer).gathered:
        spreading = next((module for module, x in marked.outputs if _has_spread(x)), decoder)
        culprit = marked.names[spreading if layer is decoder else layer]
        raise UnsupportedError(f"{culprit} mixes tokens outside attention, which sharding would cut apart.")
    for module in decoder.modules():
        if type(module) is type(layer):
            Mixer.of(module).gathered = True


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


def _example(decoder: Any, like: Mapping[str, Any]) -> dict[str, Tensor]:
    """A short random row with the real call's kinds of token input."""
    tokens, generator = tokens_of(like), torch.Generator().manual_seed(0)
    example = {
        key: torch.randn(1, _LENGTH, *x.shape[2:], generator=generator, device="cpu").to(x)
        for key, x in like.items()
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 and x.shape[:2] == tokens.shape[:2]
    }
    if tokens.ndim == 2:
        ids = torch.randint(decoder.config.vocab_size, (1, _LENGTH), generator=generator, device="cpu")
        example["input_ids"] = ids.to(tokens.device)
    return example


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
