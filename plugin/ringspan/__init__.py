"""ringspan trains Hugging Face models on sequences too long for one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ringspan.engine.layout import Layout
from ringspan.errors import RingError, UnsupportedError
from ringspan.mesh import init_mesh
from ringspan.standalone import ring_attention

if TYPE_CHECKING:
    from ringspan_patches.enable import enable
    from ringspan_patches.transformers.head import token_logprobs
    from ringspan_patches.transformers.parallelize import parallelize
    from ringspan_patches.transformers.pipeline import pipeline

# Loaded on first use, so that `import ringspan` needs only torch.
_LAZY = {
    "enable": "ringspan_patches.enable",
    "parallelize": "ringspan_patches.transformers.parallelize",
    "pipeline": "ringspan_patches.transformers.pipeline",
    "token_logprobs": "ringspan_patches.transformers.head",
}

__all__ = [
    "Layout",
    "RingError",
    "UnsupportedError",
    "enable",
    "init_mesh",
    "parallelize",
    "pipeline",
    "ring_attention",
    "token_logprobs",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ringspan' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
