"""The registry of model families: those in `families/`, and those of other packages. CONTRIBUTING.md has a guide."""

import pkgutil
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from typing import Any

from torch import nn

from ringspan.errors import UnsupportedError
from ringspan_patches.model.batch import PositionRule
from ringspan_patches.model.layers import Layer
from ringspan_patches.model.registry import declare_as_stock

ENTRY_POINTS = "ringspan.families"
_BUILT_IN = "ringspan_patches.families"

# A class, a regular expression for a class's name, or a test of a module. The first two match subclasses too.
Selector = type[nn.Module] | str | Callable[[Any], bool]


@dataclass(frozen=True, kw_only=True)
class Family:
    """What ringspan cannot find out by itself about some models. A model with only stock layers needs none.

    Attributes:
        model_types: The values of `config.model_type` that the last four attributes are for, and on which the sweep
            proves the layers' capabilities.
        classes: The family's module classes, if they are not in transformers. List all of them, the decoder and the
            model with its head too. They are then trusted like transformers' own code, so each must treat every token
            by itself, but for calls of the attention interface and for what `layers` says.
        layers: The kind of each module that needs one. These apply in any model that has such a module.
        positions: The position IDs of a batch that comes without any, if they are not 0, 1, 2 and so on. It gets the
            token IDs or embeddings and a boolean padding mask on the CPU, and returns [batch, length] on the CPU.
        is_decoder: False if the models do not follow the conventions of transformers' decoders. They then run as any
            other module does, on sharded tensors.
        refusal: Why these models cannot run on the ring, to follow the model type in a sentence.
        tiny_config: Values that go over the config once `ringspan verify --shrink` has lowered the sizes that it knows
            by name. It leaves a hidden size of 64, in 4 heads. A dictionary goes over a sub-config.
    """

    model_types: Collection[str] = ()
    classes: Collection[type[nn.Module]] = ()
    layers: Mapping[Selector, Layer] = field(default_factory=dict)
    positions: PositionRule | None = None
    is_decoder: bool = True
    refusal: str | None = None
    tiny_config: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.model_types, str):
            raise TypeError(f"model_types takes a list, such as [{self.model_types!r}].")
        for cls in self.classes:
            if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
                raise TypeError(f"`classes` takes subclasses of torch.nn.Module, not {cls!r}.")
        for selector, kind in self.layers.items():
            if not isinstance(kind, Layer):
                raise TypeError(f"The kind of {selector!r} must be an instance of ringspan.families.Layer: {kind!r}.")


_families: list[Family] = []  # the latest first
_has_searched = False


def register_family(family: Family) -> Family:
    """Add a family, before its models go on a ring. Where it overlaps an earlier one, it takes precedence.

    An installed package can instead name its `Family` in the entry point group "ringspan.families".

    Args:
        family: A `ringspan.families.Family`.

    Returns:
        `family`.

    Raises:
        TypeError: `family` is something else.
    """
    if not isinstance(family, Family):
        raise TypeError(f"register_family takes a ringspan.families.Family, not {family!r}.")
    if not any(family is each for each in families()):
        _families.insert(0, family)
        for cls in *family.classes, *(each for each in family.layers if isinstance(each, type)):
            declare_as_stock(cls)
    return family


def families() -> list[Family]:
    """All that are registered. The first call imports the built-in ones and the entry points."""
    global _has_searched
    if not _has_searched:
        _has_searched = True  # those modules call `register_family`
        try:
            _search()
        except BaseException:
            _has_searched = False
            raise
    return _families


def _search() -> None:
    for module in pkgutil.iter_modules(import_module(_BUILT_IN).__path__):
        import_module(f"{_BUILT_IN}.{module.name}")
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            register_family(entry.load())
        except Exception as error:
            error.add_note(f'It comes from the entry point "{entry.name} = {entry.value}" in "{ENTRY_POINTS}".')
            raise


def family_of(model_type: str) -> Family:
    """An empty one for a type that needs nothing."""
    return next((family for family in families() if model_type in family.model_types), Family())


def find_kind(module: nn.Module) -> Layer | None:
    """What a family declares for this module, which need not be on a ring."""
    layers = (each for family in families() for each in family.layers.items())
    return next((kind for selector, kind in layers if _selects(selector, module)), None)


def _selects(selector: Selector, module: nn.Module) -> bool:
    if isinstance(selector, str):
        return _has_a_name_like(selector, type(module))  # type: ignore[arg-type]
    return isinstance(module, selector) if isinstance(selector, type) else bool(selector(module))


@cache
def _has_a_name_like(pattern: str, cls: type) -> bool:
    return any(re.fullmatch(pattern, base.__name__) for base in cls.__mro__)


def refuse_unsupported(config: Any) -> None:
    """Raise for a model that cannot run on the ring, whatever its batch."""
    if reason := family_of(config.model_type).refusal:
        raise UnsupportedError(f"{config.model_type} {reason}, so it cannot run on the ring.")


def is_decoder(config: Any) -> bool:
    """Whether such a model can run as a decoder. With layer drop, the fast path's ranks would skip different layers."""
    skips_layers = any(getattr(config, name, 0) for name in ("layerdrop", "decoder_layerdrop"))
    return family_of(config.model_type).is_decoder and not (config.is_encoder_decoder or skips_layers)
