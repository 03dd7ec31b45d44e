"""The outputs that a forward with a tiled loss has left out, computed if the caller reads them after all.

    logits                                           the head runs again, on the hidden states that each rank has kept
    logits or router logits, if padding was skipped  the whole forward runs again, and computes it

To DDP, FSDP2 and ZeRO that is a second call of those modules before the one backward.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from ringspan import remedies
from ringspan.comm.agreement import meet
from ringspan.comm.roll_call import all_have_come
from ringspan.errors import RingError, UnsupportedError
from ringspan.nn.gathering import OneCall
from ringspan.nn.intercept import swapped
from ringspan.nn.randomness import has_dropout, own_random_stream, undoing_draws
from ringspan.nn.state import Settings
from ringspan.sharded import FEW_NUMBERS, all_plain
from ringspan_patches.model.call import Step
from ringspan_patches.model.head.alone import are_large_logits
from ringspan_patches.model.head.lazy import LazyTensor, copy_hooks
from ringspan_patches.model.head.local import LocalHead
from ringspan_patches.model.outputs import refuse_a_gradient_at_padding
from ringspan_patches.model.targets import keeps_some, kept_columns

PATIENCE = 30  # seconds that a rank which reads waits for the others
_STOCK = "transformers.", "torch."
_WHEN_READ = "With labels, the logits are computed only when they are read"


class DeferredOutputs:
    """One forward's. Only its lazy tensors refer to it, so it goes when the caller drops them."""

    @staticmethod
    @torch.compiler.disable
    def of(step: Step, local: LocalHead, outputs: Any, again: Callable[[], Any], has_logits: bool) -> dict[str, Any]:
        """Lazy tensors to replace some of `outputs`, whose logits are a single token's. `again` repeats the forward."""
        deferred, lazy = DeferredOutputs(step, local, outputs, again), dict[str, Any]()
        if has_logits:
            shape = deferred._shard.batch.rows, deferred._length, outputs.logits.shape[-1]
            lazy["logits"] = LazyTensor.of(deferred._logits, shape, outputs.loss, outputs.logits.dtype)
        if deferred._may_run_again and (routed := outputs.get("router_logits")):
            lazy["router_logits"] = tuple(
                x if x is None else LazyTensor.of(partial(deferred._router_logits, layer, x), x.shape, x)
                for layer, x in enumerate(routed)
            )
        return lazy

    def __init__(self, step: Step, local: LocalHead, outputs: Any, again: Callable[[], Any]) -> None:
        self._head, self._weights, self._again, first_logits = local.head, local.weights, again, outputs.logits
        self._shard, self._hidden = local.shard.with_own_tokens(local.hidden)
        self._first_token, self._loss = local.hidden[:, :1].detach(), outputs.loss
        self._ring, self._options, self._device = local.head.ring, step.options, step.device
        self._first_logits = None if first_logits is None else first_logits.detach()
        self._columns = kept_columns(step.on_host(step.inputs)) if keeps_some(step.inputs) else None
        self._length = self._shard.batch.length if self._columns is None else len(self._columns)
        self._lacks_padding = self._shard.batch.padded and not step.options.skip_padding
        # Rings that gather weights together must also run again together.
        self._may_run_again = self._lacks_padding or bool(
            step.inputs.get("attention_mask") is not None and not step.options.skip_padding and self._replicas
        )
        modules = [step.survey.root, *step.survey.names] if self._may_run_again else []
        self._modes = {module: module.training for module in modules}  # the only switch of a stock layer
        self._settings = Settings(each for each in modules if not type(each).__module__.startswith(_STOCK))
        kind = "cpu" if step.device.type == "meta" else step.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._versions = _Versions(step, step.inputs if self._may_run_again else {})
        self._second_outputs: dict[bool, Any] = {}  # by the grad mode
        self._runs_again: bool | None = None  # once the ranks have agreed

    @property
    def _replicas(self) -> Any:
        return None if self._weights else self._ring.replicas_in_step()

    def _logits(self) -> Tensor:
        self._begin_a_read()
        if self._runs_again:
            return _read(self._second("logits"))
        shard = self._shard
        local = self._run_head(self._hidden)
        if self._ring.keeps_own_batch and local.requires_grad:  # the other ranks wait in the loss's backward
            local = _Beside.apply(local, self._loss)
        logits: Tensor = shard.as_whole(local, few=min(FEW_NUMBERS, local.shape[-1] // 2))
        if shard.batch.padded and logits.requires_grad:
            refuse_a_gradient_at_padding(logits, shard)
        if self._columns is not None:
            logits = logits[:, self._columns].contiguous()
        is_large = are_large_logits(logits.numel() * logits.element_size())
        stays_sharded = self._options.outputs == "sharded" or (self._options.outputs == "auto" and is_large)
        return logits if stays_sharded and shard.transport.size > 1 else all_plain(logits)

    def _router_logits(self, layer: int, first: Tensor) -> Tensor:
        if torch.is_grad_enabled() not in self._second_outputs and self._runs_again is not False:
            self._begin_a_read()
        if not self._runs_again:
            return first
        return _read(self._second("router_logits")[layer])

    def _begin_a_read(self) -> None:
        """Raise, before anything is sent, unless the result can be the forward's and all ranks want it."""
        if self._versions.have_changed():
            raise _too_late()
        groups = self._ring.transport, self._ring.tensor_parallel, self._replicas
        for ranks in filter(None, groups) if self._device.type != "meta" else ():
            if not all_have_come(ranks, self._device, min(PATIENCE, self._options.timeout)):
                raise RingError(
                    f"{_WHEN_READ}, which needs all of the ranks {list(ranks.names)}, but only some have read them. "
                    "Read them on every rank, and print on one. Or compute them in the forward: "
                    f"{remedies.keyword('output_logits=True')}"
                )
            meet(("a read of the logits", torch.is_grad_enabled()), ranks, self._device)
        if self._runs_again is None:
            self._runs_again = self._on_any_rank(self._lacks_padding)
            if self._runs_again and self._first_logits is not None:
                with torch.no_grad():
                    self._run_head(self._hidden[:, :1])  # only for its check of the weights

    def _on_any_rank(self, holds: bool) -> bool:
        holds = self._ring.on_any_rank(holds, self._device)
        return self._ring.on_any_replica(holds, self._device) if self._replicas else holds

    def _run_head(self, hidden: Tensor) -> Tensor:
        """From [1, local tokens, width] to their logits."""
        with self._as_in_the_forward(self._head.modules) as call:
            with torch.no_grad():
                has_changed = self._head_has_changed()
            with own_random_stream(self._shard.transport.rank, self._device):
                logits = self._head(hidden).logits
            logits = call.finish(logits if logits._base is None else logits.clone())  # FSDP wants no views
        if self._on_any_rank(has_changed):
            raise _too_late()
        return logits

    def _head_has_changed(self) -> bool:
        """An edit through `.data` leaves no trace in the versions. But the forward has run the head on one token."""
        before = self._first_logits
        if before is None or before.is_meta or any(map(has_dropout, self._head.modules)):
            return False
        now = self._head(self._first_token).logits
        narrowest = self._autocast[1] if self._autocast[2] else self._hidden.dtype
        return bool((now - before).norm() > max(1e-5, 2 * torch.finfo(narrowest).eps) * before.norm())

    def _second(self, name: str) -> Any:
        """An output of the second forward."""
        mode = torch.is_grad_enabled()
        if mode not in self._second_outputs:
            # The first forward has passed the checks, and the meter has counted its tokens.
            with self._as_in_the_forward([]) as call, self._ring.called_with(is_checked=False, is_counted=False):
                self._second_outputs[mode] = self._again()
                hooked = call.finish(torch.zeros((), device=self._device, requires_grad=True).clone())
            for x in tree_leaves(self._second_outputs[mode]):
                if isinstance(x, Tensor) and x.requires_grad:
                    copy_hooks(hooked, x)
        return self._second_outputs[mode][name]

    @contextmanager
    def _as_in_the_forward(self, modules: list[nn.Module]) -> Iterator[OneCall]:
        """The weights of `modules`, and of FSDP's units around the model, are gathered until the call's `finish`."""
        units: list[Any] = [x for x in self._ring.root.modules() if isinstance(x, FSDPModule) and not self._weights]
        modules = [] if self._weights else modules
        idle = [unit for unit in units if unit._get_fsdp_state()._training_state.name != "FORWARD"]
        around = [unit for unit in idle if self._ring.model in unit.modules()]
        with ExitStack() as stack:
            stack.enter_context(self._settings.restored())
            for module, weights in self._weights.items():
                stack.enter_context(swapped(module, "_parameters", weights))
            for module, training in self._modes.items():
                stack.enter_context(swapped(module, "training", training))
            stack.enter_context(undoing_draws(self._device))
            stack.enter_context(torch.autocast(*self._autocast, cache_enabled=False))
            yield stack.enter_context(OneCall([*around, *modules], torch.zeros((), device=self._device)))
        for unit in idle:  # if the backward is over, nothing else would, and the optimizer would leave them stale
            unit.reshard()


class _Beside(torch.autograd.Function):
    """The first tensor. A backward through it also gives the second a gradient, of zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor) -> Tensor:
        ctx.zero = torch.zeros_like(other)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, ctx.zero


class _Versions:
    """Of the trainable weights and the given inputs. An optimizer need not raise them, so its steps count too."""

    optimizer_steps = 0

    def __init__(self, step: Step, inputs: Mapping[str, Any]) -> None:
        _count_optimizer_steps()
        weights = (module._parameters[name] for module, name in step.survey.trainable)
        tensors = (x for x in (*weights, *inputs.values()) if isinstance(x, Tensor) and not x.is_inference())
        self._versions, self._steps = [(x, x._version) for x in tensors], _Versions.optimizer_steps

    def have_changed(self) -> bool:
        return self._steps != _Versions.optimizer_steps or any(x._version != version for x, version in self._versions)


@cache
def _count_optimizer_steps() -> None:
    def count(*_: object) -> None:
        _Versions.optimizer_steps += 1

    register_optimizer_step_post_hook(count)


def _read(x: Tensor) -> Tensor:
    return x.read() if isinstance(x, LazyTensor) else x


def _too_late() -> UnsupportedError:
    return UnsupportedError(
        f"{_WHEN_READ}, and the weights or the inputs have changed since their forward. Read them before the "
        f"optimizer's step. Or compute them in the forward: {remedies.keyword('output_logits=True')}"
    )
