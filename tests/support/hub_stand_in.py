"""The `kernels` package, and the hub's two builds of FlashAttention 3.

Their ops are registered with torch, with the real builds' arguments and defaults, so torch itself checks each call.
"""

from functools import cache, partial
from types import ModuleType, SimpleNamespace

import torch

from tests.support.flash_stand_in import MODULES


def _optional(kind, names):
    return [f"{kind}? {name}=None" for name in names.split()]


_MASK = ["float? softmax_scale=None", "bool is_causal=False", "int window_size_left=-1", "int window_size_right=-1"]
_FORWARD = [
    *(f"Tensor {name}" for name in "qkv"),
    *_optional("Tensor", "k_new v_new q_v out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k"),
    *_optional("int", "max_seqlen_q max_seqlen_k"),
    *_optional("Tensor", "page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary"),
    *_optional("Tensor", "q_descale k_descale v_descale"),
    *_MASK,
    *("int attention_chunk=0", "float softcap=0.0", "bool is_rotary_interleaved=False"),
    *("Tensor? scheduler_metadata=None", "int num_splits=0", "bool? pack_gqa=None", "int sm_margin=0"),
]
_BACKWARD = [
    *(f"Tensor {name}" for name in ("dout", "q", "k", "v", "out", "softmax_lse")),
    *_optional("Tensor!", "dq dk dv"),
    *_optional("Tensor", "cu_seqlens_q cu_seqlens_k seqused_q seqused_k"),
    *_optional("int", "max_seqlen_q max_seqlen_k"),
    *_MASK,
    *("float softcap=0.0", "bool deterministic=False", "int sm_margin=0"),
]
_ONLY_IN_THE_FORK = ["Tensor? s_aux", "int cp_world_size", "int cp_rank", "Tensor? cp_tot_seqused_k"]
# Features that a ring must leave off.
_OFF = {"attention_chunk": 0, "is_rotary_interleaved": False, "cp_world_size": 1, "cp_rank": 0}


def _forked(arguments):
    """vLLM's fork has no defaults, and no chunked attention."""
    return [each.partition("=")[0] for each in arguments if "attention_chunk" not in each]


SCHEMAS = {
    "flash_attn3": {"fwd": _FORWARD, "bwd": _BACKWARD},
    "vllm_flash_attn3": {"fwd": _forked(_FORWARD) + _ONLY_IN_THE_FORK, "bwd": _forked(_BACKWARD)},
}
_libraries = []  # torch forgets the ops of one that is collected


def _run(name, schema, *values):
    """Hand the call to the package's stand-in, which refuses any argument that it does not know."""
    given = {argument.name: value for argument, value in zip(schema.arguments, values, strict=False)}
    for feature, off in _OFF.items():
        assert given.pop(feature, off) == off, feature
    # torch leaves out the last arguments where they equal their defaults.
    defaults = {"window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "sm_margin": 0}
    given = defaults | {key: value for key, value in given.items() if value is not None}
    results = getattr(MODULES["flash_attn_interface"].torch.ops.flash_attn_3, name)(**given)
    return list(results[:2]) if name == "fwd" else []


@cache
def build(name):
    namespace = f"_{name}_cuda_0123abc"
    _libraries.append(library := torch.library.Library(namespace, "DEF"))
    ops = getattr(torch.ops, namespace)
    for op, arguments in SCHEMAS.get(name, {}).items():
        library.define(f"{op}({', '.join(arguments)}) -> Tensor[]")
        library.impl(op, partial(_run, op, getattr(ops, op).default._schema), "CPU")
    module = ModuleType(namespace)
    module._ops = SimpleNamespace(ops=ops)
    return module


class KernelsPackage:
    def __init__(self):
        self.requests, self._loaded = [], []

    def get_kernel(self, repo_id, *, version):
        self.requests.append((repo_id, version))
        name = repo_id.partition("/")[2].replace("-", "_")
        metadata = SimpleNamespace(name=SimpleNamespace(python_name=name))
        self._loaded.append(SimpleNamespace(metadata=metadata, module=build(name)))
        return build(name)

    def get_loaded_kernels(self):
        return list(self._loaded)
