"""A rank's share of a step's arithmetic and of its saved activations."""

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from ringspan.sharded import ShardedTensor
from tests.support.models import on_ring

_CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *rest, **_: (
        sdpa_flop_count(q, k, v) // (2 if rest[1:2] == (True,) else 1)
    ),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda grad, q, k, v, *rest, **_: (
        sdpa_backward_flop_count(grad, q, k, v) // (2 if rest[3] else 1)
    ),
}


def costs(model, loss):
    """The FLOPs of a step, and the bytes that its backward keeps, without the weights."""
    saved, weights = {}, {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def note(x):
        storage = (x._part if isinstance(x, ShardedTensor) else x).untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return x

    counter = FlopCounterMode(display=False, custom_mapping=_CPU_ATTENTION)
    counter.mod_tracker = NoTracker()
    with counter:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            value = loss(model)
        value.backward()
    return counter.get_total_flops(), sum(saved.values())


class NoTracker:
    """torch's own hooks every module of the process, and so those of the other ranks too."""

    parents = ("Global",)

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


def shares(model, loss, cp):
    """The busiest rank's FLOPs and activations over one process's, times cp."""
    ranks, whole = on_ring(model, cp, lambda own: costs(own, loss)), costs(model, loss)
    return [cp * max(each) / alone for each, alone in zip(zip(*ranks, strict=True), whole, strict=True)]
