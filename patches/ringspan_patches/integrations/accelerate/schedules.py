"""A learning-rate schedule whose steps a script has multiplied by `num_processes`, which is cp times too large.

It gets the counts that it would have without cp. If only some of them can be put right, the script is stopped.
"""

import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any

import torch.distributed as dist

from ringspan.errors import UnsupportedError
from ringspan_patches.integrations.accelerate.rank_counts import RankCount, set_up
from ringspan_patches.integrations.accelerate.replicas import current_ring, shared_state
from ringspan_patches.integrations.patching import Function

# In the name of an argument.
_PHASE = re.compile("warm|milestones|decay_steps|stable_steps")
_LENGTH = re.compile("steps|iters|T_max")


def count_steps_by_replica(plain: Function, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Correct a new scheduler's step counts for cp, also those that a subclass has stored already."""
    if current_ring() is None or id(scheduler) in set_up().corrected:
        return plain(scheduler, *args, **kwargs)
    call = inspect.signature(plain).bind(scheduler, *args, **kwargs)
    # DeepSpeed calls that function later, and the scheduler that it makes then comes here by itself.
    settings = {name: value for name, value in call.arguments.items() if name != "lr_scheduler_callable"}
    if too_large := _counts_to_correct(list(_leaves([settings, vars(scheduler)]))):
        set_up().corrected[id(scheduler)] = scheduler
        changes = " and ".join(f"{count} to {count.without_cp}" for count in too_large)
        _warn(
            f"The script has multiplied its scheduler's steps by accelerator.num_processes. {_explanation()} "
            f"ringspan has changed {changes}. Write {_replicas()} there instead."
        )
    call.arguments.update(_with_plain_counts(settings))
    vars(scheduler).update(_with_plain_counts(vars(scheduler)))
    plain(*call.args, **call.kwargs)


def _counts_to_correct(settings: list[tuple[str, Any]]) -> list[RankCount]:
    """The step counts that need correcting for cp. Raises if the result might differ from the job without cp."""
    values = [value for _, value in settings]
    counts = [value for value in values if isinstance(value, RankCount)]
    too_large = list(filter(_is_too_large, counts))
    in_doubt = [count for count in _read_by_functions(values) if count.is_product and _is_too_large(count)]
    in_doubt += _rounded_counts(values)
    # Once the script has divided, either by cp or by num_processes, there is no telling what a count should be.
    if set_up().has_divided_by_a_count or any(count and count.may_allow_for_cp for count in counts):
        in_doubt += too_large
    # A plain warm-up beside such a total may be `0.1 * total`, which Python works out without asking the count.
    if too_large or any(id(value) in set_up().corrected for value in values):  # or SequentialLR holds a corrected one
        plain = [(name, value) for name, value in settings if _is_plain_count(value)]
        in_doubt += [value for name, value in plain if _PHASE.search(name)]
        # Nor does a float or one of NumPy's numbers ask it, so a length of such a type may be a product too.
        in_doubt += [value for name, value in plain if _LENGTH.search(name) and type(value) is not int]
    if in_doubt:
        raise UnsupportedError(
            "The script has multiplied its scheduler's steps by accelerator.num_processes, and ringspan cannot put "
            f"right the count of {in_doubt[0]}. {_explanation()} Wherever the script works out steps from "
            f"num_processes, write {_replicas()}."
        )
    return too_large


def _is_too_large(count: RankCount) -> bool:
    return count != count.without_cp and not count.may_allow_for_cp


def _is_plain_count(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | RankCount) and float(value) >= 1


def _rounded_counts(values: list[Any]) -> list[Any]:
    """Plain numbers that came from a count, as `int(steps * num_processes)` does."""
    lost = [each for each in set_up().lost if each >= 2]  # smaller ones are learning rates and the like
    return [value for value in filter(_is_plain_count, values) if any(abs(value - each) < 1 for each in lost)]


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested arguments, with the nearest name."""
    if isinstance(value, partial):
        yield from _leaves([value.func, value.args, value.keywords], name)
    elif type(value) is dict:
        for key, each in value.items():
            yield from _leaves(each, str(key))
    elif type(value) in (list, tuple):
        for each in value:
            yield from _leaves(each, name)
    else:
        yield name, value


def _with_plain_counts(value: Any) -> Any:
    """A copy with its step counts corrected for cp. A value that holds none is returned as it is."""
    if isinstance(value, RankCount):
        return value.without_cp if _is_too_large(value) else value.real
    if not any(isinstance(leaf, RankCount) for _, leaf in _leaves(value)):
        return value
    if isinstance(value, partial):
        return partial(value.func, *_with_plain_counts(value.args), **_with_plain_counts(value.keywords))
    if isinstance(value, dict):
        return {name: _with_plain_counts(each) for name, each in value.items()}
    return type(value)(map(_with_plain_counts, value))


def _read_by_functions(values: list[Any]) -> Iterator[RankCount]:
    """The counts that a function such as LambdaLR's takes from the script's own variables."""
    for value in filter(callable, values):
        owner = getattr(value, "__self__", value)
        function = value if isinstance(value, FunctionType) else getattr(value, "__func__", type(value).__call__)
        if not isinstance(function, FunctionType):
            continue
        names = function.__code__.co_names  # of globals and of attributes
        variables = [owner, *(function.__defaults__ or ()), *map(function.__globals__.get, names)]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                variables.append(cell.cell_contents)
        variables += [inspect.getattr_static(each, name, None) for each in variables for name in names]
        yield from (each for each in variables if isinstance(each, RankCount))


def warn_about_step_counts(plain: Function, prepared: Any, *args: Any, **kwargs: Any) -> None:
    """Warn that step counts from `torch.distributed.get_world_size()` cannot be recognised and corrected."""
    plain(prepared, *args, **kwargs)
    per_process = prepared.step_with_optimizer and not prepared.split_batches
    if (ring := current_ring()) and per_process and not set_up().corrected:
        _warn(
            f"A prepared scheduler advances by {ring.peers.size} per step, as it would without cp. If the script "
            f"multiplies its step counts by the world size or num_processes, write {_replicas()} there."
        )


def _explanation() -> str:
    return f"That counts ranks, but the {set_up().cp} ranks of a ring advance a scheduler as one process does."


def _replicas() -> str:
    """How a script writes the number of times that a prepared scheduler advances in a step."""
    if shared_state()["parallelism_config"].tp_size > 1:  # accelerate advances it for each tp rank
        return "accelerator.num_processes // accelerator.parallelism_config.cp_size"
    return "accelerator.parallelism_config.data_parallel_size"


def _warn(message: str) -> None:
    if dist.get_rank() == 0:
        warnings.warn(message, stacklevel=1)
