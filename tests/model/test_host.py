"""What the host does before the layers."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ringspan import RingError
from tests.support.models import on_ring, plain_batch, tiny_model

READS = {
    torch.Tensor.item,
    torch.Tensor.tolist,
    torch.Tensor.cpu,
    torch.Tensor.__bool__,
    torch.Tensor.__int__,
    torch.Tensor.nonzero,
}


class Reads(TorchFunctionMode):
    """Follows all that is computed from some tensors, as if those were on a GPU, and notes where the host reads it."""

    def __init__(self, tensors):
        super().__init__()
        self.on_device, self.log = {id(x): x for x in tensors}, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if any(id(x) in self.on_device for x in torch.utils._pytree.tree_leaves(args)):
            if function in READS:
                self.log.append("read")
            else:
                self.on_device |= {id(x): x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)}
        return result


@pytest.mark.parametrize("on_the_host", [{}, {"position_ids": torch.arange(40)[None] % 17}])
def test_the_host_reads_nothing_from_the_device_until_the_last_layer_is_done(on_the_host):
    def reads(model):
        batch = plain_batch(1, 40)
        model(**batch)  # the first call also probes the model
        with Reads(batch.values()) as mode:
            model.model.norm.register_forward_hook(lambda *_: mode.log.append("layers done"))
            model(**batch, **on_the_host)
        return mode.log

    with pytest.warns(UserWarning, match="forward hook"):
        for log in on_ring(tiny_model(), 2, reads):
            assert log[log.count("layers done") - 1] == "layers done" and "read" in log


@pytest.mark.parametrize("name", ["input_ids", "labels"])
def test_one_differing_token_is_an_error_on_every_rank(name):
    def differing(model):
        batch = {key: value.clone() for key, value in plain_batch(1, 3000).items()}
        batch[name][0, 2077] += 100000 * model._ringspan.transport.rank  # outside the vocabulary too
        with pytest.raises(RingError, match=f"differ in {name}"):
            model(**batch)
        return True

    assert all(on_ring(tiny_model(), 2, differing))
