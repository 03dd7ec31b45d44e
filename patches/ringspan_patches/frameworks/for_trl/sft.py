"""SFTTrainer refuses packing under torch's context parallelism. The ring keeps packed documents apart."""

from typing import Any

from trl.trainer.sft_trainer import SFTTrainer

from ringspan_patches.frameworks.for_accelerate.replicas import without_cp
from ringspan_patches.frameworks.patching import Function, around


@around(SFTTrainer, "__init__")
def _allow_packing(plain: Function, *args: Any, **kwargs: Any) -> None:
    with without_cp():
        plain(*args, **kwargs)
