"""Choosing a rung of the ladder for each batch, with the other ranks, and running the layers on it."""

from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ringspan.comm.host_link import gather_on_host
from ringspan.comm.host_memory import Offloader
from ringspan.costs.hardware import GIB
from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import intercept_once, swapped
from ringspan.planner.auto.corrections import Correction
from ringspan.planner.auto.footprint import Footprint, Load, footprints
from ringspan.planner.auto.ladder import Rung, ladder
from ringspan.planner.auto.live import budget_of, load_of, local_bytes, shape_of, trained_weights
from ringspan_patches.features.recompute import ChosenForward, LayerChoice
from ringspan_patches.features.tiles import allow_tiles, tiles_of
from ringspan_patches.model.call import Step
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.shard import Shard

_MARGIN = 1.05  # on what a step adds, because batches of one size differ in their documents and their routing
_ADAM_STATES = 2
_KERNEL_CHECK = 32 * 2**20  # bytes, for the test that an attention kernel takes at its first use
_LARGER_RINGS = [2**power for power in range(1, 11)]  # as multiples of the present one


@dataclass(eq=False)
class _Forward:
    """One whose backward is yet to end. Its graph keeps it alive."""

    rung: Rung
    modelled: Footprint
    device: torch.device
    allocated: int  # before it
    peak: int  # the device's, before it
    left: float  # the bytes that it has left for the backward
    is_in_backward: bool = False


class AutoMemory(Feature):
    def __init__(self, ring: ModelOnRing) -> None:
        self._ring, self._shape = ring, shape_of(ring.model)
        if not ring.decoder.supports_gradient_checkpointing:
            raise UnsupportedError(
                f"The option `memory` needs activation checkpointing, which {type(ring.decoder).__name__} does not "
                "support. Leave it out."
            )
        self.rung: Rung | None = None  # the latest choice
        self._layers: list[nn.Module] = []
        self._interceptor = ChosenForward()
        self._saved = Correction(caution=2)
        self._workspace = {kind: Correction(caution=2) for kind in ("saving", "recomputing", "tiled")}
        self._running: _Forward | None = None
        self._waiting: WeakSet[_Forward] = WeakSet()
        self._forwards_per_backward: int | None = None  # the most so far

    def equip(self, modules: list[nn.Module]) -> None:
        self._layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        for layer in self._layers:
            intercept_once(layer, self._interceptor)

    def before_layers(self, step: Step, shard: Shard) -> None:
        self._running = None
        if not (step.decoder.training and torch.is_grad_enabled()):
            return
        if any("checkpoint_fn" in vars(module) for module in step.survey.decoder_modules):
            raise ValueError(
                "The option `memory` chooses which layers to checkpoint, but torch's checkpoint wrapper is on them "
                "already. Turn off FSDP's activation_checkpointing, or leave `memory` out."
            )
        device, load = shard.device, load_of(self._ring, self._shape, step, shard)
        kv_heads = self._shape.kv_heads // (load.tp * step.options.head_parallel)
        rungs = ladder(step.options, self._shape.layers, kv_heads)
        modelled = footprints(load, rungs)
        allocated = torch.cuda.memory_allocated(device) if device.type == "cuda" else self._modelled_state(step, load)
        number = self._choose(step, load, rungs, modelled, allocated)

        self.rung, footprint = rungs[number], modelled[number]
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        self._running = _Forward(self.rung, footprint, device, allocated, peak, footprint.checkpoints + footprint.saved)
        self._apply(step, shard, self._running)

    before_general_layers = before_layers

    def after_layers(self, step: Step, shard: Shard) -> None:
        forward, self._running = self._running, None
        if forward is None:
            return
        self._waiting.add(forward)
        if forward.device.type == "cuda":
            forward.left = torch.cuda.memory_allocated(forward.device) - forward.allocated
            # Weights that FSDP frees meanwhile must not pass for activations that were never saved.
            saved = max(forward.left - forward.modelled.checkpoints, forward.modelled.saved / 4)
            self._saved.note(forward.modelled.saved, saved)

    # Choosing

    def _modelled_state(self, step: Step, load: Load) -> int:
        """Where the device reports nothing: the weights, their gradients, AdamW's state and earlier forwards."""
        training = (1 + _ADAM_STATES) * local_bytes(trained_weights(step)) - load.new_gradients
        return local_bytes(step.survey.root.parameters()) + training + int(sum(each.left for each in self._waiting))

    def _choose(self, step: Step, load: Load, rungs: list[Rung], modelled: list[Footprint], allocated: int) -> int:
        """The first rung that surely fits on all ranks, or else the leanest, if that may fit."""
        budget, reports = budget_of(step.options.memory, step.device), step.device.type == "cuda"
        # Before any backward, leave room for a second forward, as DPO's is, and for all that comes only once.
        later_forwards = max(0, (self._forwards_per_backward or 2) - len(self._waiting) - 1)
        is_first = reports and self._forwards_per_backward is None
        later_state = (_ADAM_STATES * load.new_gradients + _KERNEL_CHECK) * is_first
        at_most = partial(self._at_most, later_forwards=later_forwards, reports=reports)
        most = [allocated + later_state + each for each in map(at_most, rungs, modelled)]
        least = [allocated + each for each in map(self._at_least, rungs, modelled)]
        worst = self._most_of_any_rank([[each / budget for each in needs] for needs in (most, least)], step.device)
        if (fitting := (worst[0] <= 1).nonzero()).numel():
            return int(fitting[0])
        if worst[1].min() <= 1:
            return int(worst[1].argmin())
        cp = self._cp_that_fits(load, rungs, budget - allocated)
        figures = [[load.tokens, min(least) / GIB, allocated / GIB, cp]]
        tokens, needed, state, cp = self._most_of_any_rank(figures, step.device)[0].tolist()
        remedy = f"It needs cp={cp:.0f}, or fewer tokens."
        if cp == torch.inf:
            remedy = "No cp is enough: shard the weights further, or raise the budget."
        raise UnsupportedError(
            f"This batch does not fit the memory budget of {budget / GIB:.3g} GiB. With checkpointing, tiles and "
            f"offload, {tokens:,.0f} tokens on a rank take {needed:.3g} GiB, of which {state:.3g} GiB are in use "
            f"already. {remedy}"
        )

    def _at_most(self, rung: Rung, modelled: Footprint, later_forwards: int, reports: bool) -> float:
        checkpoints, saved, workspace = modelled
        if reports:
            saved, workspace = self._saved.at_most(saved), self._workspace_of(rung).at_most(workspace)
        return _MARGIN * ((1 + later_forwards) * (checkpoints + saved) + workspace)

    def _at_least(self, rung: Rung, modelled: Footprint) -> float:
        return _MARGIN * (modelled.checkpoints + modelled.saved + self._workspace_of(rung).at_least(modelled.workspace))

    def _workspace_of(self, rung: Rung) -> Correction:
        """The fullest moment differs between these kinds, so a report on one says little about another."""
        if rung.checkpointed < self._shape.layers:
            return self._workspace["saving"]
        return self._workspace["tiled" if rung.options.tile_tokens else "recomputing"]

    def _cp_that_fits(self, load: Load, rungs: list[Rung], room: float) -> float:
        for factor in (1, *_LARGER_RINGS):
            spread = replace(load, cp=load.cp * factor, tokens=-(-load.tokens // factor))
            if min(map(self._at_least, rungs, footprints(spread, rungs))) <= room:
                return spread.cp
        return torch.inf

    def _most_of_any_rank(self, mine: list[list[float]], device: torch.device) -> Tensor:
        ring, most = self._ring, torch.tensor(mine, dtype=torch.float64, device="cpu")
        for ranks in filter(None, (ring.transport, ring.tensor_parallel, ring.replicas)):
            if ranks.size > 1 and device.type != "meta":
                most = gather_on_host(most, ranks, device, "to choose what to recompute").amax(0)
        return most

    # Running

    def _apply(self, step: Step, shard: Shard, forward: _Forward) -> None:
        options, checkpointed = forward.rung.options, set(self._layers[: forward.rung.checkpointed])
        recomputed = {module for layer in checkpointed for module in layer.modules()}
        shard.configure(options, Offloader() if options.offload else None, bool(checkpointed), recomputed)
        if options.tile_tokens:
            allow_tiles(step.decoder)
            step.cleanup.enter_context(tiles_of(options.tile_tokens))  # for the final norm
        choice = LayerChoice(checkpointed, options.tile_tokens, partial(self._on_backward, forward))
        step.cleanup.enter_context(swapped(self._interceptor, "choice", choice))
        for layer in self._layers:  # transformers 5.17 reads its switch before the interceptor is reached
            step.cleanup.enter_context(swapped(layer, "gradient_checkpointing", False))

    def _on_backward(self, forward: _Forward, _: Tensor) -> None:
        if not forward.is_in_backward:
            forward.is_in_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._after_backward, forward))

    def _after_backward(self, forward: _Forward) -> None:
        if forward not in self._waiting:  # it has shared this backward with another forward
            return
        together = [each for each in self._waiting if each.is_in_backward]
        is_first = self._forwards_per_backward is None  # its peak may be that of work which is never repeated
        self._forwards_per_backward = max(self._forwards_per_backward or 1, len(together))
        if forward.device.type == "cuda" and len(self._waiting) == 1:
            # The peak statistics are the user's, so this step's peak shows only if it is a new record.
            peak, modelled = torch.cuda.max_memory_allocated(forward.device), forward.modelled
            left = forward.left if modelled.saved else modelled.checkpoints
            workspace = max(peak - forward.allocated - left, modelled.workspace)
            self._workspace_of(forward.rung).note(modelled.workspace, workspace, peak > forward.peak and not is_first)
        self._waiting -= set(together)
