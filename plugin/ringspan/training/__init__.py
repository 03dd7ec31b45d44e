"""What a training loop needs besides the model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ringspan.costs.flops import flops_per_token
from ringspan.training.checkpoints.folder import CheckpointError
from ringspan.training.checkpoints.store import Checkpoints
from ringspan.training.clipping import clip_grad_norm
from ringspan.training.divergence import require_finite
from ringspan.training.monitoring.meter import Meter
from ringspan.training.monitoring.progress import Progress, world_mean
from ringspan.training.preemption import Preemption
from ringspan.training.tokens.documents import Documents
from ringspan.training.tokens.stream import PackedStream

if TYPE_CHECKING:
    from ringspan.training.corpora.texts import PackedRows
    from ringspan.training.corpora.tokenizing import tokenize
    from ringspan.training.pretraining.curriculum import Curriculum
    from ringspan.training.pretraining.loop import pretrain
    from ringspan.training.pretraining.settings import PretrainSettings
    from ringspan.training.pretraining.stage import Stage
    from ringspan.training.settings import read_settings
    from ringspan_patches.integrations.trainer.divergence import StopOnDivergence

# Loaded on first use, because they need more than torch.
_LAZY = {
    "Curriculum": "ringspan.training.pretraining.curriculum",
    "PackedRows": "ringspan.training.corpora.texts",
    "PretrainSettings": "ringspan.training.pretraining.settings",
    "Stage": "ringspan.training.pretraining.stage",
    "StopOnDivergence": "ringspan_patches.integrations.trainer.divergence",
    "pretrain": "ringspan.training.pretraining.loop",
    "read_settings": "ringspan.training.settings",
    "tokenize": "ringspan.training.corpora.tokenizing",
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
