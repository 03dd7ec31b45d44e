"""Looking for reasons to keep a stock decoder off the fast path, by running it on made-up rows.

With attention looking at one token only, what is left must treat each token by itself, and by its position ID rather
than by its place in the row. Three kinds of row show where it does not:

    marked     . x . . . .     x is NaN, which spreads through any arithmetic, however small the weights are now
    shuffled   c a f b e d     the results must be shuffled in the same way
    uniform    a a a a a a     all results must be equal; this also fills up any expert that has a capacity
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan_patches.model.attention import NeedsGeneralPath
from ringspan_patches.model.batch import PositionRule, tokens_of
from ringspan_patches.model.embeddings import position_rules, token_indices
from ringspan_patches.model.masks import IRREGULAR_MASK, has_intervals
from ringspan_patches.model.mixers import make_mixer, mixer_of
from ringspan_patches.model.probe.trial import TrialRunner

# Primes, so that no other axis is likely to look like the tokens'.
SHORT, LONG = 11, 1031
_PADDED = 2
_BOUNDARY = 4


@dataclass(frozen=True)
class Findings:
    attention_layers: list[nn.Module]
    default_positions: PositionRule
    separates_documents: bool  # where positions restart
    is_causal: bool = False
    draws: bool = False  # random numbers


UNPROBED = Findings([], token_indices, separates_documents=True)  # for the general path, where the model numbers tokens


def probe(runner: TrialRunner, like: Mapping[str, Any]) -> Findings:
    """Refuse the decoder, or say what sharding must know about it. `like` is a real call's arguments."""
    decoder, name = runner.decoder, runner.survey.names[runner.decoder]
    short = _example(decoder, like, SHORT)
    if isinstance(getattr(decoder, "pooler", None), nn.Linear):  # any other is called again on the restored batch
        raise NeedsGeneralPath(f"{name} pools the first token in its own forward, which sharding would change.")
    first = runner.run(short)
    if not first.attention_layers and not any(map(mixer_of, runner.survey.in_decoder)):
        raise NeedsGeneralPath(f"{name} never calls transformers' attention interface.")
    if not all(map(has_intervals, first.masks)):
        raise NeedsGeneralPath(IRREGULAR_MASK.format(name))
    if tokens_of(short).is_meta:  # there are no values to look at
        return Findings(first.attention_layers, token_indices, True)
    if any(x.isnan().any() for x in first.results):
        raise ValueError(
            f"{name} gives NaN on ordinary tokens. Load or initialize its weights first. "
            "If it has been training, it has diverged: lower the learning rate."
        )

    tolerance = max(1e-3, *(4 * torch.finfo(x.dtype).eps for x in first.results))
    long = _example(decoder, like, _longest(decoder.config))
    for row in short, long:
        _find_mixers(runner, row, first.attention_layers)
    _check_shuffled(runner, short, tolerance)
    _check_uniform(runner, long, tolerance)
    unnumbered = {key: x for key, x in short.items() if key not in ("position_ids", "attention_mask")}
    rule = _find_position_rule(runner, unnumbered, tolerance)
    zero, one = torch.arange(2, device=tokens_of(short).device)
    is_causal = not any(mask(zero, zero, zero, one) for mask in first.masks)
    draws = runner.draws or first.has_dropout
    return Findings(first.attention_layers, rule, _separates_documents(runner, unnumbered), is_causal, draws)


def _example(decoder: Any, like: Mapping[str, Any], length: int) -> dict[str, Tensor]:
    """A random row with the real call's kinds of token input. Its positions stay low, for any table and any RoPE."""
    tokens, generator = tokens_of(like), torch.Generator().manual_seed(0)
    example = {
        key: torch.randn(1, length, *x.shape[2:], generator=generator, device="cpu").to(x)
        for key, x in like.items()
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 and x.shape[:2] == tokens.shape[:2]
    }
    if tokens.ndim == 2:
        ids = torch.randint(decoder.config.vocab_size, (1, length), generator=generator, device="cpu")
        example["input_ids"] = ids.to(tokens.device)
    positions = torch.arange(length, device="cpu")[None] % SHORT
    return example | {"position_ids": positions, "attention_mask": torch.ones_like(positions)}


def _longest(config: Any) -> int:
    """A model with learned positions may also have buffers that are only as long as their table."""
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    limit = None if getattr(config, "rope_parameters", None) else next(filter(None, limits), None)
    return max(SHORT, min(LONG, (limit - 3) | 1)) if limit else LONG


def _by_token(x: Any, length: int) -> Tensor | None:
    """[tokens, features], if `x` looks like a result for each token."""
    if type(x) is not Tensor or not x.is_floating_point() or x.itemsize < 2 or length not in x.shape:
        return None
    return x.movedim(x.shape.index(length), 0).reshape(length, -1)


def _per_token(tree: Any, length: int) -> list[Tensor]:
    return [found for x in tree_leaves(tree) if (found := _by_token(x, length)) is not None]


def _find_mixers(runner: TrialRunner, row: dict[str, Tensor], attention_layers: list[nn.Module]) -> None:
    """Have each layer that spreads a mark, and all of its class, run on gathered rows; or refuse."""
    length = tokens_of(row).shape[1]
    marked = [0, _BOUNDARY, length - 1]  # from the ends, a mark has the whole row to reach
    others = [token for token in range(length) if token not in marked]
    spreaders: list[nn.Module] = []
    mixers: list[nn.Module] = []  # hidden states go in and out, and the mark has spread in between

    def has_spread(x: Tensor) -> bool:
        return bool(x.isnan().any(1)[others].any())

    def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if any(map(has_spread, _per_token(output, length))):
            spreaders.append(module)
            taken, given = (_first_hidden_state(tree, length) for tree in ((args, kwargs), output))
            if taken is not None and given is not None and has_spread(given) and not has_spread(taken):
                mixers.append(module)

    while any(runner.run(row, has_spread, marked=marked).results):
        spreaders.clear()
        mixers.clear()
        runner.run(row, has_spread, note, marked)
        layer = next(iter(mixers), None)
        if layer is None or set(layer.modules()) & set(attention_layers) or make_mixer(layer).gathered:
            culprit = runner.survey.names[layer or next(iter(spreaders), runner.decoder)]
            raise NeedsGeneralPath(f"{culprit} mixes tokens outside attention, which sharding would cut apart.")
        for module in runner.survey.in_decoder:
            if (type(module).__module__, type(module).__name__) == (type(layer).__module__, type(layer).__name__):
                make_mixer(module).gathered = True


def _first_hidden_state(tree: Any, length: int) -> Tensor | None:
    first = next((x for x in tree_leaves(tree) if _by_token(x, length) is not None), None)
    return _by_token(first, length) if first is not None and first.shape[:2] == (1, length) else None


def _check_shuffled(runner: TrialRunner, row: dict[str, Tensor], tolerance: float) -> None:
    order = torch.arange(SHORT, device="cpu") * 4 % SHORT
    rows = row, {key: x[:, order] for key, x in row.items()}
    plain, shuffled = (runner.run(each).results for each in rows)
    if all(is_close(a[order], b, tolerance) for a, b in zip(plain, shuffled, strict=True)):
        return

    def outputs_of(each: dict[str, Tensor]) -> list[tuple[nn.Module, Tensor]]:
        outputs: list[tuple[nn.Module, Tensor]] = []
        runner.run(each, hook=lambda module, *x: outputs.extend((module, y.clone()) for y in _per_token(x[2], SHORT)))
        return outputs

    pairs = zip(*map(outputs_of, rows), strict=False)
    layer = next((module for (module, a), (_, b) in pairs if not is_close(a[order], b, tolerance)), runner.decoder)
    raise _goes_by_place(runner.survey.names[layer])


def _check_uniform(runner: TrialRunner, row: dict[str, Tensor], tolerance: float) -> None:
    length = tokens_of(row).shape[1]
    uneven: list[nn.Module] = []

    def is_uniform(x: Tensor) -> bool:
        return is_close(x[:1].expand_as(x), x, tolerance)

    def even_out(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        """Kernels round some rows differently. That must not add up from layer to layer, or tip a router."""

        def evened(x: Tensor) -> Tensor:
            by_token = _by_token(x, length)
            if by_token is None or by_token[1:].equal(by_token[:-1]):
                return x
            if not is_uniform(by_token):
                uneven.append(module)
                return x
            return x.narrow(x.shape.index(length), 0, 1).expand_as(x).contiguous()

        return tree_map_only(Tensor, evened, output) if type(output) in (Tensor, tuple) else None

    uniform = {key: x[:, 1:2].expand_as(x).contiguous() for key, x in row.items()}
    if not all(runner.run(uniform, is_uniform, even_out).results):
        raise _goes_by_place(runner.survey.names[next(iter(uneven), runner.decoder)])


def _goes_by_place(layer: str) -> NeedsGeneralPath:
    return NeedsGeneralPath(
        f"{layer} ignores position IDs and uses a token's index in the sequence, which sharding changes. "
        "Experts with a capacity do so too."
    )


def _find_position_rule(runner: TrialRunner, row: dict[str, Tensor], tolerance: float) -> PositionRule:
    """How the model numbers tokens that come without positions. Padding in front tells the rules apart."""
    real = torch.arange(SHORT, device="cpu")[None] >= _PADDED
    padded = row | {"attention_mask": real.long()}
    unnumbered = runner.run(padded).results
    for rule in position_rules(runner.decoder.config):
        numbered = runner.run(padded | {"position_ids": rule(tokens_of(row), real).clamp(min=0)}).results
        if all(is_close(a[_PADDED:], b[_PADDED:], tolerance) for a, b in zip(unnumbered, numbered, strict=True)):
            return rule
    name = runner.survey.names[runner.decoder]
    raise NeedsGeneralPath(f"{name} numbers its tokens in a way that ringspan does not know.")


def _separates_documents(runner: TrialRunner, row: dict[str, Tensor]) -> bool:
    """Whether the model's own masks hide a document from the next, where only positions mark them."""
    packed = row | {"position_ids": torch.arange(SHORT, device="cpu")[None] % _BOUNDARY}
    zero, first = torch.tensor([0, _BOUNDARY], device=tokens_of(row).device)
    return not any(mask(zero, zero, first, first - 1) for mask in runner.run(packed).masks)


def is_close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """For most tokens: rounding may send one of them to another expert."""
    if a.shape != b.shape:
        return False
    a, b = a.float(), b.float()
    return bool(((a - b).norm(dim=1) > tolerance * a.norm(dim=1)).sum() <= 2)
