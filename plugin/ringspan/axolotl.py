"""Context parallelism in axolotl. In its YAML file:

    plugins: [ringspan.axolotl.RingspanPlugin]
    ringspan_cp: 4  # or dynamic
    ringspan_options: {tile_tokens: 8192}

Unlike the rest of the plugin, this module imports axolotl.
"""

from typing import Any, Literal

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

__all__ = ["RingspanArgs", "RingspanPlugin"]


class RingspanArgs(BaseModel):
    """The keys that the plugin adds to axolotl's config: the size and the options of `ringspan.enable`."""

    ringspan_cp: int | Literal["dynamic"] | None = None
    ringspan_options: dict[str, Any] | None = None


class RingspanPlugin(BasePlugin):
    """Trains on the ring. With `ringspan_cp: 4`, the job equals one with a quarter of the processes and no ring."""

    def get_input_args(self) -> str:
        return f"{__name__}.RingspanArgs"

    def register(self, cfg: dict[str, Any]) -> None:
        # axolotl drops unknown keys, so a size without the entry under `plugins:` would train without a ring.
        # An entry point therefore registers this class in every job, and most have no use for it.
        if any(name.startswith("ringspan") for name in (*map(str, cfg), *(cfg.get("plugins") or ()))):
            from ringspan_patches.integrations.axolotl.job import start

            start(cfg)

    def post_trainer_create(self, cfg: dict[str, Any], trainer: Any) -> None:
        if cfg.get("ringspan_cp"):
            from ringspan_patches.integrations.axolotl.job import check_the_trainer

            check_the_trainer(trainer)
