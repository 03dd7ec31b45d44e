"""Running whatever a model does after its decoder on this rank's tokens alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ringspan.comm.collectives import unshard
from ringspan.nn.gathering import begin_call, end_call, without_gathering
from ringspan.nn.loss import IGNORED, tiled_logprobs, tiled_loss
from ringspan.nn.override import swapped
from ringspan.nn.randomness import own_random_stream
from ringspan_patches.model.decoder import ShardedDecoder
from ringspan_patches.model.shard import Shard

Work = Callable[[Shard, Tensor], Tensor]  # from hidden states [1, local tokens, width]
Finish = Callable[[Work], tuple[Shard, Tensor]]


class _HiddenOnly(BaseModelOutput):
    """Passes for any decoder's output: whatever else a model asks of it is None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class LocalHead:
    """`trunk` is the modules between the model and its decoder, the decoder included, that have no part in the head."""

    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], trunk: list[nn.Module], decoder: ShardedDecoder
    ) -> None:
        self.forward, self.trunk, self.decoder = forward, trunk, decoder
        self._path = [module for module in model.modules() if decoder.module in module.modules()]

    def __call__(self, hidden: Tensor, **inputs: Any) -> Any:
        """The model's forward with `hidden` [1, tokens, width] in place of the decoder's work.

        That applies whatever the model does to its logits, with no knowledge of its family.
        """
        with without_gathering(self._path), swapped(self.decoder, "mode", "plain"), ExitStack() as stack:
            for module in self.trunk:
                stack.enter_context(swapped(module, "forward", lambda *_, **__: _HiddenOnly(hidden)))
            ids = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
            routing = {"output_router_logits": False} if hasattr(self.decoder.config, "output_router_logits") else {}
            return self.forward(input_ids=ids, return_dict=True, **routing, **inputs)

    @contextmanager
    def deferred(self) -> Iterator[Finish]:
        """Around the model's forward, whose head then gets a single token. The yielded function does the real work.

        To ZeRO-3 and FSDP2, the two together are one call of each of the head's modules.
        """
        modules = self._modules()

        def after_decoder(*_: object) -> None:
            hook.remove()
            shard, hidden = held.pop()
            held.append((shard, begin_call(modules, hidden)))
            quiet.enter_context(without_gathering(modules))

        def finish(work: Work) -> tuple[Shard, Tensor]:
            shard, hidden = held.pop()
            with own_random_stream(shard.transport.rank, hidden.device):
                result = work(shard, hidden)
            quiet.close()
            return shard, end_call(modules, hidden, result)

        hook = self.decoder.module.register_forward_hook(after_decoder)
        with hook, self.decoder.holding() as held, ExitStack() as quiet:
            yield finish

    def logprobs(self, finish: Finish, targets: Tensor) -> Tensor:
        """[rows, length] on every rank, for the whole batch's targets."""

        def work(shard: Shard, hidden: Tensor) -> Tensor:
            return tiled_logprobs(self._logits, hidden.squeeze(0), shard.take(targets)[0])

        shard, local = finish(work)
        return shard.restore(local[None])

    def loss(self, finish: Finish, targets: Tensor, count: Tensor, fused: bool = False) -> Tensor:
        """The whole batch's loss on every rank: in tiles, or from the model's own `fused` loss."""

        def work(shard: Shard, hidden: Tensor) -> Tensor:
            local, divisor = shard.take(targets), count.to(hidden.device)
            local[:, shard.count :] = IGNORED
            if fused:
                return self(hidden, labels=local, shift_labels=local, num_items_in_batch=divisor).loss
            return tiled_loss(self._logits, hidden.squeeze(0), local[0], divisor)

        shard, share = finish(work)
        places = torch.arange(shard.transport.size, device=share.device).split(1)
        return unshard(share.reshape(1), places, len(places), shard.transport).sum()

    def _logits(self, tile: Tensor) -> Tensor:
        with without_gathering(self._modules()):  # for the backward
            return self(tile[None]).logits.squeeze(0)

    def _modules(self) -> list[nn.Module]:
        """All that the innermost model with a head has beside its trunk."""
        owner = self._path[self._path.index(self.trunk[0]) - 1]
        return [module for child in owner.children() if child not in self._path for module in child.modules()]
