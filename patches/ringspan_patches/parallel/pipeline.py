"""`ringspan.pipeline`: a step over micro-batches, on torch's 1F1B schedule."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Unpack, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.functional import pad
from transformers.loss.loss_utils import ForCausalLMLoss

from ringspan.comm import stalls, timeouts
from ringspan.comm.agreement import require_agreement
from ringspan.comm.failures import fail_on_all_ranks
from ringspan.comm.host_copies import HostCopies, upload_all
from ringspan.comm.host_link import any_rank
from ringspan.comm.mesh import device_of, stage_group
from ringspan.comm.timeline import waiting
from ringspan.comm.transport import GroupTransport
from ringspan.errors import RingError, UnsupportedError
from ringspan.nn.fsdp import Sharding
from ringspan.nn.intercept import swapped
from ringspan.nn.randomness import own_random_stream, undoing_draws
from ringspan.nn.state import leaving_no_trace
from ringspan.nn.weights import ModelPart, local_part
from ringspan.options import OptionArguments
from ringspan_patches.features.prefixes.sharing import PrefixSharing
from ringspan_patches.model.batch import on_host, read_by_the_host
from ringspan_patches.model.head.logprobs import token_logprobs
from ringspan_patches.model.inputs import make_shard
from ringspan_patches.model.locate import has_decoder, transformers_model
from ringspan_patches.model.registry import forward_author, hooked_module
from ringspan_patches.model.step import lay_out, local_inputs, new_step
from ringspan_patches.model.targets import labels_need_padding
from ringspan_patches.parallel.microbatches import Inputs, microbatches
from ringspan_patches.parallel.parallelize import Placement
from ringspan_patches.parallel.router_loss import (
    RouterLoss,
    WithLoss,
    has_router_loss,
    refuse_unannounced,
    wants_router_logits,
)
from ringspan_patches.parallel.stage import StageLayers
from ringspan_patches.parallel.timed_stage import TimedStage

_COMPARED = ("input_ids", "labels", "attention_mask", "position_ids", "cu_seq_lens_q", "output_router_logits")


def pipeline(
    model: nn.Module,
    mesh: DeviceMesh,
    microbatches: int | None = None,
    *,
    replicas: int = 1,
    compute_dtype: torch.dtype | None = None,
    weights: str | Path | None = None,
    **options: Unpack[OptionArguments],
) -> "Pipeline":
    """Cut a causal language model down to this rank's stage, in place, and shard that as `parallelize` does.

    Args:
        model: A causal language model, or a PEFT model around one. It may be on the meta device.
        mesh: From `init_mesh`. With pp=1, a step is plain gradient accumulation.
        microbatches: How many parts a step's batch is split into. It is pp unless given, and at least that.
        replicas: As in `parallelize`.
        compute_dtype: As in `parallelize`.
        weights: As in `parallelize`.
        **options: As in `parallelize`.

    Returns:
        This rank's stage. Make the optimizer from its `parameters()`, and call its `step(batch)`.

    Raises:
        ValueError: An argument or option is not valid.
        UnsupportedError: The model cannot be cut into stages, or its loss into micro-batches.
    """
    placement = Placement(model, mesh, "fsdp", replicas, compute_dtype, weights, timeouts.choose(options))
    stages, inner = mesh["pp"].size(), transformers_model(model)
    count = stages if microbatches is None else microbatches
    if type(count) is not int or count < stages:
        raise ValueError(f"microbatches must be a whole number of at least pp={stages}, not {count!r}.")
    if not has_decoder(model) or inner.loss_function is not ForCausalLMLoss or inner.get_output_embeddings() is None:
        raise UnsupportedError(f"A pipeline needs a causal language model, not {type(inner).__name__}.")
    if stages > 1 and not forward_author(inner):
        raise UnsupportedError(f"{type(inner).__name__} has a forward of its own, which cannot be cut. Use pp=1.")
    return Pipeline(placement, count)


class Pipeline(ModelPart):
    """This rank's stage. `model` is what is left of the model, under the names that it had."""

    def __init__(self, placement: Placement, count: int) -> None:
        super().__init__(placement.model, placement.mesh["pp"].size())
        self._count, self._device = count, device_of(placement.mesh)
        self._weight_mesh = placement.weight_mesh
        self._pending: Iterator[Inputs] = iter(())
        self._capacities: dict[bool, int] = {}  # tokens in a message between stages, with shared prefixes and without
        self._router_loss: RouterLoss | None = None  # this step's, if it must be split
        self._scores: list[Tensor] | None = None  # the micro-batches' log-probabilities, while they are asked for
        self._computes_padding: bool | None = None  # in this step, where several stages must agree on it
        inner = transformers_model(self.model)
        if self.stages > 1:
            number = placement.mesh.get_local_rank("pp")
            self._stage = StageLayers(inner, number, self.stages, placement.compute_dtype or inner.dtype)
        self._ring = placement.apply(self)
        self._sharing = cast(PrefixSharing, self._ring.find(PrefixSharing))
        self._peers = GroupTransport(stage_group(placement.mesh))
        self._shards = list(self.parameters())
        self._peers.all_gather(torch.zeros(1, device=self._device))  # NCCL needs all ranks in a group's first call
        if self.stages > 1 and self._stage.is_tied:
            self.tied = (inner.get_input_embeddings().weight,)
            first_stages = self._from_other_end(mine := local_part(self.tied[0]))
            if self._stage.is_last:  # unseeded ranks have each drawn weights of their own
                mine.copy_(first_stages)

    def step(self, batch: Inputs | Sequence[Inputs]) -> Tensor:
        """Add the batch's gradients to the weights' and return its loss. Under `torch.no_grad()`, only the loss.

        All ranks of a replica pass the same full batch, or the same list of micro-batches.
        """
        parts = self._split(batch)
        self._router_loss = router_loss = self._split_router_loss(parts)
        if router_loss is None:
            return self._run(parts)
        # The second pass must route as the first does, so it starts from the same buffers and draws the same noise.
        uncounted = self._ring.called_with(is_counted=False)  # like a recompute, it is no part of the MFU
        with uncounted, router_loss.counting(), leaving_no_trace(self.model.modules()), undoing_draws(self._device):
            self._run(parts)
        with router_loss.weighing():
            return self._run(parts) + router_loss.value

    @torch.no_grad()
    def token_logprobs(self, batch: Inputs) -> Tensor:
        """As `ringspan.token_logprobs`, but without gradients: [batch, length - 1] on all ranks of the replica.

        They pass the same full batch, with `labels`.
        """
        if wants_router_logits(self._ring, batch):
            batch = {**batch, "output_router_logits": False}
        scores: list[Tensor] = []
        with swapped(self, "_scores", scores), swapped(self, "_router_loss", None):
            self._run(self._split(batch))
        elsewhere = torch.zeros(batch["labels"][:, 1:].shape, dtype=torch.float32, device=self._device)
        return self._peers.all_gather(torch.cat(scores).float() if scores else elsewhere)[-1]

    def save_pretrained(self, *args: Any, dtype: torch.dtype | str | None = None, **kwargs: Any) -> None:
        """Write the plain model's files, one tensor at a time. Every rank must call it, and rank 0 writes.

        Args:
            *args: The folder. An earlier export in it is replaced only once the new one is complete on disk.
            dtype: The dtype to store the weights in, such as torch.bfloat16. By default it is unchanged.
            **kwargs: Those of the model's `save_pretrained`, such as `max_shard_size`.

        Raises:
            ValueError: `dtype` is not a float dtype, or a weight is too large for it.
            OSError: On every rank, if rank 0 could not write.
        """
        self.model.save_pretrained(*args, dtype=dtype, **kwargs)

    def forward(self, received: Tensor | None = None, measure: Sequence[Inputs] = (), **batch: Any) -> Tensor | None:
        """The next micro-batch: this rank's tokens go to the next stage, and the last one returns the loss.

        Measuring goes through here too, because FSDP gathers weights only around a forward.
        """
        if batch:
            raise TypeError("A pipeline runs forward and backward together. Call `pipe.step(batch)`.")
        with self._ring.called_with(computes_padding=self._computes_padding):
            if not measure:
                return self._run_stage(next(self._pending), received)
            self._measure(measure)
        return None

    def _run_stage(self, inputs: Inputs, received: Tensor | None) -> Tensor:
        if self.stages == 1:
            return self._loss(inputs)
        stage = self._stage
        stage.received = received
        try:
            with own_random_stream(self._peers.rank, self._device):
                if stage.is_last:
                    return self._loss(inputs)
                added = self._layers(inputs)
            assert stage.sent is not None
            sent = stage.sent if added is None else WithLoss.apply(stage.sent, added)
            return pad(sent, (0, 0, 0, self._capacity - sent.shape[1]))
        finally:
            stage.received = stage.sent = None

    def _split(self, batch: Inputs | Sequence[Inputs]) -> Sequence[Inputs]:
        """The micro-batches, on the device and checked by all stages."""
        is_whole = isinstance(batch, Mapping)
        given = [cast(Inputs, batch)] if is_whole else cast(Sequence[Inputs], batch)
        copies = HostCopies(x for part in given for x in read_by_the_host(part).values())
        given = [on_host(part, copies) for part in given]
        if self.stages > 1:
            self._compare_stages(given)
        parts = microbatches(given[0] if is_whole else given, self._count, self._ring.decoder.config.vocab_size)
        if self.stages > 1:
            self._computes_padding = self._needs_padding(parts)
        parts = [upload_all(part, self._device) for part in parts]
        if self.stages > 1:
            self._prepare_stages(parts)
        return parts

    def _needs_padding(self, parts: Sequence[Inputs]) -> bool:
        """For a label, or for code of the user's on any stage."""
        ring = self._ring
        if all(part.get("attention_mask") is None for part in parts):
            return False
        outside_the_layers = set(self.modules()) - set(ring.decoder.modules()) | {ring.decoder}
        has_own_code = not forward_author(ring.model) or hooked_module(outside_the_layers) is not None
        is_watched = has_own_code and not ring.options.skip_padding
        needed = ring.on_any_rank(is_watched, self._device) or any(map(labels_need_padding, parts))
        return any_rank([needed], self._peers, self._device)[0]

    def _run(self, parts: Sequence[Inputs]) -> Tensor:
        """One pass over the micro-batches. All stages get the sum of their losses."""
        self._pending = iter(parts)
        if self.stages == 1:
            return torch.stack([self._accumulate() for _ in parts]).sum()
        with self._earlier_gradients_aside():
            losses = self._run_schedule()
            cast(Sharding, self._ring.averaging).drop_unused()  # torch reduces only now, after the last backward
            self._sum_tied_gradients()
        loss = torch.stack(losses).detach().sum() if losses else torch.zeros((), device=self._device)
        return self._peers.all_gather(loss.float())[-1]

    def _layers(self, inputs: Inputs) -> Tensor | None:
        """This stage's layers, without the head. Returns what the model adds to the loss for their routers."""
        if self._router_loss is None:
            self.model(**{name: x for name, x in inputs.items() if not name.endswith("labels")}, _wanted="layers")
            return None
        added = self.model(**{**inputs, "return_dict": True}, _wanted="layers").loss
        if self._router_loss.is_counting and wants_router_logits(self._ring, inputs):
            self._router_loss.note_coefficient(added)
        return added

    def _loss(self, inputs: Inputs) -> Tensor:
        if self._scores is not None:
            self._scores.append(token_logprobs(self.model, **inputs))
            return -self._scores[-1].float().sum()
        if self._router_loss and self._router_loss.is_counting:
            return cast(Tensor, self._layers(inputs))  # counting needs no head, and nobody reads its loss
        outputs = self.model(**{**inputs, "return_dict": True}, output_logits=False)
        if self._count > 1 and self._router_loss is None:
            refuse_unannounced(outputs)
        if self._count > 1 and outputs.logits is not None:  # the model has computed its loss itself
            with torch.no_grad():
                share = ForCausalLMLoss(outputs.logits, vocab_size=outputs.logits.shape[-1], **inputs)
            if not torch.isclose(share, outputs.loss.float(), rtol=1e-5, equal_nan=True):
                raise UnsupportedError(
                    "The model's loss has terms besides the cross-entropy, so the losses of micro-batches might not "
                    "add up to the batch's. Use pp=1 and microbatches=1."
                )
        return outputs.loss

    def _accumulate(self) -> Tensor:
        loss = self()
        if torch.is_grad_enabled():
            loss.backward()
        else:
            cast(FSDPModule, self).reshard()  # FSDP keeps some weights gathered for a backward
        return loss.detach()

    def _measure(self, parts: Sequence[Inputs]) -> None:
        """Lay out each micro-batch, so that bad input stops all stages before any waits for another."""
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

    def _prepare_stages(self, parts: Sequence[Inputs]) -> None:
        """If one stage refuses the batch, all do. And each knows only its own layers, but all must share alike."""
        sharing, failure = self._sharing, None
        try:
            with torch.no_grad():
                self(measure=parts)
        except Exception as error:
            failure = error
        flags = failure is not None, sharing.has_met_an_obstacle
        any_failure, any_obstacle = any_rank(flags, self._peers, self._device)
        if any_failure:
            with fail_on_all_ranks(None, group=self._peers.group):
                if failure:
                    raise failure
        sharing.settled = not any_obstacle

    @property
    def _capacity(self) -> int:
        return self._capacities[bool(self._sharing.settled)]

    def _run_schedule(self) -> list[Tensor]:
        """torch fixes a stage's shapes for life, so each step makes its own, sized for its longest shard."""
        stage, training = self._stage, torch.is_grad_enabled()
        hidden = torch.empty(1, self._capacity, stage.width, dtype=stage.dtype, device="meta", requires_grad=training)
        loss = torch.empty((), dtype=torch.float32, device="meta", requires_grad=training)
        shapes = () if stage.is_first else hidden, loss if stage.is_last else hidden  # of what comes in and goes out
        mine = TimedStage(self, self._peers.rank, self.stages, self._device, *shapes, group=self._peers.group)
        schedule = Schedule1F1B(mine, self._count, loss_fn=lambda loss, _: loss, scale_grads=False)
        losses: list[Tensor] = []
        run = schedule.step if training else schedule.eval
        try:
            with waiting("for other stages"):
                run(target=torch.zeros(self._count), losses=losses, return_outputs=False)
        except RuntimeError as error:
            if "failed to run" in str(error).lower() and error.__cause__:  # torch's wrapper hides the real error
                raise error.__cause__ from None
            cause = stalls.here.verdict or "If a rank has died, raised or skipped a step, read its log."
            raise RingError(
                f"Stage {self._peers.rank} (rank {dist.get_rank()}) could not finish its step. {cause} "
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
        for mine in (local_part(weight.grad) for weight in self.tied if weight.grad is not None):
            mine += self._from_other_end(mine)

    def _from_other_end(self, mine: Tensor) -> Tensor:
        other, theirs = self.stages - 1 - self._peers.rank, torch.empty_like(mine)
        self._peers.exchange([(other, mine)], [(other, theirs)])()
        return theirs

    def _compare_stages(self, parts: Sequence[Inputs]) -> None:
        values: dict[str, object] = {"torch.no_grad": torch.is_grad_enabled()}
        for name in _COMPARED:
            given = [torch.as_tensor(part[name]).flatten() for part in parts if part.get(name) is not None]
            values[name] = torch.cat(given) if given else None
        remedy = "Every stage needs the same full batch: pick samples by the mesh's dp rank."
        require_agreement(values, self._peers, self._device, remedy)

    def _split_router_loss(self, parts: Sequence[Inputs]) -> RouterLoss | None:
        """None if the model has no such loss, or takes it over the whole step by itself."""
        if self._count == 1:
            return None
        # Ranks that gather weights together must all count. Copies of the weights meet only in a backward.
        axes = "shard", "tp", *["replicate"] * torch.is_grad_enabled()
        groups = [group for group in (*map(self._weight_mesh.get_group, axes), self._peers.group) if group.size() > 1]
        has_one = has_router_loss(self._ring, self.model, parts, groups, self._device)
        return RouterLoss(self._ring, self._peers, self._device) if has_one else None
