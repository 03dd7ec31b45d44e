"""From a torch function that has a sharded operand to its rule. Without one, the operands are gathered.

A *rule* takes the function and its arguments. It returns the result, or raises `NotLocal`. It must decide by what
all ranks know, such as shapes and plain tensors, so that all go the same way.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_map_only

from ringspan import remedies
from ringspan.errors import RingError, UnsupportedError
from ringspan.sharded.fallback import caller, on_whole_tensors
from ringspan.sharded.operands import map_tensors, tensors_in
from ringspan.sharded.spread import NotLocal
from ringspan.sharded.tensor import ShardedTensor, part_of_any, unwrap

Function = Callable[..., Any]
Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}  # by a function's name
_EDITING_RULES: dict[str, Rule] = {}  # those that see to an edit in place by themselves

# They read no values, so they run on the sharded tensor itself.
ABOUT_THE_TENSOR = set(
    """
    size dim ndimension numel nelement element_size stride storage_offset is_contiguous is_floating_point is_complex
    is_signed is_inference is_conj is_neg get_device has_names result_type is_same_size _is_view
    register_hook retain_grad requires_grad_ register_post_accumulate_grad_hook detach_
    __len__ __hash__ __dir__ __get__ __set__ __delete__
    """.split()  # noqa: SIM905
)
_PROPERTIES_THAT_ARE_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}
_RAW_MEMORY = {"data_ptr", "storage", "untyped_storage", "__cuda_array_interface__"}
_EDITING_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
_EDITING_OPERATORS |= {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__setitem__"}
# What autograd itself does to gradients and to the results of custom functions.
_SAME_VALUES = {"view", "alias", "detach"}
_ELEMENTWISE = {"add", "add_", "clone", "_to_copy", "isnan", "zeros_like", "empty_like", "copy_", "mul", "div", "neg"}


def rule_for(names: str, edits: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        (_EDITING_RULES if edits else RULES).update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def call(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(function)
    if name in ABOUT_THE_TENSOR:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    if not args and (first := next((key for key in ("input", "tensor") if key in kwargs), None)):
        args, kwargs = (kwargs[first],), {key: value for key, value in kwargs.items() if key != first}
    if (name == "new" or name.startswith("new_")) and isinstance(args[0], ShardedTensor):
        return function(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
    if name in _RAW_MEMORY:
        raise UnsupportedError(
            f"A sharded tensor stores only this rank's tokens, so {name} ({caller()[0]}) cannot work. Hand the "
            f"kernel `.full_tensor()`. For a model's outputs, you can also set {remedies.option('outputs', 'whole')}."
        )
    if name.endswith("_like") and kwargs.get("requires_grad"):  # the result must be the leaf, not its part
        return call(function, args, kwargs | {"requires_grad": False}).requires_grad_()
    try:
        return _by_rule(name, function, args, kwargs, gathers_small_results=True)
    except RingError as error:
        raise type(error)(f"{name} ({caller()[0]}) needs the other ranks' tokens. {error}") from error


def call_below_autograd(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, x = operator.overloadpacket.__name__, args[0]
    with torch.no_grad():
        if name == "detach_":  # autograd has seen to it
            return x
        if name in _SAME_VALUES and (len(args) == 1 or args[1] == list(x.shape)):
            return ShardedTensor(unwrap(x), x.form, x.stride())
        if name == "new_empty_strided" and args[1] == list(x.shape):  # for the `.grad` of a leaf
            return ShardedTensor(torch.empty_like(unwrap(x), dtype=kwargs.get("dtype")), x.form, args[2])
        if name in _ELEMENTWISE:
            return _by_rule(name, operator, args, kwargs, gathers_small_results=False)
        edits = operator._schema.is_mutable or operator.namespace == "c10d"
        return on_whole_tensors(name, operator, args, kwargs, edits, shards_results=False)


@rule_for("backward grad", edits=True)
def _differentiate(function: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`backward` and `grad` on sharded tensors. They go in as gradient edges, or torch would dispatch here again."""

    def edges(tensors: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return tree_map_only(ShardedTensor, get_gradient_edge, tensors)

    if function is Tensor.backward:
        function, kwargs["grad_tensors"] = torch.autograd.backward, kwargs.pop("gradient", None)
    if function is torch.autograd.backward:
        return function(edges(outputs), *args, **kwargs | {"inputs": edges(kwargs.get("inputs"))})
    (inputs,), wants_zeros = args, kwargs.pop("materialize_grads", False)
    grads = function(edges(outputs), edges(inputs), **kwargs)
    return tuple(
        torch.zeros_like(x) if wants_zeros and grad is None else grad for x, grad in zip(inputs, grads, strict=True)
    )


@rule_for("set_data", edits=True)
def _set_data(function: Function, x: ShardedTensor, values: Tensor) -> None:
    if (values.shape, values.dtype, values.device) != (x.shape, x.dtype, x.device):
        raise UnsupportedError(
            "A sharded tensor's `.data` takes only its own shape, dtype and device. Make a new tensor."
        )
    with torch.no_grad():
        x.rebind(part_of_any(values, x.form))


@rule_for("_make_dual")
def _forward_mode(function: Function, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        "Sharded tensors have no forward-mode derivatives. Use torch.autograd.functional.jvp, or `.full_tensor()`."
    )


@rule_for("__deepcopy__", edits=True)
def _deepcopy(function: Function, x: ShardedTensor, memo: dict[int, Any]) -> Tensor:
    if not x.is_leaf:
        raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol.")
    twin = ShardedTensor(x.to_local(), x.form, x.stride()).requires_grad_(x.requires_grad)
    twin.grad = copy.deepcopy(x.grad, memo)
    return twin


def name_of(function: Function) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        held = getattr(function, "__self__", None)
        attribute = getattr(getattr(held, "fget", held), "__name__", "")
        return attribute if attribute in _PROPERTIES_THAT_ARE_VIEWS | _RAW_MEMORY else name
    if name == "__set__" and getattr(function, "__self__", None) is Tensor.data:
        return "set_data"
    return name.removeprefix("special_").removeprefix("linalg_")


def edits_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    return name in _EDITING_OPERATORS or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def _by_rule(name: str, function: Function, args: Any, kwargs: dict[str, Any], gathers_small_results: bool) -> Any:
    edits = edits_in_place(name, kwargs)
    rule = RULES.get(name.rstrip("_") if edits and not name.endswith("__") else name)
    if kwargs.get("out") is not None:
        return on_whole_tensors(name, function, args, kwargs, edits=True)
    if name in _EDITING_RULES:
        with suppress(NotLocal):
            return _apply(_EDITING_RULES[name], function, args, kwargs)
    with suppress(NotLocal):
        if rule and not edits:
            result = _apply(rule, function, args, kwargs)
            return map_tensors(lambda each: _plain_if_small(each, args), result) if gathers_small_results else result
        if rule and args and isinstance(target := args[0], ShardedTensor):
            result = _apply(rule, _Copying(function), args, kwargs)
            if not isinstance(result, Tensor) or result.shape != target.shape:
                raise NotLocal
            if result is not target:
                target.assign(part_of_any(result, target.form))
            return target
    return on_whole_tensors(name, function, args, kwargs, edits, shards_results=gathers_small_results)


def _apply(rule: Rule, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return rule(function, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(rule).bind(function, *args, **kwargs)
        except TypeError:  # torch has many ways to spell a call, and the rule does not know this one
            raise NotLocal from None
        raise


class _Copying:
    """An edit in place, made on a copy."""

    def __init__(self, function: Function) -> None:
        self._function, self.__name__ = function, function.__name__.removesuffix("_")

    def __call__(self, target: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._function(target.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _plain_if_small(result: Tensor, args: Any) -> Tensor:
    """Gather a small result, unless it is a view of an operand: an edit of that must reach its base."""
    if not isinstance(result, ShardedTensor) or not result.is_small:
        return result
    is_a_view = any(isinstance(x, ShardedTensor) and x.root() is result.root() for x in tensors_in(args))
    return result if is_a_view else result.full_tensor()
