"""ringspan and its peers.

A peer goes into a model as an attention function, and a hook that cuts the batch. Each rank's loss is then the sum over
its own tokens, over the mean number of targets on a rank, so the average of the ranks' gradients is one process's.
Where a peer would call FlashAttention's varlen kernel on a GPU, it gets `_attend_by_document`, which skips as much.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import deepspeed
import ringmaster
import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks import rivals
from benchmarks.training.workloads import KINDS, RANKS, Workload, shifted

_ATTENTION = "peer"  # transformers builds no mask for a name that it does not know


@dataclass(frozen=True)
class Contender:
    name: str
    # It puts a peer into the model. ringspan has none, because each interface has its own switch for it.
    install: Callable[[nn.Module, Workload], None] | None = None
    kinds: tuple[str, ...] = KINDS


def install_attention(model: nn.Module, workload: Workload) -> None:
    """The stock attention, except that it skips what FlashAttention would in a packed sequence."""

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **kwargs: Any) -> tuple[Tensor, None]:
        if workload.kind != "packed":
            return sdpa_attention_forward(module, q, k, v, mask, **kwargs)
        (positions,) = kwargs["position_ids"]
        lengths = (positions == 0).nonzero()[:, 0].diff(append=torch.tensor([len(positions)])).tolist()
        return _attend_by_document(*(x.transpose(1, 2) for x in (q, k, v)), lengths), None

    AttentionInterface.register(_ATTENTION, attend)
    model.config._attn_implementation = _ATTENTION


def _install_ringmaster(model: nn.Module, workload: Workload) -> None:
    """With the backend that it chooses, which is Ulysses, and with its own hook, as in axolotl."""

    def varlen(q: Tensor, k: Tensor, v: Tensor, edges: Tensor, *_: Any, **__: Any) -> Tensor:
        return _attend_by_document(q[None], k[None], v[None], edges.diff().tolist())[0]

    AttentionInterface.register(_ATTENTION, sdpa_attention_forward)
    ringmaster.strategies.ulysses._flash_varlen_fn = lambda _: varlen
    config, kv_heads = ringmaster.RingmasterConfig(size=RANKS), model.config.num_key_value_heads
    runtime = ringmaster.setup(config, num_kv_heads=kv_heads, device_type="cpu", inner_attn=_ATTENTION)
    # If the backend's name is "gloo", it replaces its all-to-all by an all-gather of twice the bytes.
    runtime.ulysses_group = dist.new_group(backend="cpu:gloo")
    model.config._attn_implementation = runtime.attn_implementation
    ringmaster.ContextParallelContextManager([model], runtime.cp_group).install()


def _install_ulysses(model: nn.Module, workload: Workload) -> None:
    deepspeed.init_distributed("gloo")
    install_attention(model, workload)  # DeepSpeed wraps the entry that it is given
    UlyssesSPAttentionHF.register_with_transformers(model, _ATTENTION, RANKS, micro_batch_size=workload.sequences)
    _cut_batches(model, lambda tensors: [x.chunk(RANKS, dim=1)[dist.get_rank()].contiguous() for x in tensors])


def _install_torch_ring(model: nn.Module, workload: Workload) -> None:
    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return rivals.TorchRing.apply(q, k, v).transpose(1, 2), None

    def cut(tensors: list[Tensor]) -> list[Tensor]:
        """As Trainer and accelerate do it."""
        shards = [x.clone() for x in tensors]  # they are cut in place, and the batch is not ours
        with context_parallel(mesh, buffers=shards, buffer_seq_dims=[1] * len(shards), no_restore_buffers=set(shards)):
            return shards

    mesh = init_device_mesh("cpu", (RANKS,))
    AttentionInterface.register(_ATTENTION, attend)
    model.config._attn_implementation = _ATTENTION
    _cut_batches(model, cut)


def _cut_batches(model: nn.Module, cut: Callable[[list[Tensor]], list[Tensor]]) -> None:
    """The least that a peer needs, with no messages. Padding on the right needs no mask under causal attention."""

    def hook(model: nn.Module, args: tuple[()], inputs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]]:
        ids = inputs["input_ids"]
        positions = inputs.get("position_ids", torch.arange(ids.shape[1]).expand_as(ids))
        whole = {"input_ids": ids, "position_ids": positions, "labels": inputs["labels"]}
        whole["shift_labels"] = shifted(inputs["labels"])
        return args, inputs | dict(zip(whole, cut([*whole.values()]), strict=True)) | {"attention_mask": None}

    model.register_forward_pre_hook(hook, with_kwargs=True)


def _attend_by_document(q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Tensor:
    """One fused call for each document. All tensors are [1, tokens, heads, dim]."""
    documents = zip(*(x.split(lengths, dim=1) for x in (q, k, v)), strict=True)
    return torch.cat([rivals.fused_attention(*document) for document in documents], dim=1)


OURS, OURS_AGAIN = Contender(rivals.OURS), Contender(f"{rivals.OURS} again")
PEERS = [
    Contender("axolotl-ringmaster", _install_ringmaster),
    Contender(rivals.ULYSSES, _install_ulysses),
    Contender(rivals.TORCH, _install_torch_ring, ("dense", "padded", "checkpointed")),  # it has no document mask
]
