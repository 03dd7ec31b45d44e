"""Writing transformers' safetensors files without holding even one of them in memory.

A file begins with a header that gives each tensor's place. transformers' own steps, run on meta tensors, tell the
names, shapes and files beforehand. So the headers are written first, and each tensor when it arrives:

    in memory    experts.gate_up_proj  ->  experts.0.w1, experts.0.w3, experts.1.w1, ...    stored
                                                |             |             |
    model.safetensors    [ header | ... |       x       |     x     | ... | x | ... ]
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ringspan.files.atomic import sync
from ringspan.files.shard_files import safetensors_header
from ringspan.nn.intercept import swapped
from ringspan_patches.parallel.export.gathering import ShardedStateDict

State = dict[str, Tensor]

_SYNC_BYTES = 2**30  # the other ranks wait while rank 0 syncs, so it never leaves much to sync


class Shards:
    """Rank 0's writer for `model`, which may be one stage. Pass each of `groups` to `write`."""

    def __init__(self, model: Any, state: ShardedStateDict, folder: Path, options: Mapping[str, Any]) -> None:
        """`options` are the arguments of transformers' `save_pretrained`."""
        from transformers.core_model_loading import revert_weight_conversion

        def convert(tensors: State) -> State:
            with swapped(model, "get_parameter", state.entries.__getitem__):  # it may ask for another stage's shapes
                return revert_weight_conversion(model, tensors) if options["save_original_format"] else tensors

        entries = {name: state.entries[name] for name in _names_to_save(model, state)}
        empty = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in entries.items()}
        stored = convert(empty)
        self._convert, self._renamed = convert, _only_renamed(empty, stored)
        converted = {name: x for name, x in empty.items() if name not in self._renamed}
        results = {name: stored[name] for name in stored.keys() - self._renamed.values()}
        if (groups := _smallest_groups(converted, results, convert)) is None:
            self._renamed, groups = {}, [list(empty)]
        self.groups = [*([name] for name in self._renamed), *groups]
        self._places: dict[str, tuple[Path, int]] = {}  # a stored tensor's file, and its offset there
        self._unsynced: dict[Path, int] = defaultdict(int)
        self._begin_files(stored, folder, options, state.count_weights())

    def write(self, group: State) -> None:
        first = next(iter(group))
        stored = {self._renamed[first]: group[first]} if first in self._renamed else self._convert(group)
        for name, tensor in stored.items():
            path, offset = self._places[name]
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            self._unsynced[path] += tensor.nbytes
        if sum(self._unsynced.values()) > _SYNC_BYTES:
            while self._unsynced:
                sync(self._unsynced.popitem()[0])

    def _begin_files(self, stored: State, folder: Path, options: Mapping[str, Any], weights: int) -> None:
        from transformers.modeling_utils import _add_variant

        split = split_state_dict_into_shards_factory(
            stored,
            get_storage_size=lambda x: x.untyped_storage().nbytes(),
            get_storage_id=lambda x: x.untyped_storage(),  # views of one tensor share a file, as they do with values
            filename_pattern=_add_variant(SAFE_WEIGHTS_NAME, options["variant"]).replace(".safet", "{suffix}.safet"),
            max_shard_size=options["max_shard_size"],
        )
        for file, names in split.filename_to_tensors.items():
            header, offsets = safetensors_header({name: stored[name] for name in names})
            (folder / file).write_bytes(header)
            self._places |= {name: (folder / file, len(header) + offset) for name, offset in offsets.items()}
        if split.is_sharded:
            index = {
                "metadata": {"total_parameters": weights, **split.metadata},
                "weight_map": split.tensor_to_filename,
            }
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            (folder / _add_variant(SAFE_WEIGHTS_INDEX_NAME, options["variant"])).write_text(text, encoding="utf-8")


def _names_to_save(model: Any, state: ShardedStateDict) -> list[str]:
    """transformers keeps one name of a tied weight. It tells ties by their memory, so one number stands for each."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    numbers = {name: torch.empty(1, device="cpu") for name in state.entries}
    ignored = model._keys_to_ignore_on_save or ()
    stand_ins = {name: numbers[entry.first_name] for name, entry in state.entries.items() if name not in ignored}
    return list(remove_tied_weights_from_state_dict(stand_ins, model))


def _only_renamed(in_memory: State, stored: State) -> dict[str, str]:
    """The stored names of the tensors that are stored as they are."""
    names = {id(x): name for name, x in stored.items()}
    return {name: names[id(x)] for name, x in in_memory.items() if id(x) in names}


def _smallest_groups(inputs: State, results: State, convert: Callable[[State], State]) -> list[list[str]] | None:
    """A stored tensor may be made of several, which must then be held together: those of a module, or of a layer."""
    for key in str, lambda name: name.rsplit(".", 2)[0], lambda name: re.match(r"\D*\d*", name)[0]:  # type: ignore[index]
        groups: dict[str, State] = defaultdict(dict)
        for name, x in inputs.items():
            groups[key(name)][name] = x
        try:
            made = [each for group in groups.values() for each in convert(group).items()]
        except Exception:  # a conversion lacks one of its inputs, and each fails in its own way
            continue
        if _shapes(made) == _shapes(results.items()):
            return [list(group) for group in groups.values()]
    return None


def _shapes(tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, torch.Size]]:
    return sorted((name, x.shape) for name, x in tensors)
