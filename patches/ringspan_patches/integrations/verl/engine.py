"""An engine config that selects the ring, and the two engines that it selects.

The config and the engines are in one module, so a worker that unpickles the first has registered the others.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from verl.utils import tensordict_utils, torch_functional
from verl.utils.device import get_device_id
from verl.workers.config import FSDPEngineConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead, FSDPEngineWithValueHead
from verl.workers.engine.utils import postprocess_batch_func, prepare_micro_batches

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import swapped
from ringspan.nn.loss import IGNORED, token_losses
from ringspan.options import Options, check_size
from ringspan_patches.integrations.pool import start_pool
from ringspan_patches.integrations.ring import start_ring
from ringspan_patches.integrations.verl.groups import ignores_micro_batches, regroup
from ringspan_patches.model.head.scores import Scoring
from ringspan_patches.model.provenance import authors
from ringspan_patches.parallel.wrappers import watch_for_a_wrapper

_BACKEND, _DEVICES = "ringspan", ["cuda", "cpu"]


@dataclass
class RingConfig(FSDPEngineConfig):
    """Takes the place of verl's `FSDPEngineConfig`, and has all of its fields. The weights are sharded by FSDP2.

    Attributes:
        cp: The number of ranks that share each micro-batch, or "dynamic".
        options: See the manual's options, or `help(ringspan.options.Options)`.
        group_prompts: Reorder a mini-batch so that the sequences with the same prompt are in one forward pass.
    """

    cp: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    group_prompts: bool = True

    def __post_init__(self) -> None:
        check_size(self.cp)
        if Options.parse(self.options).expert_parallel > 1:
            raise UnsupportedError("verl shards the experts itself, so leave the option expert_parallel out.")

    @property
    def strategy(self) -> str:
        """verl looks its engine up by this name, so no engine without a ring ever gets this config."""
        return _BACKEND

    @strategy.setter
    def strategy(self, name: str) -> None:
        if name not in ("fsdp", "fsdp2", _BACKEND):
            raise UnsupportedError(f"The ring cannot be combined with strategy={name}. Set strategy=fsdp2.")

    def for_verl(self) -> Any:
        values = {each.name: getattr(self, each.name) for each in fields(FSDPEngineConfig)}
        return FSDPEngineConfig(**values | {"strategy": "fsdp2", "pad_to_length": False})  # the ring needs no buckets


@EngineRegistry.register(model_type="language_model", backend=_BACKEND, device=_DEVICES)
class RingEngine(FSDPEngineWithLMHead):
    """To verl, a ring is one data-parallel rank. With "dynamic", it sees ordinary data parallelism."""

    def __init__(self, model_config: Any, engine_config: RingConfig, **configs: Any) -> None:
        _check(model_config, engine_config)
        self._group_prompts, self._is_dynamic = engine_config.group_prompts, engine_config.cp == "dynamic"
        self._cp = 1 if self._is_dynamic else engine_config.cp
        options = {**engine_config.options, "skip_padding": True}  # verl cuts it from all outputs
        self._ranks: Any
        self._dp_group: Any
        if self._is_dynamic:
            self._ranks, self._dp_group = start_pool(True, options, "mesh"), dist.group.WORLD
        else:
            self._ranks = start_ring(self._cp, 1, options, torch.empty(0, device=get_device_id()).device, "mesh")
            self._dp_group = self._ranks.peers.group
        super().__init__(model_config=model_config, engine_config=engine_config.for_verl(), **configs)

    def get_data_parallel_group(self) -> Any:
        return self._dp_group

    def get_data_parallel_rank(self) -> int:
        return dist.get_rank(self._dp_group)

    def get_data_parallel_size(self) -> int:
        return dist.get_world_size(self._dp_group)

    def is_mp_src_rank_with_outputs(self) -> bool:
        return self._is_dynamic or self._ranks.transport.rank == 0

    def _build_module(self) -> nn.Module:
        """Without verl's fused head, which replaces the forward of the model's class. The ring's head runs in tiles."""
        unfused = copy(self.model_config)
        vars(unfused)["use_fused_kernels"] = False
        with swapped(self, "model_config", unfused):
            module = super()._build_module()
        if hasattr(module, "v_head"):
            raise UnsupportedError(
                "A critic on the ring needs a model that transformers has a class for token classification of, and "
                "this one got TRL's value head. Leave ringspan.verl.RingConfig out for the critic."
            )
        return module

    def _build_fsdp_module(self, module: nn.Module) -> nn.Module:
        with _knowing_the_machine():
            (self._on_ring,) = self._ranks.attach(module)
        if not self._is_dynamic:  # a pool watches already
            watch_for_a_wrapper(self._on_ring)
        self._refuse_verls_forward()
        return super()._build_fsdp_module(module)

    def _refuse_verls_forward(self) -> None:
        """Another engine in this process may replace it at any time."""
        if any(name.startswith("verl.") for name in authors(type(self._on_ring.model).forward)):
            raise UnsupportedError(
                "An engine without the ring, such as the reference model's, has put verl's fused forward into the "
                "class of a model on the ring. Give ringspan.verl.RingConfig to actor_rollout_ref.ref.fsdp_config and "
                "actor_rollout_ref.actor.fsdp_config alike, or set actor_rollout_ref.model.use_fused_kernels=False."
            )

    def forward_backward_batch(self, data: Any, loss_function: Callable | None, forward_only: bool = False) -> Any:
        self._refuse_verls_forward()
        for name in "distillation_use_topk", "distillation_only", "score_centering":
            if _setting(data, name):
                raise UnsupportedError(f"The ring does not give verl the logits that {name} reads. Turn that off.")
        group, count = self._dp_group, data["loss_mask"].sum().to(get_device_id())
        dist.all_reduce(count, group=group)
        tensordict_utils.assign_non_tensor(
            data, sp_size=self._cp, dp_size=group.size(), batch_num_tokens=count.item(), use_fused_kernels=False
        )
        may_move = self._group_prompts and self._on_ring.options.share_prefixes
        may_move = may_move and ignores_micro_batches(loss_function, data)
        moved = regroup(data, group, self._is_dynamic) if may_move else None
        micro_batches, order = (moved.micro_batches, None) if moved else prepare_micro_batches(data, group)

        results, keeps_outputs = [], forward_only or _setting(data, "return_model_output")
        for left, micro_batch in zip(reversed(range(len(micro_batches))), micro_batches, strict=True):
            with torch.no_grad() if forward_only else self._gradient_sync_context(is_last_micro_batch=not left):
                loss, result = self.forward_step(micro_batch, loss_function, forward_only)
                if not forward_only:
                    (self.scaler.scale(loss) if self.scaler else loss).backward()
            results.append(result if keeps_outputs else result | {"model_output": {}})
        if not moved:
            return postprocess_batch_func(results, order, data)
        outputs = moved.to_owners([result.pop("model_output") for result in results])
        return postprocess_batch_func(results, None, data) | {"model_output": outputs}

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, notes = super().prepare_model_inputs(micro_batch)
        if self.model_config.model_type != "language_model":
            return inputs, notes
        lengths = micro_batch["input_ids"].offsets().diff().cpu()
        temperatures = torch.as_tensor(micro_batch["temperature"], dtype=torch.float32).cpu().clamp(min=1e-8)
        # As integers, by which the ring can tell that two rows ask the same of a shared token.
        bits = temperatures.view(torch.int32).long().expand(len(lengths)).repeat_interleave(lengths)
        asked = [notes["input_ids_rmpad_rolled"].cpu(), bits]
        if inputs["attention_mask"] is None:
            targets, bits = (x[None] for x in asked)
        else:
            targets, bits = (pad_sequence(list(x.split(lengths.tolist())), True, IGNORED) for x in asked)
        names = ["log_probs", *(x for x in ("entropy", "sum_pi_squared") if _setting(micro_batch, f"calculate_{x}"))]
        scoring = Scoring(partial(self._scores, names), targets, bits.to(inputs["input_ids"].device))
        return inputs | scoring.keywords(), notes | {"names": names, "mask": inputs["attention_mask"]}

    @staticmethod
    def _scores(names: list[str], logits: Tensor, targets: Tensor, bits: Tensor) -> Tensor:
        temperatures = bits.int().view(torch.float32).where(bits > 0, 1.0)
        logits = logits.float() / temperatures[:, None]
        formulas = {
            "log_probs": lambda logits: -token_losses(logits, targets),
            "entropy": torch_functional.entropy_from_logits,
            "sum_pi_squared": torch_functional.calculate_sum_pi_squared_from_logits,
        }
        return torch.stack([formulas[name](logits) for name in names], dim=1)

    def prepare_model_outputs(self, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any) -> Any:
        mask, offsets = output_args["mask"], micro_batch["input_ids"].offsets()
        scores = output.scores[0] if mask is None else output.scores[mask.bool()]
        return {
            name: torch.nested.nested_tensor_from_jagged(values.contiguous(), offsets)
            for name, values in zip(output_args["names"], scores.unbind(1), strict=True)
        }


@EngineRegistry.register(model_type="value_model", backend=_BACKEND, device=_DEVICES)
class RingCriticEngine(FSDPEngineWithValueHead, RingEngine):
    """verl's own code reads the values, which are one number for each token."""


def _setting(data: Any, name: str) -> Any:
    return tensordict_utils.get_non_tensor_data(data, name, False)


def _check(model: Any, engine: RingConfig) -> None:
    if (size := engine.ulysses_sequence_parallel_size) > 1:
        raise UnsupportedError(
            f"ulysses_sequence_parallel_size={size} cannot be combined with the ring, as both cut the sequence. "
            "Set it to 1. The ring's own all-to-all over heads is the option head_parallel."
        )
    if engine.batch_invariant:
        raise UnsupportedError("On the ring, rounding depends on the rest of the batch. Set batch_invariant=False.")
    if model.enable_activation_offload:
        raise UnsupportedError(
            "enable_activation_offload cannot be combined with the ring. Use the ring's option offload instead."
        )
    if hasattr(model.hf_config, "vision_config") or model.hf_config.get_text_config() is not model.hf_config:
        raise UnsupportedError(
            f"Under verl, the ring serves only text models, and {model.hf_config.model_type} has an encoder: verl "
            "replaces the code of such models. Leave ringspan.verl.RingConfig out."
        )


@contextmanager
def _knowing_the_machine() -> Iterator[None]:
    """A pool keeps sequences on their machine, whose size verl's Ray workers have under another name."""
    before = os.environ.get("LOCAL_WORLD_SIZE")
    if size := os.environ.get("RAY_LOCAL_WORLD_SIZE"):
        os.environ["LOCAL_WORLD_SIZE"] = size
    try:
        yield
    finally:
        os.environ.pop("LOCAL_WORLD_SIZE", None)
        os.environ.update({} if before is None else {"LOCAL_WORLD_SIZE": before})
