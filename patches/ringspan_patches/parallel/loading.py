"""Giving values to a model that was sharded on the meta device, so that no rank ever holds all of it."""

import json
import math
import warnings
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ringspan.comm.failures import fail_on_all_ranks, gather_objects
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan.nn.randomness import seeded, undoing_draws
from ringspan.nn.weights import holders, keeping_ties, local_part, whole_tensor
from ringspan_patches.model.locate import transformers_model
from ringspan_patches.parallel.adapters import is_lora, is_module_to_save, plain_places, without_adapters
from ringspan_patches.parallel.converting import WholeConversions


def check_fillable(wrapped: nn.Module) -> None:
    """For a model that has weights on the meta device."""
    places = plain_places(model := transformers_model(wrapped))
    is_known = hasattr(model, "initialize_weights")
    has_other_adapter = any(type(place.module).__module__.startswith("peft.") for place in places)
    weights = set(wrapped.parameters())
    if not is_known or has_other_adapter or weights != set(model.parameters()) or not all(x.is_meta for x in weights):
        raise UnsupportedError(
            "Only a transformers model, plain or with new LoRA adapters, can be filled, and all of its weights must "
            "be on meta."
        )
    if any(config.inference_mode for config in getattr(model, "peft_config", {}).values()):
        raise UnsupportedError(
            "An adapter that was loaded onto the meta device has lost its values, and would be drawn anew. "
            "Load the model on the CPU, or resume with ringspan.training.Checkpoints."
        )


def materialize(wrapped: nn.Module, blank: Any, source: str | Path | None, device: torch.device) -> None:
    """Load a model from `source`, or else draw it at random. `blank` is a whole, unsharded copy on meta."""
    model, blank = transformers_model(wrapped), transformers_model(blank)
    seed = gather_objects(int(torch.randint(2**62, (), device="cpu")))[0]
    with keeping_ties(model):
        model.to_empty(device=device)
    with without_adapters(model), without_adapters(blank):
        _fill(model, blank, source, seed, device)
    with fail_on_all_ranks(UnsupportedError), torch.no_grad():
        _fill_adapters(model, blank, seed, device)


def _fill(model: nn.Module, blank: Any, source: str | Path | None, seed: int, device: torch.device) -> None:
    wanted: dict[str, Tensor] = dict(model.named_buffers())
    if source is None:
        wanted |= dict(model.named_parameters())
    else:  # buffers that no file holds, such as RoPE's frequencies, are still computed
        wanted = {name: wanted[name] for name in wanted.keys() - model.state_dict().keys()}
        with fail_on_all_ranks(ValueError, f"Cannot load the weights from {source}. "):
            _load(model, blank, str(source), device)
            load_generation_config(model, str(source))
    with fail_on_all_ranks(UnsupportedError), undoing_draws(device):
        _initialize(wanted, blank, seed, device)


def _initialize(wanted: dict[str, Tensor], blank: Any, seed: int, device: torch.device) -> None:
    """The model's own initialization, one whole layer at a time. Each has its own seed, so the mesh has no say."""
    layers = [list(module.modules()) for module in blank.modules() if isinstance(module, GradientCheckpointingLayer)]
    in_layers = {module for layer in layers for module in layer}
    rest = [module for module in blank.modules() if module not in in_layers]
    prefixes = {module: f"{name}." if name else "" for name, module in blank.named_modules()}

    def tensors(module: nn.Module) -> dict[str, Tensor]:
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        return {prefixes[module] + name: x.detach() for name, x in own}

    for index, unit in enumerate([rest, *layers]):
        if not (unit := [module for module in unit if tensors(module)]):
            continue
        if not any(wanted.keys() & tensors(module).keys() for module in unit):
            continue
        for module in unit:
            for whole in tensors(module.to_empty(device=device, recurse=False)).values():
                whole.fill_(torch.nan if whole.is_floating_point() else 0)
        for module in (*rest, *(layers[index - 1] if index else ())):  # a module may also set its children's weights
            module._is_hf_initialized = False
        torch.manual_seed(seed + index)
        blank.initialize_weights()
        for module in unit:
            for name, whole in tensors(module).items():
                if name in wanted:
                    _keep_shard(name, whole, wanted[name])
            module.to_empty(device="meta", recurse=False)


def _fill_adapters(model: Any, blank: Any, seed: int, device: torch.device) -> None:
    """As PEFT would have done on the loaded model, one module at a time."""
    on_this_stage = dict(model.named_modules())
    for index, (name, twin) in enumerate(list(blank.named_modules()), 1):
        if (module := on_this_stage.get(name)) is None:
            continue
        if is_module_to_save(module):
            for part, value in _tensors(module.original_module).items():
                for copy in module.modules_to_save.values():
                    _keep_shard(f"{name}.{part}", whole_tensor(value), _tensors(copy)[part])
        elif is_lora(module):
            with seeded(seed - index, device), torch.device("cpu"):
                _draw_lora(name, module, twin, model.peft_config, device)


def _draw_lora(name: str, layer: Any, twin: Any, configs: dict[str, Any], device: torch.device) -> None:
    """`twin` is the blank copy of `layer`. To start, DoRA reads the plain weight, and PiSSA also changes it."""
    base, own = layer.get_base_layer(), {adapter: configs[adapter] for adapter in layer.r}
    reads = any(config.use_dora or config.init_lora_weights not in (True, False, "gaussian") for config in own.values())
    plain = {
        part: nn.Parameter(whole_tensor(x) if reads else torch.zeros((), dtype=x.dtype, device=device).expand(x.shape))
        for part, x in base.named_parameters(recurse=False)
    }
    with swapped(twin.get_base_layer(), "_parameters", base._parameters | plain):
        for adapter, config in own.items():
            twin.update_layer(adapter, layer.r[adapter], layer.lora_alpha[adapter], config=config)
        drawn = _tensors(twin)
    for part, target in _tensors(layer).items():
        if not part.startswith("base_layer.") or (reads and part.removeprefix("base_layer.") in plain):
            _keep_shard(f"{name}.{part}", drawn[part], target)
    twin.to_empty(device="meta")


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: x.detach() for name, x in (*module.named_parameters(), *module.named_buffers())}


def _keep_shard(name: str, whole: Tensor, target: Tensor) -> None:
    if whole.isnan().any():
        raise UnsupportedError(f"The model's _init_weights does not set {name}. Build it on the CPU, not on meta.")
    _copy_shard(whole, target)


def _copy_shard(whole: Tensor, target: Tensor) -> None:
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    local_part(target).copy_(local_part(whole))


def _load(model: Any, blank: Any, source: str, device: torch.device) -> None:
    """transformers renames and fuses what its files hold, and reads only each DTensor's own slice."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    places, names = holders(model), {module: name for name, module in model.named_modules()}
    transforms, targets = get_model_conversion_mapping(blank), model.state_dict()
    config = LoadStateDictConfig(device_map={"": device}, weight_mapping=transforms)
    unloaded = {weight: _whole_experts(weight) if _cuts_through_experts(weight) else weight for weight in places}
    for weight, users in places.items():
        for module, name in users:
            setattr(module, name, unloaded[weight])
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(file, "pt")) for file in _weight_files(source)]
        slices = {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118
        conversions = WholeConversions(model, slices, transforms)
        report, _ = convert_and_load_state_dict_in_model(model, conversions.for_the_loader, config)
        converted = _keep_shards(conversions, targets)
    for name, found, expected in sorted(report.mismatched_keys):
        raise ValueError(f"A shard of {name} is {list(found)} there, but {list(expected)} in the model.")
    missing = set(report.missing_keys) - converted
    for weight, users in places.items():  # the loader made new parameters, but FSDP and the ties know the old ones
        for module, name in users:
            if (loaded := getattr(module, name)) is not unloaded[weight]:
                if _cuts_through_experts(weight):
                    loaded = _own_shard(loaded, weight)
                local_part(weight).copy_(local_part(loaded))
            setattr(module, name, weight)
        aliases = {f"{names[user]}.{alias}".lstrip(".") for user, alias in users}
        if aliases - missing or not local_part(weight).numel():  # a rank may hold none of a layer's experts
            missing -= aliases
    if missing:
        raise ValueError(f"They lack {min(missing)}, and {len(missing) - 1} more. Check that the config is theirs.")


def _keep_shards(conversions: WholeConversions, targets: dict[str, Tensor]) -> set[str]:
    """Returns the names of those that it has filled."""
    filled = set()
    for name, whole in conversions:
        if whole.shape != targets[name].shape:
            raise ValueError(f"{name} is {list(whole.shape)} there, but {list(targets[name].shape)} in the model.")
        _copy_shard(whole, targets[name])
        filled.add(name)
    return filled


def _cuts_through_experts(weight: Tensor) -> bool:
    """Files may hold each expert's matrices apart. The loader joins those rightly only for whole experts."""
    if not isinstance(weight, DTensor) or "expert" not in (weight.device_mesh.mesh_dim_names or ()):
        return False
    return weight.placements[-1].is_shard() and len(weight) % math.prod(weight.device_mesh.shape[-2:]) > 0


def _whole_experts(weight: Any) -> nn.Parameter:
    """Tells the loader to read all of this rank's experts."""
    mesh = weight.device_mesh
    placements = [*[Replicate()] * (mesh.ndim - 1), weight.placements[-1]]
    blank = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    return nn.Parameter(distribute_tensor(blank, mesh, placements, src_data_rank=None), weight.requires_grad)


def _own_shard(experts: Tensor, weight: Any) -> Tensor:
    mesh, axis = weight.device_mesh["shard"], weight.placements[-2].dim
    return distribute_tensor(local_part(experts), mesh, [Shard(axis)], src_data_rank=None)


def load_generation_config(model: Any, source: str) -> None:
    """As `from_pretrained` does. What the user has set on the empty model's generation config still holds."""
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if not model.can_generate() or not cached_file(source, GENERATION_CONFIG_NAME, **lenient):
        return
    try:
        loaded = GenerationConfig.from_pretrained(source)
        for name, value in _set_by_the_user(model).items():
            setattr(loaded, name, value)
        with TemporaryDirectory() as folder:
            loaded.save_pretrained(folder)  # one that transformers will not save would fail the export, after the run
    except (OSError, ValueError) as error:
        warnings.warn(f"The source's generation config is left out. {error}", stacklevel=1)
    else:
        model.generation_config = loaded


def _set_by_the_user(model: Any) -> dict[str, Any]:
    untouched = vars(type(model.generation_config).from_model_config(model.config))
    public = {name: value for name, value in vars(model.generation_config).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if value != untouched.get(name)}


def _weight_files(source: str) -> list[str]:
    def find(name: str) -> str | None:
        return cached_file(source, name, _raise_exceptions_for_missing_entries=False)

    if single := find(SAFE_WEIGHTS_NAME):
        return [single]
    if not (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        raise ValueError(f"It has no {SAFE_WEIGHTS_NAME} or {SAFE_WEIGHTS_INDEX_NAME}; pickled weights are not read.")
    parts = set(json.loads(Path(index).read_bytes())["weight_map"].values())
    return [cached_file(source, part) for part in sorted(parts)]
