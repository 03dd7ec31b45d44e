"""What ringspan keeps beside a transformers model. Every interceptor on the model has this one object."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ringspan import remedies
from ringspan.comm.agreement import outline, require_agreement
from ringspan.comm.host_link import any_rank, gather_on_host
from ringspan.comm.timeline import named
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.nn.averaging import Averaging
from ringspan.nn.gathering import any_gathers
from ringspan.nn.intercept import plain_method, swapped
from ringspan.nn.randomness import adopt_random_state, random_state
from ringspan.options import Options
from ringspan.sharded import ShardedTensor
from ringspan_patches.features.latent.deferral import defer_expansions
from ringspan_patches.features.latent.route import sends_latents
from ringspan_patches.features.media.encoders import encoders_of
from ringspan_patches.features.prefixes.sharing import Sharing
from ringspan_patches.features.reporting import WorkCounter
from ringspan_patches.model import embeddings as families
from ringspan_patches.model.attention import RingConfig, naming_the_ring
from ringspan_patches.model.batch import tokens_of
from ringspan_patches.model.call import Step
from ringspan_patches.model.keywords import CACHE_NAMES, REFUSALS
from ringspan_patches.model.padding import refuse_peculiar_layers
from ringspan_patches.model.probe.checks import Findings
from ringspan_patches.model.probe.findings import FindingsCache
from ringspan_patches.model.registry import undeclared_hooks, undeclared_modules
from ringspan_patches.model.shard import Shard
from ringspan_patches.model.survey import Survey
from ringspan_patches.model.weight_hooks import agree_on_weight_hooks, watch_weights

_COMPARED = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cu_seq_lens_q"),
    *("labels", "shift_labels", "num_items_in_batch", "token_type_ids"),
)

# What may hold on some ranks only, such as that a module has a hook, and must send all of them the same way.
Question = Callable[[Step], bool]


class Unsharded:
    """Every rank runs all tokens of the call, because it decodes with a K/V cache."""


@dataclass(frozen=True)
class HeadAlone:
    """Only the head runs. In place of the decoder's work, the model gets these outputs."""

    outputs: Any


class ModelOnRing:
    def __init__(self, root: nn.Module, path: list[Any], transport: Transport, options: Options) -> None:
        """`path` is the transformers models from the outermost down to the decoder. `root` is or wraps the first."""
        self.root, self.path, self.transport, self.options = root, path, transport, options
        self.model, self.decoder = path[0], path[-1]
        self.running: Step | Unsharded | HeadAlone | None = None
        # Whoever spreads the weights over the ranks fills these in.
        self.averaging = Averaging()
        self.replicas: Transport | None = None  # one rank of each ring, if there are several
        self.tensor_parallel: Transport | None = None
        self.summing_over_tp: Callable[[Tensor], Tensor] | None = None
        self.is_pipeline_stage = False
        self.part_calls: Any = None  # the hooks that let parts of the model be called by hand
        self.optional_modules: set[nn.Module] = set()  # those that a rank's tokens may skip
        self.pipeline_computes_padding = False  # its stages must agree, so it decides for all calls of a step
        self.counter = WorkCounter(self.model, self.decoder, transport.size)
        self.checks: list[Callable[[Step], None]] = []  # at the start of each step
        self.after_forward: Callable[[Shard], None] | None = None
        self.equip: Callable[[ModelOnRing], None] | None = None  # gives new modules their interceptors
        self.only_a_trainer_reads = False  # the outputs of the next forward
        self.trainer_needs_whole_outputs = False  # a function of the user's that it calls has shown that
        self.until_the_next_step = ExitStack()
        self.sharing = Sharing(self)
        self._findings = FindingsCache()

    @contextmanager
    def run(self, activity: Step | Unsharded | HeadAlone) -> Iterator[None]:
        before, self.running = self.running, activity
        try:
            yield
        finally:
            self.running = before

    @contextmanager
    def step(self, inputs: Mapping[str, Any], questions: Mapping[str, Question] | None = None) -> Iterator[Step | None]:
        """Around a forward of the whole model. It yields None for one that must run unsharded.

        The `questions` are settled as the ranks compare their inputs, and their answers are in `step.on_any_rank`.
        """
        if isinstance(self.running, Unsharded):
            yield None
        elif _is_decoding(inputs, may_start=not (self.is_pipeline_stage or inputs.get("_wanted") == "layers")):
            with self.unsharded():
                yield None
        else:
            step = self._begin(inputs, questions or {})
            with self.run(step), step.cleanup:
                yield step

    @contextmanager
    def joined(self, inputs: Mapping[str, Any]) -> Iterator[Step | None]:
        """Around a forward of a part of the model: the step that it belongs to, or one of its own."""
        if isinstance(self.running, Step):
            yield self.running
        else:
            with self.step(inputs) as step:
                yield step

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """The model as it was, for generation."""
        with self.run(Unsharded()), ExitStack() as stack:
            for layer in self.decoder.modules():
                if isinstance(view := vars(layer).get("config"), RingConfig):
                    stack.enter_context(swapped(layer, "config", view.plain))
            yield

    def naming_the_ring(self, survey: Survey) -> AbstractContextManager[None]:
        return naming_the_ring(survey.decoder_modules)

    @torch.compiler.disable
    def shard(self, step: Step, inputs: Mapping[str, Any], may_share: bool = False) -> Shard:
        """Lay the decoder's arguments out over the ring, or refuse them or the model."""
        if step.runs_own_code:
            self._compare_ranks(step, inputs)
            self.follow_the_first_ranks_draws(step.device)  # for a head with dropout
        step.check(inputs)
        latent_layers = defer_expansions(step.survey.in_decoder)
        findings = self.findings(step, inputs)
        batch = step.read(inputs, findings, skip_padding=not self.computes_padding(step))
        if has_padding := batch.is_key is not None:
            refuse_peculiar_layers(step)
        forest = self.sharing.forest(step, batch, inputs, findings) if may_share else None
        with named("layout"):
            shard = step.lay_out(batch, tokens_of(inputs).device, forest)
        if latent_layers and not has_padding:  # only expanded keys can hide it
            shard.sends_latents = sends_latents(self, latent_layers, shard)
            shard.summing_over_tp = self.summing_over_tp
        return shard

    def computes_padding(self, step: Step) -> bool:
        if self.is_pipeline_stage:
            return self.pipeline_computes_padding
        return step.may_read_padding or step.labels_need_padding

    def shard_of_all_slots(self, step: Step, inputs: Mapping[str, Any]) -> Shard:
        """For the general path. Undeclared code may read any position, so padding is computed and nothing is shared."""
        if step.runs_own_code:
            self._compare_ranks(step, inputs)
        step.check(inputs)
        unprobed = Findings([], next(families.position_rules(self.decoder.config)), separates_documents=True)
        with named("layout"):
            return step.lay_out(step.read(inputs, unprobed, skip_padding=False), tokens_of(inputs).device, None)

    def findings(self, step: Step, inputs: Mapping[str, Any]) -> Findings:
        """The probe's, which runs now if it has not yet. `inputs` are the decoder's."""
        return self._findings.look_up(self.decoder, plain_method(self.decoder), step.survey, inputs)

    def probes_objection(self) -> str | None:
        """Why the probe has sent this model's stock code down the general path, if it has."""
        return self._findings.objection()

    def has_undeclared_code(self, device: torch.device) -> bool:
        """Or a hook, in the decoder of any rank that must make the same calls as this one."""
        modules = list(self.decoder.modules())
        found = undeclared_modules(modules, self.decoder.config._attn_implementation or "eager")
        holds = self.on_any_rank(bool(found) or any(map(undeclared_hooks, modules[1:])), device)
        return any_rank([holds], replicas, device)[0] if (replicas := self.replicas_in_step()) else holds

    def arguments_of_decoder(self) -> set[str]:
        return set(inspect.signature(plain_method(self.decoder)).parameters)

    def gathers_weights(self) -> bool:
        """As under FSDP or ZeRO-3. Every forward then needs all ranks that share them."""
        return any_gathers(self.root.modules())

    def replicas_in_step(self) -> Transport | None:
        """One rank of each ring, if they gather weights together and so must call the same modules."""
        return self.replicas if self.replicas is not None and self.gathers_weights() else None

    def device_for(self, inputs: Mapping[str, Any]) -> torch.device:
        """That of the messages. Offloaded weights wait on the CPU, which NCCL cannot reach."""
        on_device = (x for x in inputs.values() if isinstance(x, Tensor) and not x.is_cpu)
        return next(on_device, next(self.model.parameters())).device

    def encoder_weights(self) -> list[Tensor]:
        """Those that only images, video or audio use."""
        around = [module for module in self.path if module.config is not self.decoder.config]
        head = self.model.get_output_embeddings()
        holders = [each for module in around for each in (module, *encoders_of(module, self.path, head))]
        return [weight for holder in holders for weight in holder.parameters(recurse=False)]

    def on_any_rank(self, holds: bool, device: torch.device) -> bool:
        """Whether something holds on any rank that works on this batch."""
        for ranks in filter(None, (self.transport, self.tensor_parallel)):
            (holds,) = any_rank([holds], ranks, device)
        return holds

    def follow_the_first_ranks_draws(self, device: torch.device) -> None:
        """So that a draw on a plain tensor, such as whether to skip a layer, is one draw for the whole ring."""
        if device.type != "meta" and not (first := self.first_ranks(mine := random_state(device), device)).equal(mine):
            adopt_random_state(first, device)

    def first_ranks(self, value: Tensor, device: torch.device) -> Tensor:
        """The value of the first rank that works on this batch, on all of them. `device` is that of the messages."""
        moment = "to follow the first rank"
        for ranks in filter(None, (self.transport, self.tensor_parallel)):
            values = gather_on_host(value, ranks, device, moment) if value.is_cpu else ranks.all_gather(value, moment)
            value = values[0]
        return value

    @torch.compiler.disable
    def _begin(self, inputs: Mapping[str, Any], questions: Mapping[str, Question]) -> Step:
        self.until_the_next_step.close()
        survey = Survey(self.root, self.decoder)
        if self.equip and not self._findings.is_current(survey):
            self.equip(self)
            self._findings.restart(survey)
        device = self.device_for(inputs)
        is_nested = isinstance(self.running, Step)  # the model calls itself, and its config may name the ring by now
        attention = self.running.attention if is_nested else self.decoder.config._attn_implementation or "eager"  # type: ignore[union-attr]
        undeclared = undeclared_modules(survey.decoder_modules, attention)
        step = Step(inputs, self.decoder, survey, self.transport, self.options, device, attention, undeclared)
        step.shards_outputs = self.options.outputs == "sharded" and self.transport.size > 1
        for check in self.checks:
            check(step)
        unknown = next(iter(undeclared), None) or next(filter(undeclared_hooks, survey.in_decoder), None)
        watched = watch_weights(self, survey)
        has_weight_hooks = sum(each.take_over_hooks() for each in watched) > 0
        answers = [unknown is not None, has_weight_hooks, *(question(step) for question in questions.values())]
        if self.tensor_parallel:
            answers = any_rank(answers, self.tensor_parallel, device)
        step.is_general, has_weight_hooks, *answers = self._compare_ranks(step, inputs, answers)
        agree_on_weight_hooks(self, watched, has_weight_hooks, device)
        step.on_any_rank = dict(zip(questions, answers, strict=True))
        if replicas := self.replicas_in_step():  # only the fast path probes the model, which gathers its weights
            (step.is_general,) = any_rank([step.is_general], replicas, device)
        if step.is_general and (self.tensor_parallel or self.is_pipeline_stage):
            raise _refusal_under_tp_or_pp(survey, unknown, unknown in undeclared)
        return step

    def _compare_ranks(self, step: Step, inputs: Mapping[str, Any], flags: Sequence[bool] = ()) -> list[bool]:
        """In one collective, which also tells whether each of the `flags` is set on any rank."""

        def comparable(value: Any) -> object:
            if isinstance(value, ShardedTensor):  # such as a teacher's logits: no two ranks hold the same values
                return outline(value)
            return value if isinstance(value, Tensor | int | float | None) else type(value).__name__

        values = {name: comparable(inputs.get(name)) for name in _COMPARED}
        given = {name: value for name, value in sorted(inputs.items()) if value is not None}
        # Such as pixels, or the targets of the user's own head.
        further = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.ndim and name not in values}
        # Switches such as output_hidden_states decide which messages a rank sends.
        kinds = [(name, name in further, isinstance(x, bool) and x) for name, x in given.items()]
        values["their other arguments"] = kinds
        values["training mode or torch.no_grad"] = self.decoder.training, torch.is_grad_enabled()
        values |= {name: comparable(x) for name, x in further.items()}
        return require_agreement(values, self.transport, step.device, _same_batch(), step.copies, flags)


def _refusal_under_tp_or_pp(survey: Survey, module: nn.Module | None, is_undeclared: bool) -> UnsupportedError:
    what = "runs code that ringspan does not know" if is_undeclared else "has a hook"
    return UnsupportedError(
        f"{'A module on another rank' if module is None else survey.names[module]} {what}. Under tensor or pipeline "
        "parallelism it would see only a part of the features or of the layers. Use cp alone, remove the hook, or, "
        "if the class treats each token and each head by itself, pass it to ringspan.declare."
    )


def _same_batch() -> str:
    return f"Give every rank of a ring the same whole batch: {remedies.same_batch()}"


def _is_decoding(inputs: Mapping[str, Any], may_start: bool) -> bool:
    """A K/V cache holds whole rows, so a call that wants one runs unsharded on each rank. A pipeline returns none."""
    has_cache = any(inputs.get(name) is not None for name in CACHE_NAMES)
    if has_cache and torch.is_grad_enabled():
        raise UnsupportedError(REFUSALS["cache"])
    return has_cache or (may_start and inputs.get("use_cache") is True and not torch.is_grad_enabled())


def ring_of(model: nn.Module) -> ModelOnRing | None:
    """For a transformers model itself, not for a wrapper around one."""
    return vars(model).get("_ringspan")
