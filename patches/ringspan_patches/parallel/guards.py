"""Refusing what would get round the averaging of gradients, once the weights are spread over the mesh."""

from typing import Any, NoReturn

import torch
from torch import nn

from ringspan.errors import UnsupportedError
from ringspan.nn.gathering import gathers
from ringspan.nn.intercept import Method
from ringspan_patches.model.step import Step
from ringspan_patches.model.survey import Survey


class AveragingGuard:
    """Intercepts the forward that FSDP or DDP acts around, and checks each step against it."""

    def __init__(self, survey: Survey) -> None:
        self._averaged = set(survey.trainable)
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

    def check(self, step: Step) -> None:
        if not torch.is_grad_enabled():
            return
        for module, name in step.survey.trainable:
            if (module, name) not in self._averaged:
                raise UnsupportedError(
                    f"{step.survey.names[module]}.{name} became trainable after `parallelize`, so its gradient would "
                    "not be averaged. Add adapters, replace modules and unfreeze weights first."
                )
        if not self._depth:
            raise UnsupportedError(
                "Calling a part of the model skips FSDP or DDP, so its gradients would not be averaged. "
                "Call the model that `parallelize` returned; output_hidden_states=True gives hidden states."
            )


def refuse_resizing(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("The weights are already spread over the mesh. Resize before `parallelize`.")
