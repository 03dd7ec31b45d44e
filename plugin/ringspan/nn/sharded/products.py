"""Rules for layers with weights, and for other products. A plain operand's gradient is summed over the ring."""

import math
import string
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan.nn.sharded.dispatch import Function, rule_for
from ringspan.nn.sharded.form import Form
from ringspan.nn.sharded.per_token import lead_of
from ringspan.nn.sharded.spread import NotLocal
from ringspan.nn.sharded.tensor import ShardedTensor, part_of, unwrap, wrap


@rule_for("linear layer_norm rms_norm")
def on_last_axes(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A layer whose other tensors are weights."""
    others = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if not isinstance(x, ShardedTensor) or any(isinstance(each, ShardedTensor) for each in others):
        raise NotLocal
    is_norm = function.__name__.endswith("norm")
    read = len(args[0] if args else kwargs["normalized_shape"]) if is_norm else 1
    if read > x.ndim or any(axis >= x.ndim - read for axis in x.form.token_axes):
        raise NotLocal
    args, kwargs = tree_map_only(Tensor, x.form.spread.ring.use, (args, kwargs))
    part = function(unwrap(x), *args, **kwargs)
    form = x.form if part.ndim > len(x.form.feature_axes) else x.form.without([x.ndim - 1])  # a vector for a weight
    return wrap(part, form.with_features(part.shape[1:]))


@rule_for("matmul __matmul__ mm bmm")
def _matmul(function: Function, left: Tensor, right: Tensor) -> Tensor:
    right_is_a_weight = not isinstance(right, ShardedTensor) and right.ndim <= 2
    if right_is_a_weight and isinstance(left, ShardedTensor) and left.ndim - 1 not in left.form.token_axes:
        return on_last_axes(torch.matmul, left, right)
    if left.ndim != right.ndim or left.ndim < 2:
        raise NotLocal
    return _einsum(torch.einsum, "...ij,...jk->...ik", left, right)


@rule_for("addmm")
def _addmm(function: Function, bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    if scales or bias.ndim != 1 or isinstance(bias, ShardedTensor):
        raise NotLocal
    return on_last_axes(torch.nn.functional.linear, left, right.T, bias)


@rule_for("einsum")
def _einsum(function: Function, equation: Any, *operands: Any) -> Tensor:
    """The letters of the tokens become one. If the result lacks them all, it is summed over the ring."""
    if not isinstance(equation, str) or "->" not in equation or not all(isinstance(x, Tensor) for x in operands):
        raise NotLocal
    terms, output, token = _read_equation(equation, operands)
    lead = lead_of(operands)
    lead_term = next(term for term, x in zip(terms, operands, strict=True) if x is lead)
    letters = "".join(lead_term[axis] for axis in lead.form.token_axes)
    kept = "".join(letter for letter in output if letter in letters)
    if not letters or any(len(set(term)) < len(term) for term in terms):
        raise NotLocal
    if kept not in (letters, ""):  # as when each row is pooled: keep all tokens first, and then sum
        sizes = {
            letter: size
            for term, x in zip(terms, operands, strict=True)
            for letter, size in zip(term, x.shape, strict=True)
        }
        if math.prod(sizes[letter] for letter in _without(letters, output)) > lead.form.features:
            raise NotLocal
        each_token = letters + _without(letters, output)
        products = _einsum(function, f"{','.join(terms)}->{each_token}", *operands)
        summed = [axis for axis, letter in enumerate(letters) if letter not in kept]
        remaining = [letter for letter in each_token if letter in output]
        return (products.sum(summed) if summed else products).permute([remaining.index(letter) for letter in output])

    local_terms, parts = zip(
        *(_local_operand(*each, letters, token, lead.form) for each in zip(terms, operands, strict=True)), strict=True
    )
    part = torch.einsum(f"{','.join(local_terms)}->{token * bool(kept)}{_without(letters, output)}", *parts)
    if not kept:
        return lead.form.spread.ring.sum(part)
    sizes = dict(zip(letters + _without(letters, output), lead.form.token_shape + part.shape[1:], strict=True))
    return wrap(part, Form.of([sizes[letter] for letter in output], map(output.index, letters), lead.form.spread))


def _read_equation(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str, str]:
    """Each operand's letters and the result's, with letters in place of any dots, and one letter that is unused."""
    spare, *unused = (letter for letter in string.ascii_letters if letter not in equation)
    inputs, output = equation.replace(" ", "").split("->")
    terms = inputs.split(",")
    dots = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    for_dots = "".join(unused[: max(dots)])
    terms = [term.replace("...", for_dots[len(for_dots) - count :]) for term, count in zip(terms, dots, strict=True)]
    return terms, output.replace("...", for_dots), spare


def _local_operand(term: str, x: Tensor, letters: str, token: str, lead: Form) -> tuple[str, Tensor]:
    """Its letters and its values on this rank. `letters` are those of the tokens, and `token` takes their place."""
    features = _without(letters, term)
    if not isinstance(x, ShardedTensor):
        token_axes = [axis for axis, letter in enumerate(term) if letter in letters]
        if all(x.shape[axis] == 1 or not x.stride(axis) for axis in token_axes):  # a weight, which may be expanded
            return features, lead.spread.ring.use(
                x[tuple(0 if axis in token_axes else slice(None) for axis in range(x.ndim))]
            )
        if x.numel() > lead.features * math.prod(x.shape[axis] for axis in token_axes) and len(token_axes) < len(
            letters
        ):
            raise NotLocal  # each row has a matrix of its own, of which each token would get a copy
    # Its token letters go in front, with an axis of size 1 for any that it lacks.
    in_front = x.permute([term.index(letter) for letter in letters + features if letter in term])
    in_front = in_front[tuple(slice(None) if letter in term else None for letter in letters)]
    form = Form.of(lead.token_shape + in_front.shape[len(letters) :], range(len(letters)), lead.spread)
    return token + features, part_of(in_front, form)


def _without(letters: str, term: str) -> str:
    return "".join(letter for letter in term if letter not in letters)
