"""Islands: declared modules that are called with sharded tensors, and run on the bare shard at full speed.

sharded [rows, length, width]  ->  bare [1, local tokens, width]  ->  module  ->  bare  ->  sharded

A module that cannot be one in some call runs its own code on the sharded tensors, and its children get their turn.
"""

import inspect
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ringspan.comm.collectives import entering_the_shard, leaving_the_shard
from ringspan.nn.intercept import Arguments, Method, intercept, interceptors, plain_method, swapped
from ringspan.nn.randomness import own_random_stream
from ringspan.sharded import Form, ShardedTensor, unwrap, wrap
from ringspan.sharded.pairs import PairTensor
from ringspan_patches.model.attention import DecoderRun, RingConfig, RingMask, naming_the_ring
from ringspan_patches.model.general.guard import Passed, TokenAxes, try_module
from ringspan_patches.model.general.masks import ShardedMask
from ringspan_patches.model.general.run import GeneralRun, at_least_one_token
from ringspan_patches.model.keywords import ROLES, Role
from ringspan_patches.model.layers import kind_of
from ringspan_patches.model.masks import BY_THE_LAYERS_FLAG
from ringspan_patches.model.mixers import mixer_of
from ringspan_patches.model.provenance import TRANSFORMERS, authors
from ringspan_patches.model.registry import undeclared_hooks

_RECORDS_OUTPUTS = f"{TRANSFORMERS}utils.output_capturing"


def prepare_islands(modules: Iterable[nn.Module], undeclared: set[nn.Module]) -> None:
    """The boundary goes around a module's other interceptors, which expect the bare shard."""
    for module in modules:
        present = interceptors(module)
        if boundary := next((each for each in present if isinstance(each, Boundary)), None):
            present.append(present.pop(present.index(boundary)))
        elif isinstance(vars(module).get("config"), RingConfig) or (module not in undeclared and _gains_by_it(module)):
            intercept(module, Boundary())


def _gains_by_it(module: nn.Module) -> bool:
    """Most of torch's own layers are a single operation, which has a rule."""
    is_torchs = next(authors(plain_method(module))).startswith("torch.nn.")
    return not is_torchs or isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm | nn.RMSNorm | nn.Sequential)


class Boundary:
    def __init__(self) -> None:
        self._trials: dict[Hashable, Passed | None] = {}  # by the way in which the module is called

    @torch.compiler.disable
    def __call__(self, module: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        leaves, _ = tree_flatten((args, kwargs))
        lead = next((x for x in leaves if type(x) is ShardedTensor and x.form.spread.ring.run), None)
        if lead is not None and _may_be_an_island(module, run := lead.form.spread.ring.run):
            call = _Call.of(module, forward, Arguments(module, args, kwargs), lead.form)
            if call and (passed := self._trial(call, run)) and call.may_run(passed, run):
                return call.on_the_shard(passed, run)
        # Only a call on the bare shard has the ring's mask. Any other runs the plain model's attention function.
        view = vars(module).get("config")
        is_plain = type(view) is RingConfig and not any(isinstance(x, RingMask) for x in leaves)
        with swapped(module, "config", view.plain) if is_plain else nullcontext():  # type: ignore[union-attr]
            return forward(*args, **kwargs)

    def _trial(self, call: "_Call", run: GeneralRun) -> Passed | None:
        key: Any = call.signature, tuple((type(each), each.training) for each in call.module.modules())
        if key not in self._trials:
            with naming_the_ring(call.module.modules()):
                passed = try_module(call.module, call.run, call.parts(run), call.trial_rows, run.shard.names)
            self._trials[key] = None if run.on_any_rank(passed is None) else passed
        return self._trials[key]


def _may_be_an_island(module: nn.Module, run: GeneralRun) -> bool:
    """Its own hooks run outside its forward. Any others would see the bare shard."""
    if module not in run.may_be_islands:
        modules = list(module.modules())
        run.may_be_islands[module] = not (
            any(
                each in run.undeclared or each not in run.shard.names or _needs_the_batch(each, run) for each in modules
            )
            or any(each in run.hooked or undeclared_hooks(each) or _is_recorded(each) for each in modules[1:])
            or any(map(mixer_of, modules[1:]))  # such a layer must get the shard from its own boundary in a recompute
        )
    return run.may_be_islands[module]


def _needs_the_batch(module: nn.Module, run: GeneralRun) -> bool:
    """RoPE may go by the highest position. The others' ways of running on the shard begin in the decoder's forward."""
    has_padding = run.shard.batch.is_key is not None
    return "rope_type" in vars(module) or not kind_of(module).may_be_an_island or bool(has_padding and mixer_of(module))


def _is_recorded(module: nn.Module) -> bool:
    """For `output_hidden_states` or `output_router_logits`."""
    return any(next(authors(hook)).startswith(_RECORDS_OUTPUTS) for hook in module._forward_hooks.values())


class _Call:
    """One call's arguments as a flat list, and which of them have an entry for each token."""

    def __init__(self, module: nn.Module, forward: Method, leaves: list[Any], spec: TreeSpec, lead: Form) -> None:
        self.module, self._forward, self._leaves, self._spec, self._lead = module, forward, leaves, spec, lead
        self._per_token: dict[int, Form] = {}  # by their place among the leaves
        self._parts: list[Tensor] | None = None

    @classmethod
    def of(cls, module: nn.Module, forward: Method, arguments: Arguments, lead: Form) -> "_Call | None":
        """None if something could carry a bare tensor out, such as a dict, or if the tokens are arranged unusually."""
        if not (0 < len(lead.token_axes) <= 2) or lead.spread.pieces > 1:
            return None
        named = {name: x for name, x in arguments.named.items() if not _is_for_the_ring(name)}
        if named.get("attention_mask") is None and _takes_a_mask(module):
            named["attention_mask"] = _NO_MASK
        arguments.named = named
        leaves, spec = tree_flatten(named, is_leaf=lambda x: x is not named and type(x) is not tuple)
        call = cls(module, partial(arguments.call, forward), leaves, spec, lead)
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, ShardedMask):
                if not (leaf.is_unchanged and leaf.form.spread.ring.run is lead.spread.ring.run):
                    return None
            elif isinstance(leaf, Tensor):
                if isinstance(leaf, PairTensor) or (form := _form_beside(leaf, lead)) is None:
                    return None
                call._per_token[place] = form
            elif not (leaf is _NO_MASK or isinstance(leaf, bool | int | float | str | None)):
                return None
        return call

    @property
    def signature(self) -> Hashable:
        def kind(place: int, leaf: Any) -> object:
            if form := self._per_token.get(place):
                return form.token_axes, form.feature_shape, leaf.dtype
            return leaf if isinstance(leaf, bool | str | None) else type(leaf)

        return self._spec, tuple(kind(*each) for each in enumerate(self._leaves))

    @property
    def trial_rows(self) -> int:
        return len(self._lead.token_axes)

    def may_run(self, passed: Passed, run: GeneralRun) -> bool:
        mixes_tokens = passed.attention_layers or mixer_of(self.module)
        return not mixes_tokens or run.holds_the_batch(self._lead)

    def parts(self, run: GeneralRun) -> list[Tensor]:
        """Of each per-token argument: [local tokens, features...]."""
        if self._parts is None:
            self._parts = [_part(self._leaves[place], form, run) for place, form in self._per_token.items()]
        return self._parts

    def run(self, parts: Sequence[Tensor], rows: int, owner: DecoderRun) -> Any:
        leaves = [_ring_mask(leaf, owner) for leaf in self._leaves]
        for (place, form), part in zip(self._per_token.items(), parts, strict=True):
            leaves[place] = _axes_of(form).arranged(part, rows)
        return self._forward(**tree_unflatten(leaves, self._spec))

    def on_the_shard(self, passed: Passed, run: GeneralRun) -> Any:
        shard, lead = run.shard, self._lead
        for layer in passed.attention_layers:
            RingConfig.give_to(layer, shard.modules)
        parts = [at_least_one_token(entering_the_shard(x, shard.transport)) for x in self.parts(run)]
        with shard.running(), own_random_stream(shard.transport.rank, shard.device):
            leaves, spec = tree_flatten(self.run(parts, 1, shard))
        for place, axes in enumerate(passed.results):
            if axes is not None:
                part = leaving_the_shard(axes.by_token(leaves[place])[: lead.spread.count], shard.transport)
                leaves[place] = wrap(part, _whole_form(leaves[place].shape, axes, lead))
        return tree_unflatten(leaves, spec)


_NO_MASK = object()  # attention then goes by its layer's `is_causal`


def _is_for_the_ring(name: str) -> bool:
    """The shard knows where the documents are, and the layers have no use for what is meant for the loss."""
    return ROLES.get(name) is Role.FOR_THE_LOSS or name.startswith(("cu_seq_lens_", "max_length_", "seq_idx"))


def _takes_a_mask(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(plain_method(module)), "__code__", None)
    return code is not None and "attention_mask" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _ring_mask(leaf: Any, owner: DecoderRun) -> Any:
    if leaf is _NO_MASK:
        return RingMask(BY_THE_LAYERS_FLAG, None, owner)
    return RingMask(leaf.function, None, owner) if isinstance(leaf, ShardedMask) else leaf


def _form_beside(x: Tensor, lead: Form) -> Form | None:
    """Where an argument has the lead's tokens. For a plain one that is by its shape, which the trial then confirms."""
    if isinstance(x, ShardedTensor):
        has_them = x.form.token_shape == lead.token_shape and x.form.spread.pieces == 1
        return Form(x.form.shape, x.form.token_axes, lead.spread) if has_them else None
    *rows, columns = axes = lead.token_axes
    if (
        x.ndim <= columns
        or x.shape[columns] != lead.shape[columns]
        or any(x.shape[a] not in (1, lead.shape[a]) for a in rows)
    ):
        return None
    shape = tuple(lead.shape[axis] if axis in axes else size for axis, size in enumerate(x.shape))
    return Form(shape, axes, lead.spread)


def _part(x: Tensor, form: Form, run: GeneralRun) -> Tensor:
    if isinstance(x, ShardedTensor):
        part = x.form.spread.move(unwrap(x), form.spread)
        return part.contiguous() if x.is_contiguous() else part  # the module may take a view of it
    if x.requires_grad or x.is_inference():
        return form.cut(x)
    # Such as RoPE's angles, which every layer gets.
    key, known = (x._version, form.token_axes, id(form.spread.owners)), run.parts_of_plain_tensors.get(x)
    if known is None or known[0] != key:
        known = run.parts_of_plain_tensors[x] = key, form.cut(x), form.spread.owners
    return known[1]


def _axes_of(form: Form) -> TokenAxes:
    *rows, tokens = form.token_axes
    return TokenAxes(rows[0] if rows else None, tokens)


def _whole_form(bare_shape: Sequence[int], axes: TokenAxes, lead: Form) -> Form:
    token_axes = [axes.tokens] if axes.rows is None else [axes.rows, axes.tokens]
    sizes = dict(zip(token_axes, [lead.tokens] if axes.rows is None else lead.token_shape, strict=True))
    return Form.of([sizes.get(axis, size) for axis, size in enumerate(bare_shape)], token_axes, lead.spread)
