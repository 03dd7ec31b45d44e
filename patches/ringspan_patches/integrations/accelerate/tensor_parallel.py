"""accelerate's tp_size beside cp_size. accelerate splits no model itself, so the model's own `tp_plan` is applied."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from ringspan.errors import UnsupportedError
from ringspan_patches.integrations.accelerate.replicas import current_ring
from ringspan_patches.integrations.patching import Function


def split_by_the_models_plan(plain: Function, accelerator: Any, *objects: Any) -> Any:
    if current_ring() is None or not accelerator.is_fsdp2:
        return plain(accelerator, *objects)
    from torch.distributed.tensor import DTensor

    for model in objects:
        if isinstance(model, nn.Module) and not any(isinstance(weight, DTensor) for weight in model.parameters()):
            names = {weight: name for name, weight in model.named_parameters()}
            _split(model, accelerator)
            new = {old: model.get_parameter(name) for old, name in names.items()}
            for group in (g for each in objects if isinstance(each, Optimizer) for g in each.param_groups):
                group["params"] = [new.get(weight, weight) for weight in group["params"]]
    return objects


def _split(wrapped: nn.Module, accelerator: Any) -> None:
    from ringspan_patches.model.locate import transformers_model
    from ringspan_patches.parallel.tensor_parallel import apply_plan, read_plan

    if accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        raise UnsupportedError("tp_size needs the weights on every rank. Set cpu_ram_efficient_loading to false.")
    model, mesh = transformers_model(wrapped), accelerator.torch_device_mesh["tp"]
    apply_plan(model._ringspan, read_plan(model, mesh.size()), mesh)
