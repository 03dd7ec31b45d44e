"""`ringspan.pipeline`: a step over micro-batches, on one stage or several."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from transformers.loss.loss_utils import ForCausalLMLoss

from ringspan.comm import timeouts
from ringspan.comm.host_copies import HostCopies, upload_all
from ringspan.comm.mesh import device_of, stage_group
from ringspan.comm.transport import GroupTransport
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan.nn.randomness import undoing_draws
from ringspan.nn.state import leaving_no_trace
from ringspan.nn.weights import ModelPart
from ringspan.options import OptionArguments
from ringspan_patches.model.batch import on_host, read_by_the_host
from ringspan_patches.model.head.logprobs import token_logprobs
from ringspan_patches.model.locate import has_decoder, transformers_model
from ringspan_patches.model.registry import forward_author
from ringspan_patches.parallel.parallelize import Placement
from ringspan_patches.parallel.pipeline.microbatches import Inputs, microbatches
from ringspan_patches.parallel.pipeline.router_loss import (
    RouterLoss,
    has_router_loss,
    refuse_unannounced,
    wants_router_logits,
)
from ringspan_patches.parallel.pipeline.schedule import StageSchedule
from ringspan_patches.parallel.pipeline.stage import StageLayers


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
        self._router_loss: RouterLoss | None = None  # this step's, if it must be split
        self._scores: list[Tensor] | None = None  # the micro-batches' log-probabilities, while they are asked for
        self._computes_padding: bool | None = None  # in this step, where several stages must agree on it
        inner, stage = transformers_model(self.model), None
        if self.stages > 1:
            number = placement.mesh.get_local_rank("pp")
            stage = StageLayers(inner, number, self.stages, placement.compute_dtype or inner.dtype)
        self._ring = placement.apply(self)
        self._peers = GroupTransport(stage_group(placement.mesh))
        self._peers.all_gather(torch.zeros(1, device=self._device))  # NCCL needs all ranks in a group's first call
        self._schedule = StageSchedule(self, self._ring, stage, self._peers, self._device) if stage else None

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
            if self._schedule is None:
                return self._loss(next(self._pending))
            if not measure:
                return self._schedule.run_stage(next(self._pending), received, self._layers, self._loss)
            self._schedule.measure(measure)
        return None

    def _split(self, batch: Inputs | Sequence[Inputs]) -> Sequence[Inputs]:
        """The micro-batches, on the device and checked by all stages."""
        is_whole = isinstance(batch, Mapping)
        given = [cast(Inputs, batch)] if is_whole else cast(Sequence[Inputs], batch)
        copies = HostCopies(x for part in given for x in read_by_the_host(part).values())
        given = [on_host(part, copies) for part in given]
        if self._schedule:
            self._schedule.require_the_same_batch(given)
        parts = microbatches(given[0] if is_whole else given, self._count, self._ring.decoder.config.vocab_size)
        if self._schedule:
            self._computes_padding = self._schedule.needs_padding(parts)
        parts = [upload_all(part, self._device) for part in parts]
        if self._schedule:
            self._schedule.prepare(parts)
        return parts

    def _run(self, parts: Sequence[Inputs]) -> Tensor:
        """One pass over the micro-batches. All stages get the sum of their losses."""
        self._pending = iter(parts)
        if self._schedule:
            return self._schedule.run(self._count)
        return torch.stack([self._accumulate() for _ in parts]).sum()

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

    def _split_router_loss(self, parts: Sequence[Inputs]) -> RouterLoss | None:
        """None if the model has no such loss, or takes it over the whole step by itself."""
        if self._count == 1:
            return None
        # Ranks that gather weights together must all count. Copies of the weights meet only in a backward.
        axes = "shard", "tp", *["replicate"] * torch.is_grad_enabled()
        groups = [group for group in (*map(self._weight_mesh.get_group, axes), self._peers.group) if group.size() > 1]
        has_one = has_router_loss(self._ring, self.model, parts, groups, self._device)
        return RouterLoss(self._ring, self._peers, self._device) if has_one else None
