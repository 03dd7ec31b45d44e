"""Refusing what would get round the averaging of gradients, once the weights are spread over the mesh."""

from typing import Any, NoReturn

import torch
from torch import nn

from ringspan.errors import UnsupportedError
from ringspan.nn.gathering import gathers
from ringspan.nn.intercept import Method
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import OnRing
from ringspan_patches.model.survey import Survey
from ringspan_patches.parallel.parts import PartCalls


class AveragingGuard(Feature):
    """Intercepts the forward that FSDP or DDP acts around, and checks each step against it."""

    def __init__(self, ring: OnRing) -> None:
        self._ring = ring
        self._averaged = set(Survey(ring.root, ring.root).trainable)
        self._depth = 0

    def __call__(self, root: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        except ValueError:
            # A caller may skip a refused batch. FSDP would leave its gathered weights in the model, and
            # `model.zero_grad()` would then miss the real ones' gradients.
            for hook in filter(gathers, list(root._forward_hooks.values())):
                hook(root, args, None)
            raise
        finally:
            self._depth -= 1

    def check(self, survey: Survey) -> None:
        if not torch.is_grad_enabled():
            return
        for module, name in survey.trainable:
            if (module, name) not in self._averaged:
                raise UnsupportedError(
                    f"{survey.names[module]}.{name} became trainable after `parallelize`, so its gradient would "
                    "not be averaged. Add adapters, replace modules and unfreeze weights first."
                )
        parts = self._ring.find(PartCalls)
        if not self._depth and (parts is None or parts.running is None):
            remedy = "Call the module itself, and not its `forward`." if parts else "Call the pipeline's `step`."
            raise UnsupportedError(f"This call skips FSDP or DDP, so its gradients would not be averaged. {remedy}")


def refuse_resizing(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("The weights are already spread over the mesh. Resize before `parallelize`.")
