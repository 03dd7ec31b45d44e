"""What a training loop needs besides the model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ringspan.training.checkpoints import Checkpoints
from ringspan.training.clipping import clip_grad_norm
from ringspan.training.divergence import require_finite
from ringspan.training.documents import Documents
from ringspan.training.flops import flops_per_token
from ringspan.training.folder import CheckpointError
from ringspan.training.meter import Meter
from ringspan.training.preemption import Preemption
from ringspan.training.progress import Progress, world_mean
from ringspan.training.stream import PackedStream

if TYPE_CHECKING:
    from ringspan_patches.data.settings import read_settings
    from ringspan_patches.data.texts import PackedRows
    from ringspan_patches.data.tokenizing import tokenize
    from ringspan_patches.frameworks.for_trainer.divergence import StopOnDivergence
    from ringspan_patches.pretraining.curriculum import Curriculum
    from ringspan_patches.pretraining.loop import pretrain
    from ringspan_patches.pretraining.settings import PretrainSettings
    from ringspan_patches.pretraining.stage import Stage

# Loaded on first use, because they need more than torch.
_LAZY = {
    "Curriculum": "ringspan_patches.pretraining.curriculum",
    "PackedRows": "ringspan_patches.data.texts",
    "PretrainSettings": "ringspan_patches.pretraining.settings",
    "Stage": "ringspan_patches.pretraining.stage",
    "StopOnDivergence": "ringspan_patches.frameworks.for_trainer.divergence",
    "pretrain": "ringspan_patches.pretraining.loop",
    "read_settings": "ringspan_patches.data.settings",
    "tokenize": "ringspan_patches.data.tokenizing",
}

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "Curriculum",
    "Documents",
    "Meter",
    "PackedRows",
    "PackedStream",
    "Preemption",
    "PretrainSettings",
    "Progress",
    "Stage",
    "StopOnDivergence",
    "clip_grad_norm",
    "flops_per_token",
    "pretrain",
    "read_settings",
    "require_finite",
    "tokenize",
    "world_mean",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ringspan.training' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
