"""Starting the ring from axolotl's config, and the places where axolotl counts ranks without asking accelerate."""

import os
from typing import Any

from ringspan.comm.topology import Topology
from ringspan.errors import UnsupportedError
from ringspan.options import check_size
from ringspan_patches.integrations import size
from ringspan_patches.integrations.accelerate.processes import call_by_ranks
from ringspan_patches.integrations.accelerate.replicas import current_ring, current_ring_or_pool
from ringspan_patches.integrations.axolotl import settings
from ringspan_patches.integrations.enable import enable
from ringspan_patches.integrations.patching import Function, Patch, require
from ringspan_patches.integrations.trainer.trainer import seed_and_sample_by_replica
from ringspan_patches.integrations.trl.patches import PATCHES as TRL_PATCHES

_TRAINERS = "axolotl.core.trainers.base.AxolotlTrainer", "axolotl.core.trainers.dpo.trainer.AxolotlDPOTrainer"


def start(cfg: dict[str, Any]) -> None:
    """`cfg` is the config as the user wrote it. axolotl validates it afterwards."""
    if unknown := {key for key in map(str, cfg) if key.startswith("ringspan")} - {"ringspan_cp", "ringspan_options"}:
        raise ValueError(f"ringspan's plugin has no key {min(unknown)}. Its keys are ringspan_cp and ringspan_options.")
    if cfg.get("ringspan_cp") is None:
        raise ValueError("ringspan needs a size. Add `ringspan_cp: 4` or `ringspan_cp: dynamic`; 1 turns it off.")
    cp, options = check_size(cfg["ringspan_cp"]), cfg.get("ringspan_options") or {}
    if not isinstance(options, dict) or "cp" in options:
        raise ValueError("ringspan_options must map options to values, as in {offload: true}. The size is ringspan_cp.")
    if cp != 1 or "memory" in options:
        settings.check(cfg)
        settings.leave_the_layers_plain(cfg)
    enable(cp, **options)
    if cfg.get("rl") == "dpo":
        _admit_an_older_trl()
    if cp not in (1, "dynamic"):
        for patch in _PATCHES:
            patch.apply()
        require("axolotl")


def _admit_an_older_trl() -> None:
    """axolotl pins a TRL that lacks names which other trainers need. Its DPO only calls the model and reads logits."""
    from trl.trainer import utils

    needed = ["_BaseConfig.__post_init__", "_BaseTrainer.__init__", "_ForwardRedirection.__call__"]
    needed += ["add_fused_lm_head"] * hasattr(utils, "add_fused_lm_head")
    for patch in TRL_PATCHES:
        if patch.path not in needed:
            patch.undo()


def check_the_trainer(trainer: Any) -> None:
    """Another plugin may have chosen the trainer."""
    name = f"{type(trainer).__module__}.{type(trainer).__name__}"
    if current_ring_or_pool() and name not in _TRAINERS:
        raise UnsupportedError(
            f"ringspan has not been checked against {name}, only against axolotl's own trainers for SFT and DPO. "
            "Leave out the plugin or setting that selects it."
        )


def _replicas() -> int:
    """axolotl counts before there is a process group. `preprocess` and `merge-lora` read the config in one process."""
    ranks, cp = int(os.environ.get("WORLD_SIZE", 1)), size.given()
    return ranks if ranks == 1 or cp == "dynamic" else Topology.of_world(ranks, cp).dp


def _size_the_batch_by_replica(plain: Function, cfg: Any) -> None:
    plain(cfg)
    if cfg.fsdp or cfg.fsdp_config or cfg.ddp:
        cfg.batch_size //= cfg.world_size // _replicas()


def _pack_by_replica(plain: Function, *args: Any, **kwargs: Any) -> None:
    from accelerate.utils import patch_environment

    with patch_environment(WORLD_SIZE=_replicas()):
        plain(*args, **kwargs)


def _count_tokens_once(plain: Function, trainer: Any, inputs: Any) -> None:
    if (ring := current_ring()) and ring.transport.rank != 0:
        inputs = {"input_ids": inputs["input_ids"][:0]}  # it still needs a counter, to join the sum
    plain(trainer, inputs)


def _shard_the_reference_on_the_ring(plain: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    if ring := current_ring():
        ring.attach(model)
    return plain(model, *args, **kwargs)


_PATCHES = [
    Patch(
        "trl.trainer.dpo_trainer:prepare_fsdp",
        _shard_the_reference_on_the_ring,
        "Under FSDP2, the reference model does not pass through accelerate, and would read full sequences.",
    ),
    Patch(
        "axolotl.utils.config:normalize_config",
        _size_the_batch_by_replica,
        "The number of steps, and so the schedule, follows from a batch size that it multiplies by the ranks.",
        parameters=("cfg",),
        with_aliases=True,
    ),
    Patch(
        "axolotl.utils.samplers.multipack:MultipackBatchSampler.__init__",
        _pack_by_replica,
        "The number of its trial packings goes by the ranks, and decides an epoch's length and order.",
    ),
    Patch(
        "axolotl.core.trainers.base:AxolotlTrainer._get_dataloader",
        seed_and_sample_by_replica,
        "It replaces Trainer's method, and seeds the loader's workers by the number of the process.",
    ),
    Patch(
        "axolotl.core.trainers.base:AxolotlTrainer._accumulate_token_counts",
        _count_tokens_once,
        "The logged counts of tokens are sums over all ranks.",
        parameters=("inputs",),
    ),
    Patch(
        "axolotl.core.trainers.mixins.distributed_parallel:DistributedParallelMixin._save_model_native",
        call_by_ranks,
        "It gathers an error from every rank into a list of `num_processes` places.",
    ),
]
