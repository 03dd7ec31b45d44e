"""What ringspan keeps beside such a module between its calls."""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import nn

from ringspan.comm.transport import Transport
from ringspan.modules.layouts import Layouts
from ringspan.options import Options
from ringspan.sharded import Form
from ringspan_patches.model.on_ring import OnRing

_MOST_FORWARDS = 1024  # whose backward may still be to come


@dataclass(eq=False)
class ModuleStep:
    """One outermost forward. A checkpoint's recompute runs under the same record, and so makes the same choices."""

    shards: bool
    hooked: set[nn.Module]  # on any rank
    largest: Form | None = None  # of the sharded results of the entries
    choices: dict[object, bool] = field(default_factory=dict)  # for a family's interceptors
    nodes: range = range(0)  # the numbers of the autograd nodes that it has made


class ModuleOnRing(OnRing):
    def __init__(
        self,
        root: nn.Module,
        blocks: list[nn.Module],
        transport: Transport,
        options: Options,
        replicas: Transport | None,
    ) -> None:
        super().__init__(root, transport, options, replicas)
        self.blocks, self.layouts = blocks, Layouts(root, transport, options)
        self.recent_steps: deque[ModuleStep] = deque(maxlen=_MOST_FORWARDS)

    def step_being_recomputed(self) -> ModuleStep | None:
        """In a backward: the step that made the node which is running, and so has asked for the recompute."""
        if (node := torch._C._current_autograd_node()) is None:
            return None
        number = node._sequence_nr()
        return next((step for step in reversed(self.recent_steps) if number in step.nodes), None)
