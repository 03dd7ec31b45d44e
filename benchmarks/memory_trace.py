"""One rank's peak memory, computed: the real training step on meta tensors, under a fake process group."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from ringspan.comm.host_memory import arena_of
from ringspan.comm.transport import GroupTransport
from ringspan.kernels.cpu import CpuKernel
from ringspan.nn.fsdp import shard_weights
from ringspan.options import Options
from ringspan_patches.attach import attach
from ringspan_patches.parallel.tensor_parallel import apply_plan, read_plan

aten = torch.ops.aten
_REPEATED = {aten.mm.default, aten.mean.dim, aten.sum.dim_IntList, aten.copy_.default}
_FSDP = "torch.distributed.fsdp._fully_shard"


@dataclass(frozen=True)
class Peak:
    device: int
    host: int = 0


class Training:
    """FSDP2 over all ranks, AdamW and gradient checkpointing: the step that the planner assumes."""

    def __init__(
        self,
        config: Any,
        cp: int,
        options: Options,
        dtype: torch.dtype | None,
        device: str,
        tp: int = 1,
        lora: int = 0,
        stored: torch.dtype = torch.float32,
    ) -> None:
        with torch.device(device):
            self.model = AutoModelForCausalLM.from_config(config, dtype=stored).train()
            self.model.gradient_checkpointing_enable()
            if lora:
                self.model = get_peft_model(self.model, LoraConfig(r=lora, target_modules="all-linear"))
        self.device, world = device, dist.get_world_size()
        rings = init_device_mesh("cpu", (world // cp // tp, cp, tp), mesh_dim_names=("dp", "cp", "tp"))
        weights = init_device_mesh("cpu", (world // tp, tp), mesh_dim_names=("shard", "tp"))
        ring = attach(self.model, GroupTransport(rings.get_group("cp")), options)
        if tp > 1:
            apply_plan(ring, read_plan(ring.model, tp), weights["tp"])
            ring.features.pop()  # it compares the ranks' batches, which have no values here
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        shard_weights(self.model, layers, weights["shard"], dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=False)

    def step(self, tokens: int) -> None:
        ids = torch.zeros(1, tokens, dtype=torch.long, device=self.device)
        self.model(input_ids=ids, labels=ids).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)  # they stay in memory, as with gradient accumulation


def trace(
    config: Any,
    tokens: int,
    world: int,
    cp: int,
    options: Options,
    dtype: torch.dtype | None = torch.bfloat16,
    **training_arguments: Any,
) -> Peak:
    """In bf16, attention runs FlashAttention 2. With `dtype=None` it runs in fp32, as on a CPU."""
    arena_of.cache_clear()  # its slabs are never touched, so they take no real memory
    with _fake_world(world), _Tracker() as tracker:
        training = Training(config, cp, options, dtype, "meta", **training_arguments)
        training.step(4 * cp)  # makes the optimizer's state
        tracker.peak = tracker.now
        training.step(tokens)
    return Peak(tracker.peak, arena_of(torch.device("meta")).nbytes)


@contextmanager
def _fake_world(size: int) -> Iterator[None]:
    """A rank in the middle gets both kinds of remote block: all queries on half the keys, and the reverse."""
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=size // 2, world_size=size)
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        for stand_in in (
            patch(f"{_FSDP}._fully_shard._get_device_from_mesh", lambda _: torch.device("meta")),
            patch(f"{_FSDP}._fsdp_param_group.FSDPParamGroup._validate_no_meta_params"),
            patch("torch.meta", torch.cpu, create=True),  # FSDP's streams
            patch("torch.fx.experimental._config.meta_nonzero_assume_all_nonzero", True),  # every token is a target
            patch.object(CpuKernel, "supports", lambda _, q, *__: q.dtype == torch.float32),
            patch("ringspan.kernels.efficient.EfficientKernel.supports", lambda *_: False),
        ):
            stack.enter_context(stand_in)
        yield


class _Tracker(TorchDispatchMode):
    """Counts the bytes of live meta storages."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._results: dict[object, tuple[Any, ...]] = {}
        plain = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, size: int) -> None:  # how FSDP frees its gathered weights
            plain(storage, size)
            self._note(storage)

        self._resizing = patch.object(torch.UntypedStorage, "resize_", resize)

    def __enter__(self) -> "_Tracker":
        self._resizing.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._resizing.stop()
        super().__exit__(*error)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local shards
        if op is aten.copy_.default and args[0].device != args[1].device:  # to or from the host
            return args[0]
        result = self._run(op, args, kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta and not isinstance(tensor, FakeTensor):
                self._note(tensor.untyped_storage())
        if op is aten._flash_attention_backward.default:
            self.peak = max(self.peak, self.now + _flash_workspace(*args[:5]))
        return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """torch works out most meta results in slow Python, and tiles ask for the same ones again and again."""
        repeatable = op in _REPEATED or (torch.Tag.pointwise in op.tags and "out" not in kwargs)
        if not repeatable or type(args[0]) is not Tensor or not args[0].is_meta:
            return op(*args, **kwargs)
        key = op, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else repr(x) for x in args), repr(kwargs)
        if key in self._results:
            shape, strides, dtype = self._results[key]
            return args[0] if op._schema.is_mutable else torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if isinstance(result := op(*args, **kwargs), Tensor):
            self._results[key] = result.shape, result.stride(), result.dtype
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def _free(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


def _flash_workspace(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> int:
    """What FlashAttention 2's backward allocates out of sight, for q [queries, heads, dim]."""
    queries, heads, dim = q.shape
    fp32_dq_and_row_sums = 4 * (queries + 128) * heads * (dim + 1)
    dk_and_dv_for_each_query_head = 2 * len(k) * heads * dim * k.itemsize * (k.shape[1] != heads)
    return (
        fp32_dq_and_row_sums
        + dk_and_dv_for_each_query_head
        + sum(x.nbytes for x in (grad, out) if not x.is_contiguous())
    )
