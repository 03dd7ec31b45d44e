"""`RingStrategy`: one name for the Trainer and for Fabric, in either of Lightning's distributions.

Those four have unrelated base classes, whose methods share names but not signatures. So a `RingStrategy` is at first
only a virtual subclass of each, and becomes a real DDP strategy of the package that hands it an accelerator.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, Unpack

from wrapt import register_post_import_hook

from ringspan.errors import UnsupportedError
from ringspan.options import OptionArguments, Options, Size, check_size
from ringspan_patches.integrations.lightning.fabric import FabricMethods
from ringspan_patches.integrations.lightning.trainer import TrainerMethods

_PACKAGES = {
    "lightning.pytorch": TrainerMethods,
    "lightning.fabric": FabricMethods,
    "pytorch_lightning": TrainerMethods,
    "lightning_fabric": FabricMethods,
}


class RingStrategy:
    """Context parallelism for `Trainer(strategy=...)` and `Fabric(strategy=...)`.

    A ring counts as one process in `world_size`, `global_rank`, samplers, logged metrics and the strategy's
    collectives. `is_global_zero`, `local_rank` and `devices` go by ranks. Checkpoints are those of a plain job.

    Args:
        cp: The number of ranks that share each batch. With "dynamic", each rank keeps its own batch, and the ranks
            share the work as `ringspan.balance` does.
        data_parallel: "fsdp" shards the weights over all ranks with FSDP2, and "ddp" keeps a copy on each.
        **options: See the manual's options, or `help(ringspan.options.Options)`. None of them changes the result.

    Raises:
        ValueError: An argument or option is not valid.
        UnsupportedError: `expert_parallel` is set.
    """

    # Lightning reads these before it hands over the accelerator.
    _accelerator: Any = None
    _precision = _precision_plugin = _checkpoint_io = None
    _package: str | None = None

    def __init__(
        self, cp: Size, data_parallel: Literal["fsdp", "ddp"] = "fsdp", **options: Unpack[OptionArguments]
    ) -> None:
        if data_parallel not in ("fsdp", "ddp"):
            raise ValueError(f'data_parallel must be "fsdp" or "ddp", not {data_parallel!r}.')
        if Options.parse(options).expert_parallel > 1:
            raise UnsupportedError("RingStrategy does not split experts. Leave expert_parallel out.")
        self.cp, self.data_parallel, self.options = check_size(cp), data_parallel, options

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        modules = [kind.__module__ for kind in type(accelerator).__mro__]
        package = next(name for module in modules for name in _PACKAGES if module.startswith(f"{name}."))
        if self._package is None:
            named: type = type(self)
            self.__class__ = _class_for(package, named)
            _PACKAGES[package].__init__(self)  # type: ignore[arg-type]
        elif package != self._package:
            raise ValueError(f"This RingStrategy already serves {self._package}. Make another for {package}.")
        self._accelerator = accelerator


@cache
def _class_for(package: str, named: type) -> type:
    """`named` may be a user's subclass, whose methods then come first."""
    bases = named, _PACKAGES[package], import_module(f"{package}.strategies").DDPStrategy
    return type(named.__name__, bases, {"_package": package, "__module__": named.__module__})


def _register(strategies: ModuleType) -> None:
    strategies.Strategy.register(RingStrategy)


for _name in _PACKAGES:
    register_post_import_hook(_register, f"{_name}.strategies")
