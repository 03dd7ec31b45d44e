"""Reading a model's own `tp_plan`, and carrying it out with torch's DTensor styles."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from ringspan import remedies
from ringspan.comm.agreement import require_agreement
from ringspan.comm.collectives import entering_the_shard, leaving_the_shard
from ringspan.comm.host_link import gather_on_host
from ringspan.comm.mesh import device_of
from ringspan.comm.transport import GroupTransport
from ringspan.errors import UnsupportedError
from ringspan.nn.awaiting import await_transfers
from ringspan.nn.intercept import Method, intercept, swapped
from ringspan.nn.weights import holders, keeping_ties
from ringspan.sharded import Form, ShardedTensor, all_plain, unwrap, wrap
from ringspan_patches.model.call import Call
from ringspan_patches.model.family import find_kind
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.parallel.adapters import NamedModule, plain_places
from ringspan_patches.parallel.split_lora import (
    DORA,
    DORA_COLWISE,
    DROPOUT,
    DropoutOnSplitFeatures,
    SplitDora,
    styles_of_adapter,
)

_SPLITS: dict[str | None, tuple[type[nn.Module], Callable[[], ParallelStyle]]] = {
    "colwise": (nn.Linear, ColwiseParallel),
    "rowwise": (nn.Linear, RowwiseParallel),
    "colwise_gather_output": (nn.Linear, partial(ColwiseParallel, output_layouts=Replicate())),
    "rowwise_split_input": (nn.Linear, partial(RowwiseParallel, input_layouts=Replicate())),
    "embedding_rowwise": (nn.Embedding, partial(RowwiseParallel, input_layouts=Replicate())),
}
_SHARED_WEIGHTS, _SHARED_KEY = "replicated_with_grad_allreduce", "mla_kv_a_proj"
_BEFORE_THE_HEADS = ("q_a_proj", "q_a_layernorm", "kv_a_layernorm")  # in latent attention
_HEADS = {"q_proj": "attention heads", "k_proj": "key/value heads", "v_proj": "key/value heads"}


def read_plan(model: Any, size: int) -> dict[nn.Module, str]:
    """The style of each module that tensor parallelism changes. It refuses what cannot be split `size` ways."""
    rules = model.tp_plan or {}
    if not {"colwise", "rowwise", "rowwise_split_input"} & set(rules.values()):
        raise UnsupportedError(
            f"{type(model).__name__} has no tp_plan for its layers. Use {remedies.tp()}=1, or set model.tp_plan."
        )
    for rule, style in rules.items():
        if style not in (*_SPLITS, _SHARED_WEIGHTS, _SHARED_KEY, "replicate"):
            raise UnsupportedError(
                f"The tp_plan gives {rule} the style {style!r}, which ringspan lacks. Use {remedies.tp()}=1."
            )
    places, plan = list(plain_places(model)), {}
    for place in places:
        if found := rules.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", place.name)):
            _check_split(place.name, place.module, found, place.parent, size)
            if found != "embedding_rowwise" or not _needs_whole_table(place):
                plan[place.module] = found
    # A rule for attention's `o_proj` may also match that of a recurrent layer, whose features are not split.
    split_blocks = dict.fromkeys(place.parent for place in places if plan.get(place.module) == "colwise")
    for place in places:
        is_unsplit_row = plan.get(place.module) == "rowwise" and place.parent not in split_blocks
        if is_unsplit_row and any(isinstance(child, nn.Conv1d) for child in place.parent.children()):
            plan[place.module] = "replicate"
    for block in split_blocks:
        _check_complete(next(place.name for place in places if place.module is block), block, plan)
    for users in holders(model).values():
        # Tied weights can be split only where all of their users cut them along the vocabulary.
        if len(users) > 1 and {plan.get(user) for user, _ in users} - {"embedding_rowwise", "colwise_gather_output"}:
            for user, _ in users:
                plan.pop(user, None)
    for place in places:
        if place.adapter is not None and place.module in plan:
            _plan_adapter(place, plan)
    return plan


def _needs_whole_table(embedding: NamedModule) -> bool:
    """Inside a split embedding each rank has partial sums, which a norm there could not take. DoRA reads the table."""
    return bool(list(embedding.module.children()) or (embedding.adapter and embedding.adapter.lora_variant))


def _plan_adapter(place: NamedModule, plan: dict[nn.Module, str]) -> None:
    style = plan[place.module]
    if style == _SHARED_KEY:  # the key includes the adapter's term
        plan[place.adapter] = plan.pop(place.module)
    elif style == _SHARED_WEIGHTS:
        plan |= {part: style for part in place.adapter.modules() if part._parameters}
    elif style in _SPLITS and style != "embedding_rowwise":
        plan |= styles_of_adapter(place, style)


def _check_split(name: str, module: Any, style: str, parent: Any, size: int) -> None:
    if style in _SPLITS and not issubclass(type(module), kind := _SPLITS[style][0]):
        raise UnsupportedError(
            f"{name} is a {type(module).__module__}.{type(module).__name__}, but tensor parallelism splits only "
            f"torch's {kind.__name__}. With quantized weights, or adapters other than LoRA, use {remedies.tp()}=1."
        )
    if style not in ("colwise", "rowwise"):
        return
    features = module.out_features if style == "colwise" else module.in_features
    counts = {"attention heads": getattr(parent, "num_heads", 0)}
    if (label := _HEADS.get(name.rpartition(".")[2])) and hasattr(parent, "head_dim"):
        counts[label] = features // parent.head_dim
    for label, count in (counts | {f"features of {name}": features}).items():
        if count % size:
            raise ValueError(
                f"{remedies.tp()}={size} does not divide the {count} {label}. Choose a size that does; cp has no limit."
            )


def _mixes_features(module: nn.Module) -> bool:
    """Of the libraries' layers without weights. In attention they act on each head alone, and may stay."""
    is_one = "Norm" in type(module).__name__ or isinstance(module, nn.Softmax | nn.LogSoftmax | nn.Softmin | nn.GLU)
    return is_one and next(module.parameters(), None) is None


def _check_complete(name: str, block: nn.Module, plan: dict[nn.Module, str]) -> None:
    """Between its split layers, a block sees only one rank's features. Not every plan allows for that."""
    for inner, module in block.named_modules(prefix=name):
        if (kind := find_kind(module)) and "tensor parallelism" not in kind.supports:
            raise UnsupportedError(f"{inner} {kind.description}, which tp would split. Use {remedies.tp()}=1.")
    for place in plain_places(block):
        if place.name.partition(".")[0] == "indexer":  # each rank runs all of it, and its weights get no gradient
            continue
        if not hasattr(block, "head_dim") and _mixes_features(place.module) and place.module not in plan:
            raise UnsupportedError(
                f"{name}.{place.name} acts across all features, of which tp would give it only a part. "
                f'Use {remedies.tp()}=1, or add it to model.tp_plan as "replicate" if its input is not split.'
            )
        weight = next((weight for weight, _ in place.module.named_parameters(recurse=False)), None)
        if weight and place.name not in _BEFORE_THE_HEADS and place.module not in plan:
            part = f"{place.name}.{weight}".lstrip(".")
            raise UnsupportedError(
                f"The tp_plan splits {name} but leaves out its {part}, whose gradient might then be wrong. "
                f'Use {remedies.tp()}=1, or add it to model.tp_plan: "{_SHARED_WEIGHTS}" if it sees split features, '
                'else "replicate".'
            )


def apply_plan(ring: ModelOnRing, plan: dict[nn.Module, str], mesh: DeviceMesh) -> None:
    """Attention then sees this rank's heads only, and the ring needs to know no more."""
    model, ranks = ring.model, GroupTransport(mesh.get_group())
    ring.split_heads_over(ranks, partial(_summing_gradient, mesh=mesh))
    ring.add(_SameWork(ranks, device_of(mesh), model, plan))
    in_decoder = set(ring.decoder.modules())
    with keeping_ties(model):
        for module in list(model.modules()):
            if (style := plan.get(module)) in _SPLITS:
                parallelize_module(module, mesh, _SPLITS[style][1]())
                await_transfers(module, in_backward=style == "rowwise_split_input")
                if module not in in_decoder:
                    _OnOwnTokens(module)
            elif style == _SHARED_WEIGHTS:
                intercept(module, _SharedByHeads(mesh))
            elif style == _SHARED_KEY:
                rope_width = model.config.get_text_config().qk_rope_head_dim
                module.register_forward_hook(partial(_share_rope_key, mesh, rope_width))
            elif style == DROPOUT:
                intercept(module, DropoutOnSplitFeatures(mesh))
            elif style in (DORA, DORA_COLWISE):
                intercept(module, SplitDora(mesh, splits_output=style == DORA_COLWISE))
    for weight in model.parameters():  # unseeded ranks have each drawn weights of their own
        if not isinstance(weight, DTensor) and not weight.is_meta:
            dist.broadcast(copy := weight.detach().to(device_of(mesh)), group=mesh.get_group(), group_src=0)
            weight.detach().copy_(copy)


class _OnOwnTokens:
    """A split head takes DTensors, which cannot be made of sharded outputs. So it gets this rank's tokens."""

    def __init__(self, layer: nn.Module) -> None:
        self._form: Form | None = None  # of the input of the call that is running
        layer.register_forward_pre_hook(self._unwrap, prepend=True)
        layer.register_forward_hook(self._wrap)

    def _unwrap(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x, self._form = args[0], None
        if not isinstance(x, ShardedTensor) or x.ndim - 1 in x.form.token_axes:
            return all_plain(args)
        self._form = x.form
        return (entering_the_shard(unwrap(x), x.form.spread.ring.transport),)

    def _wrap(self, layer: nn.Module, args: object, part: Tensor) -> Tensor:
        if (form := self._form) is None:
            return part
        return wrap(leaving_the_shard(part, form.spread.ring.transport), form.with_features(part.shape[1:]))


def _summing_gradient(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """`x` itself, for a use in which each rank sees only its own heads' part of the gradient."""
    return DTensor.from_local(x, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


class _SharedByHeads:
    """For a module such as a query norm, whose weights serve all heads."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def __call__(self, module: nn.Module, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        shared = {name: _summing_gradient(x, self.mesh) for name, x in module.named_parameters(recurse=False)}
        with swapped(module, "_parameters", module._parameters | shared):
            return forward(*args, **kwargs)


def _share_rope_key(mesh: DeviceMesh, width: int, module: nn.Module, args: object, output: Tensor) -> Tensor:
    """In latent attention, the last `width` features are one rotary key for all heads. There may be none."""
    latent, key = output.split([output.shape[-1] - width, width], dim=-1)
    return torch.cat([latent, _summing_gradient(key, mesh)], dim=-1)


class _SameWork(Feature):
    """Tensor-parallel ranks repeat each other's work between the split layers, so all of it must be equal."""

    def __init__(
        self, ranks: GroupTransport, device: torch.device, model: nn.Module, plan: dict[nn.Module, str]
    ) -> None:
        self.ranks, self.device = ranks, device
        self.planned = {module: name for name, module in model.named_modules() if module in plan}

    def begin(self, call: Call) -> None:
        for module, name in self.planned.items():
            if module not in call.survey.names:
                raise UnsupportedError(
                    f"{name} was replaced after tensor parallelism had been applied to it. Replace modules first."
                )
        names = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels")
        tensors = {name: x if isinstance(x := call.inputs.get(name), Tensor) else None for name in names}
        remedy = f"Tensor-parallel ranks need the same batch too: {remedies.same_batch()}"
        require_agreement(tensors, self.ranks, self.device, remedy, call.copies)
        if call.decoder.training:  # the same dropout; the device's seed is drawn from this
            torch.set_rng_state(gather_on_host(torch.get_rng_state(), self.ranks, self.device)[0].clone())
