"""Moving a test's inputs to the run's device."""

import torch
from torch.utils._pytree import tree_map_only

from tests.support import devices


def on_device(tree):
    return tree_map_only(torch.Tensor, lambda x: x.to(devices.current()), tree)
