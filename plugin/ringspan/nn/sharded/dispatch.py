"""From a torch function that has a sharded operand to its rule. Without one, the operands are gathered.

A *rule* takes the function and its arguments. It returns the result, or raises `NotLocal`. It must decide by what
all ranks know, such as shapes and plain tensors, so that all go the same way.
"""

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ringspan import remedies
from ringspan.errors import PerformanceWarning, RingError, UnsupportedError
from ringspan.nn.sharded.spread import NotLocal
from ringspan.nn.sharded.tensor import ShardedTensor, part_of_any, unwrap

Function = Callable[..., Any]
Rule = Callable[..., Any]
FEW_NUMBERS = 16  # for each token: such a tensor is not worth a warning

RULES: dict[str, Rule] = {}  # by a function's name
_EDITING_RULES: dict[str, Rule] = {}  # those that see to an edit in place by themselves

# They read no values, so they run on the sharded tensor itself.
_ABOUT_THE_TENSOR = set(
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
_ELEMENTWISE = {"add", "add_", "clone", "_to_copy", "isnan", "zeros_like", "empty_like", "copy_"}


def rule_for(names: str, edits: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        (_EDITING_RULES if edits else RULES).update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def call(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = _name_of(function)
    if not args and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
    with torch._C.DisableTorchFunctionSubclass():
        if name.startswith("new_"):
            return function(args[0]._part if isinstance(args[0], ShardedTensor) else args[0], *args[1:], **kwargs)
        if name in _ABOUT_THE_TENSOR:
            return function(*args, **kwargs)
    if name in _RAW_MEMORY:
        raise UnsupportedError(
            f"A sharded output has no memory of its whole shape, so {name} ({_caller()[0]}) cannot work. Hand the "
            f"kernel `.full_tensor()`, or set {remedies.option('outputs', 'whole')}."
        )
    try:
        return _by_rule(name, function, args, kwargs, gathers_small_results=True)
    except RingError as error:
        raise type(error)(f"{name} ({_caller()[0]}) needs the other ranks' tokens. {error}") from error


def call_below_autograd(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, x = operator.overloadpacket.__name__, args[0]
    with torch.no_grad():
        if name == "detach_":  # autograd has seen to it
            return x
        if name in _SAME_VALUES and (len(args) == 1 or tuple(args[1]) == x.form.shape):
            return ShardedTensor(unwrap(x), x.form, x.stride())
        if name in _ELEMENTWISE:
            return _by_rule(name, operator, args, kwargs, gathers_small_results=False)
        edits = operator._schema.is_mutable or operator.namespace == "c10d"
        return _on_whole_tensors(name, operator, args, kwargs, edits)


@rule_for("backward grad", edits=True)
def _differentiate(function: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """torch would hand the call back here, unless it names sharded tensors by their places in the graph."""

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
            "A sharded output's `.data` takes only its own shape, dtype and device. Make a new tensor."
        )
    with torch.no_grad():
        x.rebind(part_of_any(values, x.form))


def _name_of(function: Function) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        held = getattr(function, "__self__", None)
        attribute = getattr(getattr(held, "fget", held), "__name__", "")
        return attribute if attribute in _PROPERTIES_THAT_ARE_VIEWS | _RAW_MEMORY else name
    if name == "__set__" and getattr(function, "__self__", None) is Tensor.data:
        return "set_data"
    return name.removeprefix("special_").removeprefix("linalg_")


def _by_rule(name: str, function: Function, args: Any, kwargs: dict[str, Any], gathers_small_results: bool) -> Any:
    edits = name in _EDITING_OPERATORS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    rule = RULES.get(name.rstrip("_") if edits and not name.endswith("__") else name)
    if kwargs.get("out") is not None:
        return _on_whole_tensors(name, function, args, kwargs, edits=True)
    with suppress(NotLocal):
        if name in _EDITING_RULES and not (rule and isinstance(args[0], ShardedTensor)):
            return _EDITING_RULES[name](function, *args, **kwargs)
        if rule and not edits:
            result = rule(function, *args, **kwargs)
            is_new = gathers_small_results and not any(result is operand for operand in args)
            return tree_map_only(ShardedTensor, _plain_if_small, result) if is_new else result
        if rule and isinstance(target := args[0], ShardedTensor):
            result = rule(_Copying(function), *args, **kwargs)
            if not isinstance(result, ShardedTensor) or result.form.shape != target.form.shape:
                raise NotLocal
            if result is not target:
                target.assign(result.form.spread.move(unwrap(result), target.form.spread))
            return target
    return _on_whole_tensors(name, function, args, kwargs, bool(edits))


class _Copying:
    """An edit in place, made on a copy."""

    def __init__(self, function: Function) -> None:
        self._function, self.__name__ = function, function.__name__

    def __call__(self, target: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._function(target.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _plain_if_small(result: ShardedTensor) -> Tensor:
    """A view stays sharded, because an edit of it must reach its base."""
    return result.full_tensor() if result.is_small and not result.view_of else result


def _on_whole_tensors(name: str, function: Function, args: Any, kwargs: dict[str, Any], edits: bool) -> Any:
    """The general path: exact for any function, at the price of whole tensors on every rank."""
    operands = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, ShardedTensor)}
    if not all(x.is_small or x.form.numbers_per_token <= FEW_NUMBERS for x in operands.values()):
        place, depth = _caller()
        warnings.warn(
            f"{name} ({place}) cannot run on a rank's own tokens, so every rank gathers the whole tensor. That is "
            "exact, but takes the memory that sharded outputs save.",
            PerformanceWarning,
            stacklevel=depth,
        )
    whole = {key: x.full_tensor() for key, x in operands.items()}
    plain_args, plain_kwargs = tree_map_only(ShardedTensor, lambda x: whole[id(x)], (args, kwargs))
    result = function(*plain_args, **plain_kwargs)

    targets = tree_leaves(args[0] if kwargs.get("out") is None else kwargs["out"]) if edits else []
    edited = {id(whole[id(x)]): x for x in targets if isinstance(x, ShardedTensor)}
    for x in edited.values():
        if whole[id(x)].shape != x.shape:
            raise UnsupportedError(f"{name} would change the shape of a sharded output in place. Use {name[:-1]}.")
        x.assign(x.form.cut(whole[id(x)]))
    for key, x in operands.items():
        if not edits and any(_shares_memory(each, whole[key]) for each in tree_leaves(result)):
            x.note_gathered_view(whole[key])
    return tree_map(lambda value: edited.get(id(value), value), result) if edited else result


def _shares_memory(value: object, whole: Tensor) -> bool:
    return (
        type(value) is Tensor and value.layout == torch.strided and value.untyped_storage() is whole.untyped_storage()
    )


def _caller() -> tuple[str, int]:
    """The file and line that asked for the operation, and the `stacklevel` of a warning about it."""
    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "ringspan"):
        frame, depth = frame.f_back, depth + 1
    assert frame is not None
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}", depth
