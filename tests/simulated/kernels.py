"""Kernels that only a GPU has. Their bodies are in Python, and each call is one launch."""

import ctypes
import sys
import warnings
from collections import defaultdict
from functools import wraps
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated import library
from tests.support import dense_stand_in, flash_stand_in, flex_stand_in

_aten = torch.library.Library("aten", "IMPL")


def kernel(name, body):
    """`body`, which works on CPU tensors, as a kernel for the device's. It has no backward.

    Like a real one, it reads raw memory: no dispatch mode sees inside it, and it refuses tensors that have none.
    """

    @wraps(body)
    def launch(*args, **kwargs):
        operands = _tensors((args, kwargs))
        device = operands[0].device
        if not (device.type == "cuda" and all(x.device == device for x in operands if x.ndim)):
            raise RuntimeError(f"{name} needs all its tensors on one GPU.")
        with _disable_current_modes(), torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            views = {id(x): _on(torch.device("cpu"), x) for x in operands}
            versions = {key: view._version for key, view in views.items() if not view.is_inference()}
            args, kwargs = tree_map_only(torch.Tensor, lambda x: views[id(x)], (args, kwargs))
            results = tree_map_only(torch.Tensor, lambda x: _new_on(device, x), body(*args, **kwargs))
        written = [x for x in operands if id(x) in versions and views[id(x)]._version > versions[id(x)]]
        pointers = [x._cdata for x in (*operands, *written, *_tensors(results))]
        array = (ctypes.c_void_p * len(pointers))(*pointers)
        library.native.launch_kernel(name.encode(), array, len(pointers), len(operands))
        return results

    return launch


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on(device, tensor):
    """The same bytes, seen from `device`."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def _new_on(device, result):
    """A copy that is no launch of its own."""
    moved = torch.empty_like(result, device=device)
    _on(torch.device("cpu"), moved).copy_(result)
    return moved


def _fused_merge():
    """In place of the Triton merge, which tests/kernels runs in Triton's interpreter."""

    def consecutive(total, shares, result, lse, tokens):
        from ringspan.kernels.merge import plain_merge

        plain_merge(total if total is result or total is None else total.clone(), shares, result, lse)

    def scattered(total, share, lse):
        consecutive(total, [share], total, lse, None)

    return SimpleNamespace(merge_consecutive=kernel("merge", consecutive), merge_scattered=kernel("merge", scattered))


def _listed_programs():
    """In place of the Triton programs of the sparse kernel, likewise. Each is called as `program[grid](...)`."""

    def gathered(direction, *operands, selected, scale, joined):
        from ringspan.kernels.base import Scoring
        from ringspan.kernels.sparse import GatheredKernel

        scoring = Scoring(scale, selected=selected, keys_begin_with_values=bool(joined))
        return getattr(GatheredKernel(), direction)(None, *operands, scoring)

    def fill(outputs, results):
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)

    def forward(q, k, v, selected, lengths, out, lse, width, scale, *, V_IN_Q, **tuning):
        fill((out, lse), gathered("forward", q, k, v, selected=selected, scale=scale, joined=V_IN_Q))

    def backward(q, k, v, selected, lengths, grad, out, lse, dq, dk, dv, width, scale, *, V_IN_Q, **tuning):
        fill((dq, dk, dv), gathered("backward", grad, q, k, v, out, lse, selected=selected, scale=scale, joined=V_IN_Q))

    return SimpleNamespace(
        forward=defaultdict(lambda: kernel("listed_attention_forward", forward)),
        backward=defaultdict(lambda: kernel("listed_attention_backward", backward)),
    )


def _histc(x, bins=100, min=0, max=0):
    """CUDA's takes integers too."""
    return torch.histc(x.double(), bins, min, max).to(x.dtype)


def install():
    for name, body in (flash_stand_in.ATEN_OPS | dense_stand_in.ATEN_OPS).items():
        _aten.impl(name, kernel(name, body), "CUDA")
    _aten.impl("record_stream", lambda x, stream: library.native.record_stream_of(x._cdata, stream.stream_id), "CUDA")
    _aten.impl("_grouped_mm", kernel("_grouped_mm", torch._grouped_mm), "CUDA")  # torch's fallback would read `offs`
    with warnings.catch_warnings(action="ignore"):  # of overriding the native one
        _aten.impl("histc", kernel("histc", _histc), "CUDA")
    sys.modules["ringspan.kernels.fused_merge"] = _fused_merge()
    sys.modules["ringspan.kernels.listed_programs"] = _listed_programs()
    sys.modules["ringspan.kernels.flex_compiled"] = flex_stand_in
