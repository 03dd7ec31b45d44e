"""GRPOConfig sizes its batches by the number of processes, and refuses torch's context parallelism."""

from typing import Any

from trl.trainer.grpo_config import GRPOConfig

from ringspan_patches.frameworks.for_accelerate.replicas import without_cp
from ringspan_patches.frameworks.patching import Function, around


@around(GRPOConfig, "__post_init__")
def _count_replicas(plain: Function, config: Any) -> None:
    with without_cp():
        plain(config)
