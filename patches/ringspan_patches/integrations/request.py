"""A ring that was asked for must have a model by the first optimizer step, or the job would train without it.

Only accelerate and DeepSpeed start a ring from a size, and a script may use neither. But all use torch's optimizers.
"""

import gc
import json
import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import get_worker_info
from torch.utils.hooks import RemovableHandle

from ringspan.comm.mesh import REPLICA
from ringspan.errors import UnsupportedError
from ringspan_patches.integrations import patching
from ringspan_patches.integrations.deepspeed.flag import KEY, read_flag

# In the environment, so that the helper processes of a running job inherit it. sitecustomize.py reads it too.
_CHECKED = "RINGSPAN_RING_CHECKED"
_LARGEST_CONFIG = 2**20  # bytes; a larger JSON file is data

_source = ""
_hook: RemovableHandle | None = None


def from_the_launch() -> str | None:
    """Where this process's environment or command line asks for a ring, if it does."""
    size = os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "")
    is_off = os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() in ("0", "false", "no", "off")
    if size.isdecimal() and int(size) > 1 and not is_off:
        return f"accelerate's config (PARALLELISM_CONFIG_CP_SIZE={size})"
    files = [os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "")]
    files += [word.partition("=")[2] if word.startswith("-") else word for word in sys.argv[1:]]
    return next((f'"{KEY}" in {file}' for file in files if _is_on_in(Path(file))), None)


def _is_on_in(file: Path) -> bool:
    """Whether a DeepSpeed config file has a cp size. A bad file is reported later, by whoever loads it."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if file.suffix == ".json" and file.is_file() and file.stat().st_size <= _LARGEST_CONFIG:
            return read_flag({KEY: json.loads(file.read_bytes())[KEY]}).is_on
    return False


def expect_a_ring(source: str) -> None:
    """Make an optimizer step raise until a ring has started. `source` names the setting that asks for one."""
    global _source, _hook
    if _hook is None and _CHECKED not in os.environ:
        _source, _hook = source, register_optimizer_step_pre_hook(_require_a_ring)


def fulfil() -> None:
    """A model is on the ring. From here on, any optimizer may step, in this process and in those that it starts."""
    forget()
    os.environ[_CHECKED] = "1"


def forget() -> None:
    global _hook
    if _hook is not None:
        _hook.remove()
    _hook = None
    os.environ.pop(_CHECKED, None)


@torch.compiler.disable
def _require_a_ring(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if _CHECKED in os.environ:
        return
    if not (_has_called_parallelize() or _is_a_helper_process(optimizer)):
        raise UnsupportedError(
            f"A ring was asked for by {_source}, but no model is on one, and an optimizer is about to step. "
            "Only Trainer, accelerator.prepare(model) and deepspeed.initialize put it there, so call one of them "
            "first. With another trainer, call ringspan.parallelize(model, ringspan.init_mesh(cp=N)). "
            "To train without a ring, set the size to 1."
        )
    os.environ[_CHECKED] = "1"  # the hook stays, because torch is walking through its hooks right now


def _has_called_parallelize() -> bool:
    return any(REPLICA in vars(module) for module in live_instances("torch.nn", "Module"))


def _is_a_helper_process(optimizer: torch.optim.Optimizer) -> bool:
    """A loader's worker, or a child of multiprocessing that is no rank and trains nothing that a ring could run."""
    if get_worker_info() is not None:
        return True
    if multiprocessing.parent_process() is None or dist.is_initialized():
        return False
    trained = {weight for group in optimizer.param_groups for weight in group["params"]}
    models = live_instances("transformers.modeling_utils", "PreTrainedModel")
    return all(trained.isdisjoint(model.parameters()) for model in models)


def require_the_libraries_in_use() -> None:
    """Refuse an unsupported version. Other trainers import an older TRL, so it counts only once it sets up a trainer.

    The trainer is looked for, because an unknown TRL has no name that is sure to be patched, and some of its trainers
    never call `Trainer.__init__`.
    """
    patching.require("transformers", "ray", "sentence_transformers", "swift")
    try:
        patching.require("trl")
    except UnsupportedError:
        gc.collect()  # a trainer that was refused earlier does not count
        if any(map(_is_set_up_by_trl, live_instances("transformers.trainer", "Trainer"))):
            raise


def _is_set_up_by_trl(trainer: object) -> bool:
    return any(base.__module__.startswith("trl.") and "__init__" in vars(base) for base in type(trainer).__mro__)


def live_instances(module: str, class_name: str) -> list[Any]:
    """All existing instances of a class, without importing its module."""
    if (kind := getattr(sys.modules.get(module), class_name, None)) is None:
        return []
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
