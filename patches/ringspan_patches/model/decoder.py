"""The decoder's forward: whole batches go in and whole outputs come out, but the layers see one shard."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ringspan.comm.agreement import require_agreement
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.nn.data_parallel import SameWeightsGuard
from ringspan.nn.override import Override, swapped
from ringspan.nn.randomness import own_random_stream
from ringspan.options import Options
from ringspan_patches.model import families
from ringspan_patches.model.attention import NAME, LayerNames, RingMask
from ringspan_patches.model.batch import BOUNDARY_KEYS, check_ids, read_batch, tokens_of
from ringspan_patches.model.hooks import warn_of_hooks
from ringspan_patches.model.media import vision
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.support.probe import Findings, probe

_IMPLEMENTATION = "_attn_implementation_internal"  # the public setter would also switch a vision tower
_COMPARED = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cu_seq_lens_q", "labels", "shift_labels")
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")


class ShardedDecoder(Override):
    def __init__(self, decoder: nn.Module, model: nn.Module, transport: Transport, options: Options) -> None:
        super().__init__(decoder)
        self.model, self.transport, self.options = model, transport, options
        self.config = self.module.config
        self.mode: Literal["ring", "plain"] | None = None
        self.guard: SameWeightsGuard | None = None  # around the forward that averages the gradients
        self.after_forward: Callable[[Shard], None] | None = None
        self._had_flash = "flash" in str(self.config._attn_implementation)
        self._findings: Findings | None = None
        self._plain_configs: dict[nn.Module, Any] = {}
        self._outermost: Mapping[str, Any] = {}
        self._held: list[tuple[Shard, Tensor]] | None = None
        if vision.has_vision(model):
            decoder.register_forward_pre_hook(self._keep_tower_in_step, prepend=True, with_kwargs=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.by_name(args, kwargs)
        with self.entered(inputs):
            if self.mode == "plain":
                return self.plain(**inputs)
            as_dict = inputs.pop("return_dict", None)
            shard = self.shard(inputs)
            outputs = self._restore(shard, self.run_local(shard, self.local_inputs(shard, inputs)))
        return outputs if (self.config.return_dict if as_dict is None else as_dict) else outputs.to_tuple()

    @contextmanager
    def entered(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Around any forward that leads here. The outermost one decides on the mode and compares the ranks."""
        with ExitStack() as stack:
            if self.mode is None and _is_decoding(inputs):
                stack.enter_context(self.unsharded())
            elif self.mode is None:
                if self.guard and not self.guard.running and torch.is_grad_enabled():
                    raise UnsupportedError(
                        "Calling a part of the model skips FSDP or DDP, so its gradients would not be averaged. "
                        "Call the model that `parallelize` returned; output_hidden_states=True gives hidden states."
                    )
                self._compare_ranks(inputs)
                stack.enter_context(swapped(self, "mode", "ring"))
                stack.enter_context(swapped(self, "_outermost", inputs))
                configs = (vars(module).get("config") for module in self.module.modules())
                for config in {id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values():
                    stack.enter_context(swapped(config, _IMPLEMENTATION, NAME))
            yield

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """The model as it was, for generation."""
        with swapped(self, "mode", "plain"), ExitStack() as stack:
            for layer, config in self._plain_configs.items():
                stack.enter_context(swapped(layer, "config", config))
            yield

    @contextmanager
    def holding(self) -> Iterator[list[tuple[Shard, Tensor]]]:
        """Put the last hidden states in this list, still sharded, and give the model's head a single token."""
        held: list[tuple[Shard, Tensor]] = []
        with swapped(self, "_held", held):
            yield held

    @torch.compiler.disable
    def shard(self, inputs: Mapping[str, Any]) -> Shard:
        """Read a whole batch, and lay it out over the ring."""
        if inputs.get("output_attentions", self.config.output_attentions):
            raise UnsupportedError("The ring never builds attention weights. Leave output_attentions off.")
        embeddings = self.module.get_input_embeddings()
        if inputs.get("input_ids") is not None and hasattr(embeddings, "num_embeddings"):
            check_ids("input_ids", tokens_of(inputs), embeddings.num_embeddings)
        names = LayerNames({module: name for name, module in self.model.named_modules() if name})
        warn_of_hooks(self.module, names)
        if self._findings is None:
            self._findings = probe(self.module, self.plain, names, inputs)
            # Checkpointing runs these layers again, long after the shared config was switched back.
            for layer in self._findings.attention_layers:
                layer.config = copy.copy(self._plain_configs.setdefault(layer, layer.config))
                layer.config.ringspan_layer = torch.tensor(list(names).index(layer), device="cpu")

        padding = inputs.get("attention_mask")
        if made := _ring_masks(padding):
            padding = made[0].padding
        if self._had_flash and isinstance(padding, Tensor) and padding.ndim == 2 and padding.all():
            padding = None  # flash attention drops such a mask, and then goes by the positions
        # transformers takes a gap in the positions for a new document only when it keeps no cache.
        caching = getattr(self.config, "use_cache", False) if inputs.get("use_cache") is None else inputs["use_cache"]
        checkpointing = getattr(self.module, "gradient_checkpointing", False) and self.module.training
        batch = read_batch(
            inputs, padding, self._findings.default_positions, split_at_gaps=checkpointing or not caching
        )
        families.check_positions(self.module, batch.positions)
        by_positions_alone = len(batch.doc_lengths) > len(batch.spans)
        if by_positions_alone and batch.positions.ndim == 2 and not self._findings.separates_documents:
            raise UnsupportedError(
                f"position_ids mark packed documents, but in one process {type(self.module).__name__} would let them "
                "see each other. Pass cu_seq_lens_q to keep them apart."
            )
        spare = families.needs_highest_position(self.config)
        return Shard(batch, self.transport, self.options, tokens_of(inputs).device, names, spare)

    @torch.compiler.disable
    def local_inputs(self, shard: Shard, inputs: Mapping[str, Any]) -> dict[str, Any]:
        batch, local = shard.batch, {}
        for name, value in inputs.items():
            if name in (*BOUNDARY_KEYS, *_FOR_THE_LOSS, "attention_mask", "position_ids", "cache_position"):
                continue
            if isinstance(value, Tensor) and value.shape[:2] != (batch.rows, batch.length):
                raise UnsupportedError(
                    f"{name} is {list(value.shape)}, not {[batch.rows, batch.length]} like the tokens, "
                    "so ringspan cannot tell how to shard it."
                )
            if name == "inputs_embeds" and self._outermost.get(name) is not None:
                value = shard.with_whole_gradient(value)
            local[name] = shard.take(value) if isinstance(value, Tensor) else value

        local |= vision.local_deepstack(shard, inputs)
        positions = batch.positions.flatten(-2)[..., None, shard.slots].to(shard.device)
        mask: Any = inputs.get("attention_mask")
        if not _ring_masks(mask):  # any mask stops transformers from taking zigzag positions for packing
            mask = positions.new_ones(1, len(shard.slots))
        elif isinstance(mask, dict):
            mask = {kind: replace(made, owner=shard) for kind, made in mask.items()}
        else:
            mask = replace(mask, owner=shard)
        return local | {"position_ids": positions, "attention_mask": mask, "use_cache": False, "return_dict": True}

    def run_local(self, shard: Shard, local_inputs: Mapping[str, Any]) -> Any:
        share = len(shard.slots) / shard.batch.length
        noise = families.whole_row_noise(self.module.get_input_embeddings(), share)
        with shard.running(), own_random_stream(self.transport.rank, shard.device), noise:
            outputs = self.plain(**local_inputs)
        shard.finish()
        if self.after_forward:
            self.after_forward(shard)
        return outputs

    def _keep_tower_in_step(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Ahead of the decoder's other hooks, as with a real image: ZeRO-3 wants one order of modules on all ranks."""
        if self.mode != "ring" or not vision.may_be_awaited(self.model, self.transport.size):
            return None
        inputs = self.by_name(args, kwargs)
        return (), inputs | {"inputs_embeds": vision.keep_tower_in_step(self.model, self._outermost, tokens_of(inputs))}

    @torch.compiler.disable
    def _restore(self, shard: Shard, outputs: Any) -> Any:
        for name, value in outputs.items():
            if name == "last_hidden_state" and self._held is not None:
                self._held.append((shard, value))
                outputs[name] = value[:, :1].detach()
            elif name == "pooler_output":
                outputs[name] = families.pool(self.module, outputs.last_hidden_state)
            else:
                outputs[name] = _whole(shard, name, value)
        return outputs

    @torch.compiler.disable
    def _compare_ranks(self, inputs: Mapping[str, Any]) -> None:
        def comparable(value: Any) -> object:
            return value if isinstance(value, Tensor | int | float | None) else type(value).__name__

        values = {name: comparable(inputs.get(name)) for name in (*_COMPARED, "token_type_ids", "pixel_values")}
        # Switches such as output_hidden_states decide which messages a rank sends.
        given = {name: value for name, value in inputs.items() if value is not None}
        values["their other arguments"] = sorted((name, isinstance(x, bool) and x) for name, x in given.items())
        values["training mode or torch.no_grad"] = self.module.training, torch.is_grad_enabled()
        remedy = "Give every rank of a ring the same whole batch: pick samples by the mesh's dp rank, not the world's."
        # Offloaded weights wait on the CPU, which NCCL cannot reach.
        on_device = (x for x in given.values() if isinstance(x, Tensor) and not x.is_cpu)
        require_agreement(values, self.transport, next(on_device, next(self.model.parameters())).device, remedy)


def _whole(shard: Shard, name: str, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, tuple | list):
        return type(value)(_whole(shard, name, item) for item in value)
    if isinstance(value, Tensor) and name == "router_logits" and value.ndim == 2:
        return shard.restore(value[None]).flatten(0, 1)
    if isinstance(value, Tensor) and value.shape[:2] == (1, len(shard.slots)):
        whole = shard.restore(value)
        if whole.requires_grad and name != "router_logits" and shard.batch.padded:
            whole.register_hook(partial(_refuse_padding, shard.real))
        return whole
    raise UnsupportedError(f"The model returns {name}, which ringspan cannot put back in the row's order.")


def _refuse_padding(real: Tensor, grad: Tensor) -> None:
    """All ranks see the same gradient, so all raise. An overflow in fp16 is no sign of use."""
    if grad[~real].nan_to_num(0, 0, 0).any():
        raise UnsupportedError(
            "The loss depends on outputs at padding positions, which ringspan does not compute. Leave them out of "
            "the loss, check that config.pad_token_id is the batch's padding, or pass rows without padding."
        )


def _ring_masks(mask: Any) -> list[RingMask]:
    """The masks that a model around the decoder has already made from the whole batch."""
    masks = list(mask.values()) if isinstance(mask, dict) else [mask]
    return masks if all(isinstance(made, RingMask) for made in masks) else []


def _is_decoding(inputs: Mapping[str, Any]) -> bool:
    """A K/V cache holds whole rows, so a call that wants one runs unsharded on each rank."""
    has_cache = inputs.get("cache") is not None or inputs.get("past_key_values") is not None
    if has_cache and torch.is_grad_enabled():
        raise UnsupportedError("A K/V cache cannot be sharded. Train without one, and decode under torch.no_grad().")
    return has_cache or (inputs.get("use_cache") is True and not torch.is_grad_enabled())
