"""The rule for `einsum`, and so for every product of two sharded tensors.

One operand leads, and the letters of its tokens become one. Each other operand is then of one of four kinds:

    a weight                 it has none of those letters            bth,hv->btv
    per token                it has all of them                      bth,bth->bt
    one for each sequence    it has some, and a loop takes them      bqd,bkd->bqk    the keys are gathered
    small                    it has some, and each token gets a copy bth,bh->bt

If the result lacks letters of the tokens, it is summed over the ring.
"""

import math
import string
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan.sharded.dispatch import Function, rule_for
from ringspan.sharded.fallback import gathered
from ringspan.sharded.form import Form
from ringspan.sharded.operands import claim_to_lead
from ringspan.sharded.spread import NotLocal, pick
from ringspan.sharded.tensor import ShardedTensor, part_of, wrap


class TokenGroups:
    """A rank's tokens, grouped by their place along some token axes, as by their sequence."""

    def __init__(self, form: Form, axes: Sequence[int]) -> None:
        self.shape = [form.shape[axis] for axis in axes]
        labels = torch.zeros(form.spread.count, dtype=torch.int64, device="cpu")
        for axis in axes:
            labels = labels * form.shape[axis] + form.coordinates()[form.token_axes.index(axis)]
        self._order = None if (labels.diff() >= 0).all() else labels.argsort(stable=True)
        present, counts = labels.unique(return_counts=True)
        # A rank with no token runs one empty group, which keeps it in the graph.
        self.present, self._counts = present.tolist() or [0], counts.tolist() or [0]

    def split(self, part: Tensor) -> Sequence[Tensor]:
        return (part if self._order is None else pick(part, self._order)).split(self._counts)

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        joined = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
        return joined if self._order is None else pick(joined, self._order.argsort())

    def entries(self, plain: Tensor) -> Iterator[Tensor]:
        """Each local group's entry in a tensor whose first axes broadcast to the groups' shape."""
        rest = plain.shape[len(self.shape) :]
        each = plain.expand([*self.shape, *rest]).reshape([math.prod(self.shape), *rest]).unbind()
        return (each[group] for group in self.present)


@rule_for("einsum")
def _einsum(function: Function, equation: Any, *given: Any) -> Tensor:
    if not isinstance(equation, str) or not all(isinstance(x, Tensor) and 0 not in x.shape for x in given):
        raise NotLocal
    terms, output, token = _read_equation(equation, given)
    sizes = _sizes(terms, given, output)
    lead, lead_term = _lead(terms, given, output)
    form, letters = lead.form, _token_letters(lead, lead_term)
    kept, features = _among(output, letters), _without(output, letters)
    if not letters or lead.is_small:
        raise NotLocal

    def is_per_token(term: str, x: Tensor) -> bool:
        """Whether x has an entry for each token, or is small enough for each token to get a copy."""
        own = [size for letter, size in zip(term, x.shape, strict=True) if letter in letters and size > 1]
        if isinstance(x, ShardedTensor) and not set(_token_letters(x, term)) <= set(letters):
            return False
        if isinstance(x, ShardedTensor) and len(own) > len(x.form.token_axes):
            return False
        return len(own) == len(letters) or x.numel() <= form.features * math.prod(own)

    operands = [x if is_per_token(term, x) else gathered(x, "a product") for term, x in zip(terms, given, strict=True)]
    varying = [_varying(term, x, letters) for term, x in zip(terms, operands, strict=True)]
    by_token = [
        isinstance(x, ShardedTensor) or (bool(own) and is_per_token(term, x))
        for term, x, own in zip(terms, operands, varying, strict=True)
    ]
    looped = "".join(own for own, is_cut in zip(varying, by_token, strict=True) if not is_cut)
    is_summed = len(kept) < len(letters)
    if is_summed and kept and math.prod(sizes[letter] for letter in features) <= form.features:
        # As when each sequence is pooled: keep all tokens first, and then sum.
        products = _einsum(function, f"{','.join(terms)}->{letters}{features}", *operands)
        total = products.sum([axis for axis, letter in enumerate(letters) if letter not in kept], dtype=products.dtype)
        return total.permute([(_among(letters, output) + features).index(letter) for letter in output])
    outer = _among(letters, looped + kept * is_summed)
    if outer == letters:
        raise NotLocal

    groups = TokenGroups(form, [lead_term.index(letter) for letter in outer])
    local_terms, pieces = [], []
    for term, x, is_cut in zip(terms, operands, by_token, strict=True):
        local_terms.append(token * is_cut + _without(term, letters))
        pieces.append(_for_each_group(term, x, letters, outer, form, groups, is_cut))
    local = f"{','.join(local_terms)}->{token * (not is_summed)}{features}"
    results = [torch.einsum(local, *each) for each in zip(*pieces, strict=True)]
    if not is_summed:
        part = groups.join(results)
        order = letters + features
        whole = wrap(part, Form.of([sizes[letter] for letter in order], range(len(letters)), form.spread))
        return whole.permute([order.index(letter) for letter in output]).contiguous()
    shares = dict(zip(groups.present, results, strict=True))
    share = torch.stack([shares.get(group, torch.zeros_like(results[0])) for group in range(math.prod(groups.shape))])
    total = form.spread.ring.sum(share).view([*groups.shape, *share.shape[1:]])
    if unwanted := [axis for axis, letter in enumerate(outer) if letter not in kept]:
        total = total.sum(unwanted, dtype=total.dtype)
    return total.permute([(_among(outer, output) + features).index(letter) for letter in output])


def _for_each_group(
    term: str, x: Tensor, letters: str, outer: str, lead: Form, groups: TokenGroups, is_cut: bool
) -> Sequence[Tensor]:
    # The letters of the tokens go in front, with an axis of size 1 for any that the operand lacks.
    x = x.permute([term.index(letter) for letter in letters + _without(term, letters) if letter in term])
    x = x[tuple(slice(None) if letter in term else None for letter in letters)]
    if is_cut:
        form = Form(lead.token_shape + x.shape[len(letters) :], tuple(range(len(letters))), lead.spread)
        return groups.split(part_of(x, form))
    x = x[tuple(slice(None) if letter in outer else 0 for letter in letters)]
    return list(groups.entries(lead.spread.ring.use(x)))


def _lead(terms: list[str], operands: Sequence[Tensor], output: str) -> tuple[ShardedTensor, str]:
    """The operand that decides the sharding: preferably the one whose tokens come first in the result."""

    def claim(candidate: tuple[ShardedTensor, str]) -> tuple[int, ...]:
        places = [output.find(letter) for letter in _token_letters(*candidate)]
        tokens, *others = claim_to_lead(candidate[0])
        return not candidate[0].is_small, -1 not in places, tokens, -sum(places), *others

    return max(((x, term) for term, x in zip(terms, operands, strict=True) if isinstance(x, ShardedTensor)), key=claim)


def _token_letters(x: ShardedTensor, term: str) -> str:
    return "".join(term[axis] for axis in x.form.token_axes)


def _varying(term: str, x: Tensor, letters: str) -> str:
    """Those of `letters` along which x varies. An expanded weight is constant along some."""
    return "".join(each for axis, each in enumerate(term) if each in letters and x.shape[axis] > 1 and x.stride(axis))


def _read_equation(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str, str]:
    """Each operand's letters and the result's, with letters in place of any dots, and one letter that is unused."""
    spare, *unused = (letter for letter in string.ascii_letters if letter not in equation)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(each for each in inputs if each.isalpha() and inputs.count(each) == 1))
    if len(terms := inputs.split(",")) != len(operands):
        raise NotLocal
    dots = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    for_dots = "".join(unused[: max(dots)])
    terms = [term.replace("...", for_dots[len(for_dots) - count :]) for term, count in zip(terms, dots, strict=True)]
    return terms, output.replace("...", for_dots), spare


def _sizes(terms: list[str], operands: Sequence[Tensor], output: str) -> dict[str, int]:
    """The size of each letter. A diagonal, or what plain torch would refuse, falls back to a gather."""
    sizes: dict[str, int] = {}
    for term, x in zip(terms, operands, strict=True):
        if not len(set(term)) == len(term) == x.ndim:
            raise NotLocal
        for letter, size in zip(term, x.shape, strict=True):
            if size != 1 and sizes.get(letter, 1) not in (1, size):
                raise NotLocal
            sizes[letter] = max(size, sizes.get(letter, 1))
    if len(set(output) & set(sizes)) < len(output):
        raise NotLocal
    return sizes


def _among(term: str, letters: str) -> str:
    return "".join(letter for letter in term if letter in letters)


def _without(term: str, letters: str) -> str:
    return "".join(letter for letter in term if letter not in letters)
