"""ringspan trains Hugging Face models on sequences too long for one device."""

from typing import TYPE_CHECKING

from ringspan.lazy import lazy_exports

__version__ = "0.2.0"  # setup.py reads this line

if TYPE_CHECKING:
    from ringspan import families as families
    from ringspan import kernels as kernels
    from ringspan import options as options
    from ringspan import training as training
    from ringspan.attention.standalone import ring_attention as ring_attention
    from ringspan.comm.layout import Layout as Layout
    from ringspan.comm.mesh import init_mesh as init_mesh
    from ringspan.errors import PerformanceWarning as PerformanceWarning
    from ringspan.errors import RingError as RingError
    from ringspan.errors import UnsupportedError as UnsupportedError
    from ringspan_patches.features.generation.function import generate as generate
    from ringspan_patches.integrations.enable import enable as enable
    from ringspan_patches.model.family import register_family as register_family
    from ringspan_patches.model.head.logprobs import token_logprobs as token_logprobs
    from ringspan_patches.model.registry import declare as declare
    from ringspan_patches.parallel.balance import balance as balance
    from ringspan_patches.parallel.parallelize import parallelize as parallelize
    from ringspan_patches.parallel.pipeline.step import pipeline as pipeline
    from ringspan_patches.verify.function import verify as verify
else:
    __getattr__, __dir__, __all__ = lazy_exports(
        __name__,
        {
            "Layout": "ringspan.comm.layout",
            "PerformanceWarning": "ringspan.errors",
            "RingError": "ringspan.errors",
            "UnsupportedError": "ringspan.errors",
            "balance": "ringspan_patches.parallel.balance",
            "declare": "ringspan_patches.model.registry",
            "enable": "ringspan_patches.integrations.enable",
            "generate": "ringspan_patches.features.generation.function",
            "init_mesh": "ringspan.comm.mesh",
            "parallelize": "ringspan_patches.parallel.parallelize",
            "pipeline": "ringspan_patches.parallel.pipeline.step",
            "register_family": "ringspan_patches.model.family",
            "ring_attention": "ringspan.attention.standalone",
            "token_logprobs": "ringspan_patches.model.head.logprobs",
            "verify": "ringspan_patches.verify.function",
        },
        submodules=["families", "kernels", "options", "training"],
    )
