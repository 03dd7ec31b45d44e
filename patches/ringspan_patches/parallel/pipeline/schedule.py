"""Running a step over several stages, on torch's 1F1B schedule.

A stage that raises in the schedule leaves the others waiting for a message. So before it, the stages compare their
batches and lay every micro-batch out. That also gives the messages' size, which torch must know in advance.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.functional import pad

from ringspan.comm import stalls
from ringspan.comm.agreement import require_agreement
from ringspan.comm.failures import fail_on_all_ranks
from ringspan.comm.host_link import any_rank
from ringspan.comm.timeline import waiting
from ringspan.comm.transport import GroupTransport
from ringspan.errors import RingError
from ringspan.nn.fsdp import Sharding
from ringspan.nn.randomness import own_random_stream
from ringspan.nn.weights import ModelPart, local_part
from ringspan_patches.features.prefixes.sharing import PrefixSharing
from ringspan_patches.model.inputs import make_shard
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.registry import forward_author, hooked_module
from ringspan_patches.model.step import lay_out, local_inputs, new_step
from ringspan_patches.model.targets import labels_need_padding
from ringspan_patches.parallel.pipeline.microbatches import Inputs
from ringspan_patches.parallel.pipeline.router_loss import WithLoss
from ringspan_patches.parallel.pipeline.stage import StageLayers
from ringspan_patches.parallel.pipeline.timed_stage import TimedStage

_COMPARED = ("input_ids", "labels", "attention_mask", "position_ids", "cu_seq_lens_q", "output_router_logits")


class StageSchedule:
    """This rank's part in the schedule. `root` is the module that torch runs, and `peers` reaches the other stages."""

    def __init__(
        self, root: ModelPart, ring: ModelOnRing, stage: StageLayers, peers: GroupTransport, device: torch.device
    ) -> None:
        self._root, self._ring, self._stage, self._peers, self._device = root, ring, stage, peers, device
        self._sharing = cast(PrefixSharing, ring.find(PrefixSharing))
        self._shards = list(root.parameters())
        self._capacities: dict[bool, int] = {}  # tokens in a message between stages, with shared prefixes and without
        if stage.is_tied:
            root.tied = (ring.model.get_input_embeddings().weight,)
            first_stages = self._from_other_end(mine := local_part(root.tied[0]))
            if stage.is_last:  # unseeded ranks have each drawn weights of their own
                mine.copy_(first_stages)

    def require_the_same_batch(self, parts: Sequence[Inputs]) -> None:
        values: dict[str, object] = {"torch.no_grad": torch.is_grad_enabled()}
        for name in _COMPARED:
            given = [torch.as_tensor(part[name]).flatten() for part in parts if part.get(name) is not None]
            values[name] = torch.cat(given) if given else None
        remedy = "Every stage needs the same full batch: pick samples by the mesh's dp rank."
        require_agreement(values, self._peers, self._device, remedy)

    def needs_padding(self, parts: Sequence[Inputs]) -> bool:
        """Whether padded positions must be computed: for a label, or for code of the user's on any stage."""
        ring = self._ring
        if all(part.get("attention_mask") is None for part in parts):
            return False
        outside_the_layers = set(self._root.modules()) - set(ring.decoder.modules()) | {ring.decoder}
        has_own_code = not forward_author(ring.model) or hooked_module(outside_the_layers) is not None
        is_watched = has_own_code and not ring.options.skip_padding
        needed = ring.on_any_rank(is_watched, self._device) or any(map(labels_need_padding, parts))
        return any_rank([needed], self._peers, self._device)[0]

    def prepare(self, parts: Sequence[Inputs]) -> None:
        """If one stage refuses the batch, all do. And each knows only its own layers, but all must share alike."""
        sharing, failure = self._sharing, None
        try:
            with torch.no_grad():
                self._root(measure=parts)  # FSDP gathers weights only around a forward
        except Exception as error:
            failure = error
        flags = failure is not None, sharing.has_met_an_obstacle
        any_failure, any_obstacle = any_rank(flags, self._peers, self._device)
        if any_failure:
            with fail_on_all_ranks(None, group=self._peers.group):
                if failure:
                    raise failure
        sharing.settled = not any_obstacle

    def measure(self, parts: Sequence[Inputs]) -> None:
        """Lay out each micro-batch, and note the longest shard."""
        ring, lengths, cacheless = self._ring, [], {**parts[0], "use_cache": False}
        self._sharing.unsettle()
        with nullcontext() if self._capacities else self._stage.watching(), new_step(ring, cacheless) as step:
            assert step is not None
            for part in parts:
                shard = lay_out(ring, step, part)
                local_inputs(ring, step, shard, part)
                unshared = make_shard(step, shard.batch, part) if shard.shares_tokens else shard
                lengths.append((len(shard.slots), len(unshared.slots)))
        self._capacities = {True: max(shared for shared, _ in lengths), False: max(plain for _, plain in lengths)}

    def run(self, count: int) -> Tensor:
        """One pass over `count` micro-batches. All stages get the sum of their losses."""
        with self._earlier_gradients_aside():
            losses = self._run_1f1b(count)
            cast(Sharding, self._ring.averaging).drop_unused()  # torch reduces only now, after the last backward
            self._sum_tied_gradients()
        loss = torch.stack(losses).detach().sum() if losses else torch.zeros((), device=self._device)
        return self._peers.all_gather(loss.float())[-1]

    def run_stage(
        self,
        inputs: Inputs,
        received: Tensor | None,
        layers: Callable[[Inputs], Tensor | None],
        loss: Callable[[Inputs], Tensor],
    ) -> Tensor:
        """One micro-batch. The last stage returns its `loss`, and the others the message that their `layers` make."""
        stage = self._stage
        stage.received = received
        try:
            with own_random_stream(self._peers.rank, self._device):
                if stage.is_last:
                    return loss(inputs)
                added = layers(inputs)
            assert stage.sent is not None
            sent = stage.sent if added is None else WithLoss.apply(stage.sent, added)
            return pad(sent, (0, 0, 0, self._capacity - sent.shape[1]))
        finally:
            stage.received = stage.sent = None

    @property
    def _capacity(self) -> int:
        return self._capacities[bool(self._sharing.settled)]

    def _run_1f1b(self, count: int) -> list[Tensor]:
        """torch fixes a stage's shapes for life, so each step makes its own, sized for its longest shard."""
        stage, peers, training = self._stage, self._peers, torch.is_grad_enabled()
        hidden = torch.empty(1, self._capacity, stage.width, dtype=stage.dtype, device="meta", requires_grad=training)
        loss = torch.empty((), dtype=torch.float32, device="meta", requires_grad=training)
        shapes = () if stage.is_first else hidden, loss if stage.is_last else hidden  # of what comes in and goes out
        mine = TimedStage(self._root, peers.rank, self._root.stages, self._device, *shapes, group=peers.group)
        schedule = Schedule1F1B(mine, count, loss_fn=lambda loss, _: loss, scale_grads=False)
        losses: list[Tensor] = []
        run = schedule.step if training else schedule.eval
        try:
            with waiting("for other stages"):
                run(target=torch.zeros(count), losses=losses, return_outputs=False)
        except RuntimeError as error:
            if "failed to run" in str(error).lower() and error.__cause__:  # torch's wrapper hides the real error
                raise error.__cause__ from None
            cause = stalls.here.verdict or "If a rank has died, raised or skipped a step, read its log."
            raise RingError(
                f"Stage {peers.rank} (rank {dist.get_rank()}) could not finish its step. {cause} "
                f"If it was only slow, raise the `timeout` option. {error}"
            ) from error
        return losses

    @contextmanager
    def _earlier_gradients_aside(self) -> Iterator[None]:
        """torch drops a new stage's gradients, and those of a tied weight must not be summed twice."""
        earlier = {weight: weight.grad for weight in self._shards if weight.grad is not None}
        for weight in earlier:
            weight.grad = None
        try:
            yield
        finally:
            for weight, grad in earlier.items():
                weight.grad = grad if weight.grad is None else grad.add_(weight.grad)

    def _sum_tied_gradients(self) -> None:
        """Both ends get the same sum, so their copies of the weight stay equal to the last bit."""
        for mine in (local_part(weight.grad) for weight in self._root.tied if weight.grad is not None):
            mine += self._from_other_end(mine)

    def _from_other_end(self, mine: Tensor) -> Tensor:
        other, theirs = self._root.stages - 1 - self._peers.rank, torch.empty_like(mine)
        self._peers.exchange([(other, mine)], [(other, theirs)])()
        return theirs
