"""The settings and the model of every stage, from what is asked now and what the newest checkpoint has recorded.

step         1 . . . . 100 | 101 . . . 160 | 161 . . 200
stage        finished      | has begun     | to come
checkpoint                        ^
what holds   the record    | some of each  | what is asked
"""

import copy
from dataclasses import asdict, dataclass, replace
from typing import Any

from ringspan.training.pretraining.architecture import Architecture
from ringspan.training.pretraining.record import (
    Record,
    StageRecord,
    as_json,
    compare_configs,
    ignored_until_now,
    reconcile,
)
from ringspan.training.pretraining.settings import PretrainSettings, naming_the_stage


@dataclass
class StagePlan:
    index: int
    settings: PretrainSettings
    architecture: Architecture
    before: int  # the steps of the earlier stages
    record: StageRecord
    changes: list[str]  # lines about what differs from the checkpoint
    reach: list[str]

    @property
    def last(self) -> int:
        return self.before + self.settings.steps


def plan_stages(asked: list[PretrainSettings], done: int, record: Record) -> list[StagePlan]:
    """Plan all stages. Raises ValueError for an invalid RoPE, or a change that would spoil the checkpoint."""
    if len(asked) < len(record.stages):
        raise ValueError(
            f"The checkpoint is in stage {len(record.stages)}, but these settings have only {len(asked)}. "
            "Keep the finished stages in the list, or use another output."
        )
    if record.stages:  # in the stages to come too, or the same file would give them other tokens
        settled, begun = record.stages[0].settings["control_tokens"], len(record.stages)
        asked = [*asked[:begun], *(replace(run, control_tokens=settled) for run in asked[begun:])]
    plans: list[StagePlan] = []
    for index, run in enumerate(asked):
        with naming_the_stage(index, len(asked)):
            plans.append(_plan(run, plans[-1] if plans else None, done, record))
        if index and index == len(record.stages):  # the first stage that has not begun
            plans[-1].changes += ignored_until_now(run, asked[index - 1], plans[-2].settings)
    return plans


def _plan(run: PretrainSettings, previous: StagePlan | None, done: int, record: Record) -> StagePlan:
    index, before = (previous.index + 1, previous.last) if previous else (0, 0)
    stored = record.stages[index] if index < len(record.stages) else None
    changes: list[str] = []
    if stored:
        run, changes = _resumed(run, stored, done - before, is_newest=index == len(record.stages) - 1)

    architecture = copy.deepcopy(previous.architecture) if previous else Architecture(run)
    if previous:
        architecture.note_training(previous.settings.seq_len)
    as_first_release = not previous and record.first_release is not None
    # That release's scaling also sets the config's length, which must first be compared as the checkpoint has it.
    length = stored.length if as_first_release and stored and stored.length else run.seq_len
    architecture.scale_rope(replace(run, seq_len=length), as_first_release)
    if stored:
        architecture.lengthen(stored.length or run.seq_len, has_weights=False)
        changes += compare_configs(stored.config, architecture.as_json())
    has_weights = bool(previous or stored or not run.from_scratch)
    architecture.lengthen(run.seq_len, has_weights)

    now: dict[str, Any] = {"settings": as_json(asdict(run)), "config": architecture.as_json()}
    own = replace(stored or StageRecord({}), **now, length=architecture.length)
    reach = architecture.describe_reach(run.seq_len, has_weights=bool(previous or not run.from_scratch))
    return StagePlan(index, run, architecture, before, own, changes, reach)


def _resumed(
    asked: PretrainSettings, stored: StageRecord, done: int, is_newest: bool
) -> tuple[PretrainSettings, list[str]]:
    """Return the settings of a stage that has begun, and lines to print. `done` counts from its start."""
    lines = []
    if is_newest and asked.steps < done:
        lines.append(f"steps={asked.steps} is fewer than the {done} that are done, so steps={done} holds.")
        asked = replace(asked, steps=done)
    is_finished = not is_newest or (asked.steps == done and not asked.evaluate_only)
    settings = stored.settings | ({"steps": asked.steps} if is_newest and is_finished else {})
    if "model" not in settings:
        lines.append("This checkpoint has no record of its settings, so rope_scaling and config must be as they were.")
    run, differences = reconcile(asked, settings, is_finished)
    return run, lines + differences
