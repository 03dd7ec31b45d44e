"""A job without a fixed size, whose ranks keep their own batches: cp="dynamic", or only a memory budget.

The libraries see ordinary data parallelism, so nothing that they count needs a patch. Only the models change.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from ringspan import remedies
from ringspan.comm import timeouts
from ringspan_patches.integrations import request, ring

if TYPE_CHECKING:
    from ringspan_patches.model.on_ring import OnRing


def start_pool(is_dynamic: bool, options: Mapping[str, Any], framework: remedies.Framework | None) -> "Pool | None":
    """None if the job asks for nothing. `options` are those in the DeepSpeed config."""
    if not (is_dynamic or ring.all_options(options).get("memory")):
        ring.stay_off(options)
        return None
    ring.choose_remedies(framework, 1, options)
    return Pool(is_dynamic, options)


class Pool:
    def __init__(self, is_dynamic: bool, options: Mapping[str, Any]) -> None:
        self.is_dynamic, self._options = is_dynamic, options
        self.has_model = False

    def attach(self, wrapped: nn.Module) -> list["OnRing"]:
        """Balance a module's text models, unless that has been done. Any other module runs as it is."""
        # Not before the script imports transformers.
        from ringspan_patches.model.locate import has_decoder, separate_models
        from ringspan_patches.model.on_ring import any_ring_of
        from ringspan_patches.parallel.balance import balance_with

        request.require_the_libraries_in_use()
        options = timeouts.choose(ring.all_options(self._options))
        for part in [] if any_ring_of(wrapped) else separate_models(wrapped):
            if not any(map(any_ring_of, part.modules())):
                ring.get_ready(part)
                if self.is_dynamic or has_decoder(part):
                    balance_with(part, None, options, pools=self.is_dynamic)
        self.has_model = True
        request.fulfil()
        return list(filter(None, map(any_ring_of, wrapped.modules())))

    def __deepcopy__(self, memo: object) -> "Pool":
        return self
