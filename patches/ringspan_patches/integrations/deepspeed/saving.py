"""`save_pretrained` under ZeRO-3. transformers' own would write each partitioned weight as an empty tensor."""

import inspect
import weakref
from typing import Any

from torch import nn

from ringspan.nn.intercept import Method, intercept


def gather_weights_for_saving(engine: Any) -> None:
    from transformers import PreTrainedModel

    # PEFT's wrappers save only adapters, which a script may do on one rank alone.
    if engine.zero_optimization_partition_weights() and isinstance(engine.module, PreTrainedModel):
        intercept(engine.module, _SaveGathered(engine), "save_pretrained")


class _SaveGathered:
    def __init__(self, engine: Any) -> None:
        self.engine = weakref.ref(engine)  # it holds the model

    def __call__(self, model: nn.Module, save: Method, /, *args: Any, **kwargs: Any) -> Any:
        call, engine = inspect.signature(save).bind(*args, **kwargs), self.engine()
        if engine and engine.module is model and call.arguments.get("state_dict") is None and _lacks_weights(model):
            call.arguments["state_dict"] = engine._zero3_consolidated_16bit_state_dict()  # in the weights' own dtype
            if call.arguments["state_dict"] is None:  # only rank 0 gets it
                return None
        return save(*call.args, **call.kwargs)


def _lacks_weights(model: nn.Module) -> bool:
    """Whether saving would write ZeRO-3's partitioned weights. Gathered weights and PEFT adapters are fine."""
    is_partitioned = any(weight.numel() < getattr(weight, "ds_numel", 0) for weight in model.parameters())
    return is_partitioned and not getattr(model, "_hf_peft_config_loaded", False)
