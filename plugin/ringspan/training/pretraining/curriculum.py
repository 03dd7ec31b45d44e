"""`training.Curriculum`: a run as a list of stages."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from types import TracebackType

import torch
from transformers import AutoTokenizer

from ringspan.comm import timeouts
from ringspan.comm.failures import fail_on_all_ranks
from ringspan.comm.mesh import init_mesh
from ringspan.files import storage
from ringspan.options import Options
from ringspan.training.checkpoints.store import set_aside_damaged
from ringspan.training.launcher import end_with_torchrun
from ringspan.training.pretraining import corpus
from ringspan.training.pretraining.architecture import router_keywords
from ringspan.training.pretraining.console import say
from ringspan.training.pretraining.exporting import is_exported
from ringspan.training.pretraining.meshes import check_mesh, release
from ringspan.training.pretraining.migration import in_its_order, read_record
from ringspan.training.pretraining.output import RunOutput
from ringspan.training.pretraining.plan import StagePlan, plan_stages
from ringspan.training.pretraining.settings import PretrainSettings, naming_the_stage, stage_settings
from ringspan.training.pretraining.stage import Stage


class Curriculum:
    """The stages that a run has left to do. Every rank must make it, and iterate over it.

    Making it starts torch.distributed, claims the output, reads the newest sound checkpoint's record, tokenizes the
    data and checks every stage. The end of a `with` block around the run writes its status, and frees the output.
    Rank 0 prints what each stage will do, and which value holds where the settings differ from the checkpoint's.

    Args:
        settings: The run's settings. Without `stages`, the run is one stage.

    Attributes:
        steps: The steps of all stages together.
        done: The newest checkpoint's step, or 0.
        logs: The folder for the logs. A run that only evaluates has its own, so that it hides no step of the training.

    Raises:
        ValueError: A stage's settings or data are not valid, or would spoil the checkpoint's model.
        OSError: Another job owns the output, or the model or the checkpoints cannot be read.
    """

    def __init__(self, settings: PretrainSettings) -> None:
        asked = stage_settings(settings)
        end_with_torchrun()
        init_mesh(timeout=_timeout(asked[0]))  # only the record tells which mesh comes first
        self._output = RunOutput(settings.output)
        try:
            if not settings.evaluate_only:  # that changes nothing, so it may run beside the training
                self._output.claim()
                for line in set_aside_damaged(self._output.checkpoints):
                    say(line)
            self._start(settings, asked)
        except BaseException as error:
            self._output.close(error)
            raise

    def __enter__(self) -> "Curriculum":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._output.close(error)

    @property
    def is_finished(self) -> bool:
        """Whether all steps are done, and the model is exported."""
        return self._output.is_finished

    def _start(self, settings: PretrainSettings, asked: list[PretrainSettings]) -> None:
        if storage.is_remote(settings.model):
            with fail_on_all_ranks(OSError):
                model = str(storage.local_copy(storage.locate(settings.model)))
            asked = [replace(run, model=model) for run in asked]
        self.done, self._record = read_record(self._output.path)
        self._plans = plan_stages(asked, self.done, self._record)
        self.steps = self._plans[-1].last
        self.logs = self._output.path / ("logs/evaluation" if settings.evaluate_only else "logs")
        source_dtype, name = self._plans[0].architecture.source_dtype, settings.export_dtype
        self._export_dtype: torch.dtype = source_dtype if name == "source" else getattr(torch, name)
        self._report_changes()

        left = self._left_to_do(settings)
        for plan in left:  # before tokenizing, which may take hours
            with naming_the_stage(plan.index, len(self._plans)):
                check_mesh(plan.settings, plan.architecture.blank())
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(asked[0].model, trust_remote_code=False)
        except ValueError as error:
            raise ValueError(f"Cannot load a tokenizer from model={settings.model}. Save one there. {error}") from error
        self._corpus = corpus.Corpus(self._tokenizer, self._output.path / "tokens", self._record)
        for plan in left:  # first, because no stage may train on what a later one holds out
            with naming_the_stage(plan.index, len(self._plans)):
                if plan.last > self.done and not settings.evaluate_only:
                    self._corpus.parts(plan.settings)
        self._stages: list[tuple[StagePlan, Stage]] = []
        for plan in left:
            with naming_the_stage(plan.index, len(self._plans)):
                self._stages.append((plan, self._prepare(plan)))

    def __iter__(self) -> Iterator[Stage]:
        """A stage's memory and process groups are freed before the next begins, so do not keep its model."""
        while self._stages:
            plan, stage = self._stages.pop(0)
            if len(self._plans) > 1:
                say(f"stage {plan.index + 1} of {len(self._plans)}")
            timeouts.choose({"timeout": _timeout(plan.settings)})
            yield stage
            if self._stages:
                release([stage.mesh, *stage._weight_meshes])

    def _report_changes(self) -> None:
        if self.done:
            say(f"resuming after step {self.done}")
        for plan in self._plans:
            for line in plan.changes:
                say(f"stage {plan.index + 1}: {line}" if len(self._plans) > 1 else line)

    def _left_to_do(self, settings: PretrainSettings) -> list[StagePlan]:
        if settings.evaluate_only:
            if settings.from_scratch and not self.done:
                raise ValueError(
                    f"There is nothing to evaluate, because {self._output.path} has no checkpoint. "
                    f"Set from_scratch=false to evaluate the weights of {settings.model}."
                )
            return [self._plans[max(0, len(self._record.stages) - 1)]]
        if self.done < self.steps:
            return [plan for plan in self._plans if plan.last > self.done]
        if not is_exported(self._output, self.done, self._export_dtype):
            return self._plans[-1:]
        say(f"All {self.steps} steps are done, and {self._output.path / 'model'} has their result.")
        self._output.is_finished = True
        return []

    def _prepare(self, plan: StagePlan) -> Stage:
        run, blank, start = plan.settings, plan.architecture.blank(), max(self.done, plan.before)
        mesh = init_mesh(run.cp, run.tp, run.pp, timeout=_timeout(run))
        steps = range(start + 1, (start if run.evaluate_only else plan.last) + 1)
        keywords, router = router_keywords(blank, run)
        lines = [f"{blank.num_parameters():,} weights, pp x dp x cp x tp = {tuple(mesh.shape)}", *plan.reach]

        stream, validation, reads_on = None, None, False
        parts = self._corpus.parts(run) if steps else []
        if steps:
            reads_on, data = self._follow_the_data(plan, parts)
            parts, copies = self._corpus.without_held_out(parts, may_search=self.done <= plan.before)
            stream = in_its_order(self._record, corpus.training_stream(parts, run, mesh, plan.record.shuffle))
            lines += [*router, *data, *copies]
        if steps or run.evaluate_only:
            corpora = self._corpus.validation(run)
            validation = in_its_order(self._record, corpus.validation_stream(corpora, run, mesh))
            lines.append(f"Validation has {sum(each.tokens for each in corpora):,} tokens.")
            lines += [
                f"warning: validation_data has the very documents of {path}, which are trained on. "
                "For another split of a folder or of a data set on the Hub, write {path: ..., split: validation}."
                for path in corpus.trained_on(corpora, parts)
            ]
        say("\n  ".join([self._heading(plan), *lines]))

        record = replace(self._record, stages=[each.record for each in self._plans[: plan.index + 1]]).as_json()
        config, is_last = copy.deepcopy(plan.architecture.config), plan is self._plans[-1]
        public = run, config, mesh, steps, stream, keywords, record, is_last
        resuming = self.done >= plan.before and not run.evaluate_only, self.done > plan.before, reads_on
        return Stage(*public, self._output, *resuming, validation, self._tokenizer, self._export_dtype)

    def _heading(self, plan: StagePlan) -> str:
        run = plan.settings
        if run.evaluate_only:
            weights = f"the checkpoint of step {self.done}" if self.done else run.model
            return f"evaluating {weights}, in sequences of {run.seq_len:,} tokens"
        stage = f"stage {plan.index + 1}: " if len(self._plans) > 1 else ""
        return f"{stage}steps {plan.before + 1} to {plan.last}, {run.rows} x {run.seq_len:,} tokens each, lr {run.lr:g}"

    def _follow_the_data(self, plan: StagePlan, parts: list[corpus.SplitSource]) -> tuple[bool, list[str]]:
        """Note the stage's mix in its record. Returns whether it reads on from its checkpoint, and lines to print."""
        run, own, earlier = plan.settings, plan.record, [each.record for each in self._plans[: plan.index]]
        tokens = sum(part.training.tokens for part in parts)
        passes = run.steps * run.rows * run.seq_len / tokens
        lines = [f"The data has {tokens:,} tokens, and these steps take {passes:.3g} times as many."]
        own.mix = corpus.mix_of(parts, run)
        if self.done > plan.before or not earlier:
            return True, lines
        if own.mix == earlier[-1].mix:
            own.shuffle = earlier[-1].shuffle
            return True, [*lines, "It reads on from where the stage before it stops."]
        own.shuffle = earlier[-1].shuffle + 1
        if seen := [part.source.path for part in parts if any(corpus.has_read(x.mix, part) for x in earlier)]:
            lines.append(
                "Its mix or packing is not that of the stage before it, so it starts from the beginning, in a new "
                f"order. Documents of {', '.join(map(str, seen))} that an earlier stage has read may come again."
            )
        return False, lines


def _timeout(run: PretrainSettings) -> int:
    return Options.parse(run.options).timeout
