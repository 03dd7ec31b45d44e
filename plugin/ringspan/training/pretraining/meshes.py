"""Checking a stage's mesh long before it is used, and giving back what it held afterwards."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from ringspan.options import Options
from ringspan.training.pretraining.settings import PretrainSettings, check_sizes
from ringspan_patches.model.locate import path_to_decoder
from ringspan_patches.parallel.experts.stacks import find_stacks, refuse_dense
from ringspan_patches.parallel.pipeline.stage import StageLayers
from ringspan_patches.parallel.tensor_parallel import read_plan


def check_mesh(run: PretrainSettings, blank: Any) -> None:
    """Raise now what `ringspan.pipeline` would raise when the stage begins. It spoils `blank`, a model on meta."""
    check_sizes(run, dist.get_world_size())
    options = Options.parse(run.options)
    heads = getattr(blank.config.get_text_config(), "num_attention_heads", 0) // run.tp
    if run.cp % options.head_parallel or heads % options.head_parallel:
        raise ValueError(f"head_parallel={options.head_parallel} must divide cp={run.cp} and a rank's {heads} heads.")
    if options.expert_parallel > 1 and not find_stacks(path_to_decoder(blank)[-1], options.expert_parallel):
        raise refuse_dense(blank)
    if run.tp > 1:
        read_plan(blank, run.tp)
    if run.pp > 1:
        StageLayers(blank, 0, run.pp, torch.float32)


def release(meshes: Iterable[DeviceMesh]) -> None:
    """Free a finished stage's model and optimizer, to which nothing refers any more, and its groups' buffers."""
    groups = {group.group_name: group for mesh in meshes for group in mesh.get_all_groups()}
    gc.collect()  # hooks form cycles
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    _clear_sharding_prop_cache()  # or an equal mesh of a later stage would be given these groups
    for group in groups.values():
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
