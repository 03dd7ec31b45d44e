"""What the tests on a device share: moving inputs there, comparing results, and counting the host's waits."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from tests import simulated
from tests.support import devices
from tests.support.models import assert_same, worst_error


def on_device(tree):
    return tree_map_only(torch.Tensor, lambda x: x.to(devices.current()), tree)


def on_host(tree):
    return tree_map_only(torch.Tensor, lambda x: x.to("cpu", torch.float32 if x.is_floating_point() else None), tree)


def assert_as_exact(result, plain, exact):
    """Rounding costs the ring at most three times what it costs the `plain` model in the same precision."""
    assert_same(on_host(result), exact, max(3 * worst_error(on_host(plain), exact), 2e-5))


class Waits(NamedTuple):
    """Those that leave the device idle."""

    places: list[str]
    in_the_layers: list[str]  # those of them that come after the first attention kernel

    @classmethod
    def of(cls, log):
        """A wait for an event that has a layer's backward queued behind it is none of them."""
        first_layer = next((number for number, name in enumerate(log.launches) if "attention" in name), 0)

        def is_early(wait):
            return any(name.endswith("backward") for name in log.launches[wait.awaited : wait.launched])

        waits = [wait for wait in log.waits if not is_early(wait)]
        return cls(list(map(str, waits)), [str(wait) for wait in waits if wait.launched > first_layer])

    @property
    def ours(self):
        """Without those in transformers' own code, and in the backward of that."""
        return [
            place for place in self.places if not any(each in place for each in (" at transformers/", " at autograd"))
        ]


def waits_of(step):
    """After one more call: a model's first step probes it, and in its second DDP sorts its buckets."""
    step()
    with simulated.watch() as log:
        step()
    return Waits.of(log)
