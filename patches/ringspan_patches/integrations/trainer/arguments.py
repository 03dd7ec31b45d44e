"""TrainingArguments, which work out batch sizes before there is an Accelerator."""

from importlib.util import find_spec
from typing import Any

from ringspan.comm.topology import Topology
from ringspan_patches.integrations.accelerate.processes import call_by_ranks
from ringspan_patches.integrations.accelerate.replicas import cp_is_hidden, current_ring
from ringspan_patches.integrations.accelerate.state import asked_cp_size
from ringspan_patches.integrations.deepspeed.flag import join_switches
from ringspan_patches.integrations.patching import Function
from ringspan_patches.integrations.request import expect_a_ring


def cp_size(args: Any) -> int:
    if ring := current_ring():
        return ring.cp
    asked = asked_cp_size(args.parallelism_config)
    plugin = getattr(args, "deepspeed_plugin", None)  # neither exists until late in `__post_init__`
    deepspeed = getattr(args, "hf_deepspeed_config", None) or getattr(plugin, "hf_ds_config", None)
    return join_switches(deepspeed.config, asked).size if deepspeed else asked


def world_size(plain: Function, args: Any) -> int:
    ranks = call_by_ranks(plain, args)
    if not cp_is_hidden():
        return ranks
    return ring.peers.size if (ring := current_ring()) else Topology.of_world(ranks, cp_size(args)).dp


def size_in_the_world(plain: Function, trainer: Any) -> int:
    """The factor of cp that `world_size` has at this moment."""
    return ring.cp if (ring := current_ring()) and not cp_is_hidden() else plain(trainer)


def read_the_size(plain: Function, args: Any) -> None:
    """Read the cp size into the DeepSpeed plugin's config, and renew the copy that `zero.Init` reads."""
    if args.deepspeed and not find_spec("deepspeed"):
        raise ModuleNotFoundError('A DeepSpeed config needs: pip install "ringspan[deepspeed]"')
    plain(args)
    if (size := cp_size(args)) == 1:
        return
    expect_a_ring(f"the training arguments' context-parallel size of {size}")
    if args.deepspeed_plugin is not None and not args.deepspeed:
        args.deepspeed_plugin.set_deepspeed_weakref()
