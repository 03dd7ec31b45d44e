"""The `save_pretrained` of a model on the mesh."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import logging

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world
from ringspan.files import storage
from ringspan.nn.intercept import Method, intercept, swapped
from ringspan_patches.model.locate import outermost_models, transformers_model
from ringspan_patches.parallel.adapters import matrices_that_peft_never_saves
from ringspan_patches.parallel.export.any_module import save_on_rank_0
from ringspan_patches.parallel.export.dtypes import parse_dtype, refuse_overflow, saved_with_dtype, stored_dtypes
from ringspan_patches.parallel.export.folder import replacing
from ringspan_patches.parallel.export.gathering import ShardedStateDict
from ringspan_patches.parallel.export.shards import Shards, State

_on_rank_0 = partial(fail_on_all_ranks, OSError, "Rank 0 could not save the model. ")


def take_over_saving(
    module: nn.Module, device: torch.device | None, stages: dist.ProcessGroup | None = None, uncut: Any = None
) -> None:
    """Make a module's saving methods write the plain model's files, and only once.

    With a `device` the weights are sharded, and are gathered through it. `stages` and `uncut` are `_SaveSharded`'s.
    """
    is_cut = stages is not None and stages.size() > 1  # only `_SaveSharded` collects the weights of other stages
    if _saves_as_transformers_does(module) or (is_cut and hasattr(module, "save_pretrained")):
        intercept(module, _SaveSharded(device, stages, uncut) if device else _SaveUnsharded(), "save_pretrained")
    else:
        save_on_rank_0(module, device)


def _saves_as_transformers_does(module: nn.Module) -> bool:
    """Whether it holds a transformers model, and its `save_pretrained` takes the gathered weights, as PEFT's does."""
    save = getattr(module, "save_pretrained", None) if outermost_models(module) else None
    parameters = inspect.signature(save).parameters.values() if save else ()
    return any(each.name == "state_dict" or each.kind is each.VAR_KEYWORD for each in parameters)


class _Call:
    """One call's arguments. `dtype` is ringspan's, and the others go to the model's own method."""

    def __init__(self, model: nn.Module, save: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(args) > 1 and isinstance(args[1], torch.dtype):  # the method would take it for a switch
            args, kwargs = (args[0], *args[2:]), kwargs | {"dtype": args[1]}
        self.dtype = parse_dtype(kwargs.pop("dtype", None))
        signature = inspect.signature(save)
        keyword = "save_directory" if "save_directory" in kwargs else next(iter(signature.parameters))
        if not args and keyword not in kwargs:
            raise TypeError("save_pretrained needs the folder to save in, as its first argument.")
        self._given_folder = args[0] if args else kwargs.pop(keyword)
        self.folder, self._args, self._kwargs = storage.locate(self._given_folder), args[1:], kwargs
        self.model, self.inner, self.save = model, transformers_model(model), save
        bound = signature.bind(self.folder, *self._args, **kwargs)
        bound.apply_defaults()
        self.options = bound.arguments | kwargs
        self.saves_adapters = model is not self.inner or getattr(model, "_hf_peft_config_loaded", False)

    def as_given(self) -> None:
        self.save(self._given_folder, *self._args, **self._kwargs)

    def save_in(self, staging: Path, state: State | None) -> None:
        """The model's own method, with these tensors in place of the model's."""
        kwargs = self._kwargs if state is None else self._kwargs | {"state_dict": state}
        if self.options.get("push_to_hub"):
            kwargs = {"repo_id": self.folder.name} | kwargs
        with nullcontext() if self.dtype is None else saved_with_dtype(self.inner, self.dtype):
            self.save(str(staging), *self._args, **kwargs)

    def can_stream(self) -> bool:
        """Whether the method is known to do nothing with the tensors but write them."""
        return (
            getattr(self.save, "__func__", None) is PreTrainedModel.save_pretrained
            and not self.saves_adapters
            and getattr(self.inner, "hf_quantizer", None) is None
            and self.options["is_main_process"]
            and not (self.options.get("push_to_hub") or self.options.get("distributed_checkpoint"))
        )


class _SaveUnsharded:
    """For a model that each rank holds whole. Rank 0 may call it alone, so the ranks do not talk."""

    def __call__(self, model: nn.Module, save: Method, /, *args: Any, **kwargs: Any) -> None:
        _save_unsharded(_Call(model, save, args, kwargs))


def _save_unsharded(call: _Call) -> None:
    state = call.options.get("state_dict")
    rank, _ = rank_and_world()
    # Replacing files needs a single writer. PEFT writes on all ranks, and so does transformers without a world.
    all_write = call.saves_adapters or call.options.get("distributed_checkpoint") or not dist.is_initialized()
    if call.dtype is None and not storage.is_remote(call.folder) and (state is not None or all_write or rank > 0):
        return call.as_given()
    if rank > 0:
        return None
    if call.dtype is not None:
        state = _cast(call.inner, call.model.state_dict() if state is None else state, call.dtype)
    with replacing(call.folder) as staging:
        call.save_in(staging, state)


def _cast(model: Any, state: State, dtype: torch.dtype) -> State:
    """A copy on the host, in which tied weights are still tied."""
    dtypes = stored_dtypes(model, {name: x.dtype for name, x in state.items()}, dtype)
    refuse_overflow(state, dtypes)
    views = {name: (x.data_ptr(), x.shape, x.stride(), dtypes[name]) for name, x in state.items()}
    distinct = {view: name for name, view in views.items()}
    copies = {view: state[name].to("cpu", dtypes[name]) for view, name in distinct.items()}
    return {name: copies[view] for name, view in views.items()}


class _SaveSharded:
    """Every rank calls it, and rank 0 writes.

    `stages` is this rank's pipeline, and `uncut` a PEFT model's copy without values, which still has all layers.
    """

    def __init__(self, device: torch.device, stages: dist.ProcessGroup | None, uncut: Any) -> None:
        self.device, self.stages, self.uncut = device, stages, uncut

    def __deepcopy__(self, copies: object) -> "_SaveSharded":
        return self

    def __call__(self, model: nn.Module, save: Method, /, *args: Any, **kwargs: Any) -> None:
        call = _Call(model, save if self.uncut is None else self.uncut.save_pretrained, args, kwargs)
        if call.options.get("state_dict") is not None:
            return _save_unsharded(call)
        state = ShardedStateDict(model, self.stages, matrices_that_peft_never_saves(model))
        if call.dtype is not None:
            with fail_on_all_ranks(ValueError):
                current = {name: entry.dtype for name, entry in state.entries.items()}
                state.cast(dtypes := stored_dtypes(call.inner, current, call.dtype))
                refuse_overflow(state.mine, dtypes)
        with ExitStack() as folder:  # only rank 0 enters anything
            staging = None
            with _on_rank_0():
                if dist.get_rank() == 0:
                    staging = folder.enter_context(replacing(call.folder))
            if gather_objects(call.can_stream())[0]:
                self._stream(call, state, staging)
            else:
                self._save_at_once(call, state, staging)
            with _on_rank_0():
                folder.close()

    def _stream(self, call: _Call, state: ShardedStateDict, staging: Path | None) -> None:
        shards = None
        with _on_rank_0():
            if staging:
                with swapped(logging, "tqdm", logging.EmptyTqdm):  # its bar would say that no shard was written
                    call.save_in(staging, {})  # the configs, and any code of the model's own
                shards = Shards(call.inner, state, staging, call.options)
        groups = gather_objects(shards.groups if shards else [])[0]
        for group in logging.tqdm(groups, desc="Writing weights") if shards else groups:
            self._pass_to_rank_0(state, group, shards.write if shards else None)

    def _save_at_once(self, call: _Call, state: ShardedStateDict, staging: Path | None) -> None:
        whole: State = {}
        for name in dict.fromkeys(entry.first_name for entry in state.entries.values()):
            self._pass_to_rank_0(state, [name], whole.update if staging else None)
        with _on_rank_0():
            if staging:
                call.save_in(staging, {name: whole[entry.first_name] for name, entry in state.entries.items()})

    def _pass_to_rank_0(self, state: ShardedStateDict, names: list[str], take: Callable[[State], None] | None) -> None:
        wholes: dict[str, Any] = {name: state.gather(name, self.device) for name in names}
        with _on_rank_0():
            if take:
                take({name: x.cpu() for name, x in wholes.items()})
