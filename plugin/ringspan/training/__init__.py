"""What a training loop needs besides the model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ringspan.progress import Progress, flops_per_token, world_mean
from ringspan.training.checkpoints import CheckpointError, Checkpoints
from ringspan.training.clipping import clip_grad_norm
from ringspan.training.documents import Documents
from ringspan.training.stream import PackedStream

if TYPE_CHECKING:
    from ringspan_patches.datasets import PackedRows
    from ringspan_patches.tokenizing import tokenize
    from ringspan_patches.yaml_settings import read_settings

# Loaded on first use, because they need more than torch.
_LAZY = {
    "PackedRows": "ringspan_patches.datasets",
    "read_settings": "ringspan_patches.yaml_settings",
    "tokenize": "ringspan_patches.tokenizing",
}

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "Documents",
    "PackedRows",
    "PackedStream",
    "Progress",
    "clip_grad_norm",
    "flops_per_token",
    "read_settings",
    "tokenize",
    "world_mean",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ringspan.training' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
