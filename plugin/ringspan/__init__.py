"""ringspan trains Hugging Face models on sequences too long for one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ringspan.attention.standalone import ring_attention
from ringspan.comm.layout import Layout
from ringspan.comm.mesh import init_mesh
from ringspan.errors import PerformanceWarning, RingError, UnsupportedError

if TYPE_CHECKING:
    from ringspan_patches.features.generation.function import generate
    from ringspan_patches.integrations.enable import enable
    from ringspan_patches.model.head.logprobs import token_logprobs
    from ringspan_patches.model.registry import declare
    from ringspan_patches.parallel.parallelize import parallelize
    from ringspan_patches.parallel.pipeline import pipeline
    from ringspan_patches.verify.function import verify

# Loaded on first use, so that `import ringspan` needs only torch.
_LAZY = {
    "declare": "ringspan_patches.model.registry",
    "enable": "ringspan_patches.integrations.enable",
    "generate": "ringspan_patches.features.generation.function",
    "parallelize": "ringspan_patches.parallel.parallelize",
    "pipeline": "ringspan_patches.parallel.pipeline",
    "token_logprobs": "ringspan_patches.model.head.logprobs",
    "verify": "ringspan_patches.verify.function",
}

__all__ = [
    "Layout",
    "PerformanceWarning",
    "RingError",
    "UnsupportedError",
    "declare",
    "enable",
    "generate",
    "init_mesh",
    "parallelize",
    "pipeline",
    "ring_attention",
    "token_logprobs",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ringspan' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
