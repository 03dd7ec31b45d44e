"""What a checkpoint records of its run, and which value holds when a resume changes one.

docs/pretraining.md has the table for users.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ringspan.training.pretraining.settings import PretrainSettings, SourceSettings, trained_sources

FORMAT = 2
# They say how this launch does its work, and not what the model learns.
_OF_THE_LAUNCH = {
    *("cp", "tp", "pp", "replicas", "microbatches", "recompute", "options", "model", "keep", "save_in_background"),
    *("export_dtype", "trackers", "project"),
}
_NEVER_COMPARED = {"output", "stages", "evaluate_only", "override_optimizer", "config", "rope_scaling"}
_OF_THE_OPTIMIZER = {"lr", "weight_decay"}
_DECIDED_AT_THE_START = {"from_scratch", "packing", "validation_tokens", "control_tokens"}
_OF_THE_DATA = {"data", "data_format", "text_field", "upsample", "seed"}
# In the model's config: what describes the files, and what leaves the meaning of the weights as it is.
_NO_PART_OF_THE_MODEL = {"_name_or_path", "transformers_version", "architectures", "dtype"}
_HARMLESS = re.compile(r"dropout|pdrop|aux_loss_coef|jitter|output_router_logits|use_cache|initializer_range|token_id")


@dataclass
class StageRecord:
    settings: dict[str, Any]
    config: dict[str, Any] = field(default_factory=dict)  # the model's
    length: int | None = None  # the config's max_position_embeddings, wherever it is nested
    mix: list[Any] | None = None  # what identifies the data and its order
    shuffle: int = 0  # how often the run has changed its data, which is added to the seed


@dataclass
class Record:
    """What a checkpoint stores about its run. A source is identified by the fingerprint of its tokens."""

    stages: list[StageRecord] = field(default_factory=list)  # up to the one that the checkpoint is in
    held_out: dict[str, int] = field(default_factory=dict)  # how many tokens, at the end of each source
    held_out_checksums: dict[str, list[str]] = field(default_factory=dict)  # of the documents there
    copies: dict[str, dict[str, list[list[int]]]] = field(default_factory=dict)  # in a source, of another's held-out
    # From the migration:
    is_migrated: bool = False
    first_release: dict[str, int] | None = None  # if the run began with no record: its stream's state then
    token_folders: dict[str, str] = field(default_factory=dict)  # those that the run keeps, by a source's key

    def as_json(self) -> dict[str, Any]:
        return as_json({"format": FORMAT, **asdict(self)})

    def sources_read(self) -> Iterator[tuple[SourceSettings, str]]:
        """Yield the sources of the stages that have begun, each with the fingerprint that it had."""
        for stage in (stage for stage in self.stages if stage.mix):
            fingerprints = [fingerprint for fingerprint, *_ in stage.mix[2:]]  # type: ignore[index]
            yield from zip(trained_sources(PretrainSettings(**stage.settings)), fingerprints, strict=False)


def as_json(value: Any) -> Any:
    """Return a value as it would come back from a JSON file."""
    return json.loads(json.dumps(value, default=str))


def reconcile(asked: PretrainSettings, stored: dict[str, Any], is_finished: bool) -> tuple[PretrainSettings, list[str]]:
    """The settings that hold for a stage that has begun, and a line about each that differs."""
    holding, lines = _left_out(asked, stored)
    for name, new in as_json(asdict(asked)).items():
        if name in _NEVER_COMPARED or (old := stored.get(name, new)) == new:
            continue
        if is_finished and name in _OF_THE_LAUNCH:
            continue
        if why := _why_the_stored_holds(name, asked, is_finished):
            holding[name] = old
            lines.append(f"The checkpoint's {name}={_shown(old)} holds, and {name}={_shown(new)} is ignored. {why}")
        else:
            lines.append(f"The new {name}={_shown(new)} holds, in place of the checkpoint's {_shown(old)}.")
            lines[-1] += " The run goes on only if its sequences stay the same." * (name in _OF_THE_DATA)
            lines[-1] += " The weights are the checkpoint's." * (name == "model")
    return replace(asked, **holding), lines


def _left_out(asked: PretrainSettings, stored: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the stored changes to the model that a resume does not repeat, which stay, and lines to print."""
    holding, lines = {}, []
    if not asked.rope_scaling and stored.get("rope_scaling"):
        holding["rope_scaling"] = stored["rope_scaling"]
        lines.append(f"rope_scaling is not set, so the checkpoint's {_shown(stored['rope_scaling'])} holds.")
    if omitted := {name: value for name, value in stored.get("config", {}).items() if name not in asked.config}:
        holding["config"] = omitted | asked.config
        lines.append(f"config leaves out {', '.join(omitted)}, so the checkpoint's {_shown(omitted)} holds.")
    return holding, lines


def _why_the_stored_holds(name: str, asked: PretrainSettings, is_finished: bool) -> str | None:
    override = "" if asked.override_optimizer else "override_optimizer=true"
    if is_finished:
        more = f"more steps and {override}" if name in _OF_THE_OPTIMIZER and override else "more steps"
        return f"Those steps are done. To go on with another value, add a stage, or give the last one {more}."
    if name in _OF_THE_OPTIMIZER and override:
        return f"To change it, add {override}."
    return "It cannot change after the run has started." if name in _DECIDED_AT_THE_START else None


def ignored_until_now(asked: PretrainSettings, asked_before: PretrainSettings, held: PretrainSettings) -> list[str]:
    """A line for each value that a new stage inherits, although the checkpoint's held in the stage before it."""
    new, inherited, old = (as_json(asdict(each)) for each in (asked, asked_before, held))
    return [
        f"{name}={_shown(new[name])} holds from this stage on, in place of the checkpoint's {_shown(old[name])}."
        for name in new
        if name not in {*_NEVER_COMPARED, "from_scratch", "validation_tokens", "control_tokens"}
        and new[name] == inherited[name] != old[name]
    ]


def compare_configs(stored: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """Stop if the checkpoint's weights would mean something else under `config`. Returns a line for other changes."""
    lines = []
    for name, old, new in _differences(stored, config):
        if not _HARMLESS.search(name):
            raise ValueError(
                f"The checkpoint's model has {name}={_shown(old)}, but these settings give {_shown(new)}, which would "
                "spoil it. Go back to the run's model, config and rope_scaling, or use another output. To go on with "
                "another RoPE, add a stage after those that the run has had (docs/pretraining.md)."
            )
        lines.append(f"The new {name}={_shown(new)} holds, in place of the checkpoint's {_shown(old)}.")
    return lines


def _differences(stored: dict[str, Any], config: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the values that differ under keys that both configs have. New versions of transformers add keys."""
    for name in sorted((stored.keys() & config.keys()) - _NO_PART_OF_THE_MODEL):
        old, new = stored[name], config[name]
        if name.endswith("_config") and isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new)
        elif old != new:
            yield name, old, new


def _shown(value: Any) -> str:
    """Format a setting's value as one would type it."""
    return json.dumps(value, ensure_ascii=False).replace('"', "")
