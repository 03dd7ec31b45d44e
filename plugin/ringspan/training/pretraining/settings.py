"""What a pretraining run can be told, and the settings of each of its stages."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ringspan.comm.topology import Topology
from ringspan.files import storage
from ringspan.options import Options
from ringspan.training.corpora.formats import check_format
from ringspan.training.monitoring import trackers

_CHOICES = {"packing": ("cut", "whole"), "export_dtype": ("source", "float32", "bfloat16", "float16")}
_OF_THE_WHOLE_RUN = {
    *("model", "from_scratch", "config", "output", "stages", "evaluate_only", "override_optimizer"),
    *("export_dtype", "trackers", "project", "control_tokens"),
}
_PATH = {"path": True}
_MOST_TOKENS_IN_A_STEP = 2**31


def _count(default: int, least: int = 1, most: int | None = None) -> int:
    return field(default=default, metadata={"least": least, "most": most})


@dataclass
class SourceSettings:
    """One corpus of a mix. Where a setting that the run has too is not set, the run's holds."""

    path: str = field(metadata=_PATH)
    weight: float | None = None
    format: str | None = None
    text_field: str | None = None
    split: str = "train"
    subset: str | None = None
    upsample: dict = field(default_factory=dict)
    control_tokens: bool | None = None

    @property
    def key(self) -> str:
        """Sources with the same key read the same text."""
        return json.dumps([str(self.path), self.text_field, self.format, self.split, self.subset, self.control_tokens])


@dataclass
class PretrainSettings:
    """The settings of `ringspan pretrain`. The config that `ringspan pretrain --init` writes explains each of them."""

    model: str = field(metadata=_PATH)
    data: str | list[SourceSettings] = field(metadata=_PATH)
    output: str = field(default="outputs/pretrained", metadata=_PATH)
    from_scratch: bool = True
    config: dict = field(default_factory=dict)
    rope_scaling: dict = field(default_factory=dict)
    text_field: str = "text"
    seq_len: int = _count(8192, least=2, most=2**26)
    rows: int = _count(8, most=2**20)
    microbatches: int = _count(1)
    cp: int = _count(1)
    tp: int = _count(1)
    pp: int = _count(1)
    replicas: int = _count(1)
    bf16: bool = True
    recompute: bool = True
    options: dict = field(default_factory=dict)
    steps: int = _count(1000, most=10**9)
    lr: float = 6e-4
    warmup_steps: int = 100
    final_lr_share: float = field(default=0.1, metadata={"most": 1})
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    seed: int = _count(0, least=0, most=2**62)
    validation_tokens: int = _count(262144)
    validate_every: int = _count(100)
    save_every: int = _count(100)
    keep: int = _count(2)
    # These came later. They are last, and their defaults are what older configs expect.
    data_format: str = "auto"
    upsample: dict = field(default_factory=dict)
    packing: str = "cut"
    router_loss: bool = True
    override_optimizer: bool = False
    validation_data: str | list[SourceSettings] = field(default_factory=list, metadata=_PATH)
    evaluate_only: bool = False
    save_in_background: bool = False
    export_dtype: str = "float32"
    trackers: list[str] = field(default_factory=lambda: ["tensorboard"])
    project: str | None = None
    stages: list[dict] = field(default_factory=list, metadata={"changes": True})
    control_tokens: bool = False


def stage_settings(run: PretrainSettings) -> list[PretrainSettings]:
    """Each stage has the settings of the one before it, with its own changes. A run without stages has one."""
    trackers.check_names(run.trackers)
    # No step waits for an upload.
    for_a_bucket: dict[str, Any] = {"save_in_background": True} if storage.is_remote(storage.locate(run.output)) else {}
    stages, settings = [], replace(run, stages=[])
    for index, changes in enumerate(run.stages or [{}]):
        with naming_the_stage(index, len(run.stages)):
            for name in changes.keys() - {each.name for each in fields(run)}:
                raise ValueError(f"There is no setting {name!r}.")
            for name in sorted(changes.keys() & _OF_THE_WHOLE_RUN):
                raise ValueError(f"{name} applies to the entire run. Set it outside `stages`.")
            stages.append(settings := replace(settings, **changes | for_a_bucket))
            _check(settings)
    return stages


def _check(run: PretrainSettings) -> None:
    """Check the settings as far as that needs no model, no data and no rank."""
    Options.parse(run.options)
    for name, choices in _CHOICES.items():
        if (value := getattr(run, name)) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    if run.rows * run.seq_len > _MOST_TOKENS_IN_A_STEP:
        raise ValueError(f"rows x seq_len is {run.rows * run.seq_len:,}. A step has at most 2**31 tokens.")
    if run.max_grad_norm <= 0:
        raise ValueError("max_grad_norm must be above 0. For no clipping, give a large one such as 1e9.")
    sources = sources_of(run.data, run)
    for source in (*sources, *sources_of(run.validation_data, run)):
        check_format(str(source.format))
        storage.locate(source.path)
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("Some sources of data have a weight and some have none. Give one to all, or to none.")
    if not trained_sources(run):
        raise ValueError("data needs at least one source whose weight is not 0.")


def check_sizes(run: PretrainSettings, ranks: int) -> None:
    """Whether a stage's mesh and rows fit this many ranks."""
    topology, options = Topology.of_world(ranks, run.cp, run.tp, run.pp), Options.parse(run.options)
    _, _, shards, _ = topology.weight_shape(run.replicas)
    if run.rows % (topology.dp * run.microbatches):
        raise ValueError(f"dp x microbatches = {topology.dp} x {run.microbatches} must divide rows={run.rows}.")
    if run.microbatches < run.pp:
        raise ValueError(f"microbatches must be a whole number of at least pp={run.pp}, not {run.microbatches}.")
    if options.offload and not run.recompute:
        raise ValueError("The option offload moves activation checkpoints to the host, so it needs recompute=true.")
    if shards % options.expert_parallel:
        raise ValueError(f"expert_parallel={options.expert_parallel} must divide dp x cp / replicas = {shards}.")


def trained_sources(run: PretrainSettings) -> list[SourceSettings]:
    return [source for source in sources_of(run.data, run) if source.weight != 0]


def sources_of(data: Any, run: PretrainSettings) -> list[SourceSettings]:
    """`data` or `validation_data` as a list, with the run's settings filled in."""
    sources = []
    for item in data if isinstance(data, list) else [data]:
        source = (
            item
            if isinstance(item, SourceSettings)
            else SourceSettings(**item)
            if isinstance(item, Mapping)
            else SourceSettings(item)
        )
        own: dict[str, Any] = {"format": source.format or run.data_format}
        own["text_field"] = source.text_field or run.text_field
        own["control_tokens"] = run.control_tokens if source.control_tokens is None else source.control_tokens
        sources.append(replace(source, **own, upsample=_by_length(source.upsample or run.upsample)))
    return sources


def _by_length(upsample: dict) -> dict[int, float]:
    """Convert the keys of `upsample` to integers. YAML and JSON mappings give them as text."""
    try:
        return {int(length): factor for length, factor in upsample.items()}
    except ValueError:
        raise ValueError(f"upsample maps numbers of tokens to factors, as in {{32768: 4}}, not {upsample}.") from None


@contextmanager
def naming_the_stage(index: int, stages: int) -> Iterator[None]:
    """Add the stage to an error in its settings, if there are several stages."""
    try:
        yield
    except ValueError as error:
        if stages > 1:
            error.args = (f"Stage {index + 1}: {error}",)
        raise
