"""What a pretraining run can be told, and the settings of each of its stages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ringspan.options import Options

_CHOICES = {"packing": ("cut", "whole"), "export_dtype": ("source", "float32", "bfloat16", "float16")}
_OF_THE_WHOLE_RUN = {
    *("model", "from_scratch", "config", "output", "stages", "evaluate_only", "override_optimizer"),
    *("export_dtype", "trackers", "project"),
}


def _count(default: int, least: int = 1) -> int:
    return field(default=default, metadata={"least": least})


@dataclass
class Source:
    """One corpus of a mix. Where `format`, `text_field` or `upsample` is not set, the run's own holds."""

    path: str
    weight: float | None = None
    format: str | None = None
    text_field: str | None = None
    split: str = "train"
    subset: str | None = None
    upsample: dict = field(default_factory=dict)


@dataclass
class PretrainSettings:
    """The settings of examples/pretrain.py. configs/pretrain.yaml explains each of them."""

    model: str
    data: str | list[Source]
    output: str = "outputs/pretrained"
    from_scratch: bool = True
    config: dict = field(default_factory=dict)
    rope_scaling: dict = field(default_factory=dict)
    text_field: str = "text"
    seq_len: int = _count(8192, least=2)
    rows: int = _count(8)
    microbatches: int = _count(1)
    cp: int = _count(1)
    tp: int = _count(1)
    pp: int = _count(1)
    replicas: int = _count(1)
    bf16: bool = True
    recompute: bool = True
    options: dict = field(default_factory=dict)
    steps: int = _count(1000)
    lr: float = 6e-4
    warmup_steps: int = 100
    final_lr_share: float = 0.1
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    seed: int = 0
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
    validation_data: str | list[Source] = field(default_factory=list)
    evaluate_only: bool = False
    save_in_background: bool = False
    export_dtype: str = "float32"
    trackers: list[str] = field(default_factory=lambda: ["tensorboard"])
    project: str | None = None
    stages: list[dict] = field(default_factory=list, metadata={"changes": True})


def stage_settings(run: PretrainSettings) -> list[PretrainSettings]:
    """Each stage has the settings of the one before it, with its own changes. A run without stages has one."""
    stages, settings = [], replace(run, stages=[])
    for index, changes in enumerate(run.stages or [{}]):
        with naming_the_stage(index, len(run.stages)):
            for name in changes.keys() - {each.name for each in fields(run)}:
                raise ValueError(f"There is no setting {name!r}.")
            for name in sorted(changes.keys() & _OF_THE_WHOLE_RUN):
                raise ValueError(f"{name} holds for the whole run. Set it outside `stages`.")
            stages.append(settings := replace(settings, **changes))
            Options.parse(settings.options)
            for name, choices in _CHOICES.items():
                if (value := getattr(settings, name)) not in choices:
                    raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return stages


def sources_of(data: Any, run: PretrainSettings) -> list[Source]:
    """`data` or `validation_data` as a list, with the run's settings filled in."""
    sources = []
    for item in data if isinstance(data, list) else [data]:
        source = item if isinstance(item, Source) else Source(**item) if isinstance(item, Mapping) else Source(item)
        own = {"format": source.format or run.data_format, "text_field": source.text_field or run.text_field}
        sources.append(replace(source, **own, upsample=_by_length(source.upsample or run.upsample)))  # type: ignore[arg-type]
    return sources


def _by_length(upsample: dict) -> dict[int, float]:
    """The keys of YAML and JSON mappings arrive as text."""
    try:
        return {int(length): factor for length, factor in upsample.items()}
    except ValueError:
        raise ValueError(f"upsample maps numbers of tokens to factors, as in {{32768: 4}}, not {upsample}.") from None


@contextmanager
def naming_the_stage(index: int, stages: int) -> Iterator[None]:
    """An error in a stage's settings says which stage it is, if there are several."""
    try:
        yield
    except ValueError as error:
        if stages > 1:
            error.args = (f"Stage {index + 1}: {error}",)
        raise
