"""Finding a model's decoder, and putting the ring into it."""

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.nn.override import Override
from ringspan.options import Options
from ringspan_patches.model import families
from ringspan_patches.model.decoder import ShardedDecoder
from ringspan_patches.model.head.forward import ShardedHead
from ringspan_patches.model.memory import save_memory


def attach(wrapped: nn.Module, transport: Transport, options: Options) -> ShardedHead:
    """Shard the model's tokens over `transport`, in place. Averaging its gradients is up to the caller."""
    model = transformers_model(wrapped)
    if "_ringspan" in vars(model):
        raise ValueError("This model is already on a ring. Parallelize it once.")
    for adapter in (each for module in wrapped.modules() for each in getattr(module, "peft_config", {}).values()):
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise UnsupportedError(
                "PEFT's prompt learning and activated LoRA go by places in the row, which sharding changes. Use LoRA."
            )
    if transport.size % options.head_parallel:
        raise ValueError(f"head_parallel={options.head_parallel} must divide cp={transport.size}.")
    path = path_to_decoder(model)
    families.check_config(path[-1].config)

    save_memory(path[-1], options)
    decoder = ShardedDecoder(path[-1], model, transport, options)
    head = model.get_output_embeddings()
    trunk = [module for module in path[1:] if head not in module.modules()]
    for module in path[1:-1]:
        _Entrance(module, decoder)
    if model.can_generate():
        _Generate(model, decoder)
    vars(model)["_ringspan"] = sharded = ShardedHead(model, trunk, decoder)
    return sharded


def transformers_model(wrapped: nn.Module) -> Any:
    """The model inside wrappers such as PEFT's. One that reads text goes before, say, an image encoder beside it."""
    if not (models := _outermost(wrapped)):
        raise ValueError(
            f"{type(wrapped).__name__} is not a transformers model. For other models, call ringspan.ring_attention."
        )
    return next(filter(_reads_text, models), models[0])


def separate_models(wrapped: nn.Module) -> list[nn.Module]:
    """The parts of a module that each hold one text model, such as a teacher and a student; or else the module."""
    if sum(map(_reads_text, _outermost(wrapped))) < 2:
        return [wrapped]
    holders = (child for child in wrapped.children() if any(map(_reads_text, _outermost(child))))
    return [part for holder in holders for part in separate_models(holder)]


def _outermost(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    children = module.children() if isinstance(module, nn.Module) else ()
    return list(dict.fromkeys(model for child in children for model in _outermost(child)))


def _reads_text(model: Any) -> bool:
    return model.main_input_name == "input_ids"


def path_to_decoder(model: Any) -> list[Any]:
    """The transformers models from `model` down to the innermost one that embeds the text."""
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        embeddings = None
    path = [
        module for module in model.modules() if isinstance(module, PreTrainedModel) and embeddings in module.modules()
    ]
    if not path:
        raise UnsupportedError(f"{type(model).__name__} has no single embedding of text tokens to shard.")
    return path


class _Entrance(Override):
    """A model around the decoder, which callers may use directly and which may make the masks."""

    def __init__(self, module: nn.Module, decoder: ShardedDecoder) -> None:
        super().__init__(module)
        self.decoder = decoder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.decoder.entered(self.by_name(args, kwargs)):
            return self.plain(*args, **kwargs)


class _Generate(Override):
    def __init__(self, model: nn.Module, decoder: ShardedDecoder) -> None:
        super().__init__(model, "generate")
        self.decoder = decoder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, FSDPModule) for module in self.module.modules()):
            kwargs.setdefault("synced_gpus", True)  # a rank that is done must go on serving its weights
        with self.decoder.unsharded():
            return self.plain(*args, **kwargs)
