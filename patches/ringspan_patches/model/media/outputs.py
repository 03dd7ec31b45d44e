"""The towers' outputs that a model hands back to its caller, such as `image_outputs`. No address gets out."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ringspan.errors import UnsupportedError
from ringspan_patches.model.media.addresses import AddressBook, Features

_FIELDS = (
    *("last_hidden_state", "pooler_output", "hidden_states", "attentions"),
    *("deepstack_features", "attention_mask", "audio_mel_mask"),
)


@torch.compiler.disable
def without_addresses(outputs: Any, book: AddressBook, on_demand: bool) -> Any:
    """Whole, they can be read by one rank alone, and after the weights have changed. So only `on_demand` waits."""
    if not isinstance(outputs, dict):
        return _gathered(outputs, book)
    for name, value in list(outputs.items()):
        if any(map(book.issued, tree_leaves(value))):
            waits = on_demand and isinstance(value, Mapping)
            outputs[name] = TowerOutputs((), value, book) if waits else _gathered(value, book)
    return outputs


def _gathered(tree: Any, book: AddressBook) -> Any:
    gathered: dict[Features, Tensor] = {}
    return tree_map_only(Tensor, lambda x: book.whole(x, gathered) if book.issued(x) else x, tree)


class TowerOutputs(dict[str, Any]):
    """A field is gathered when it is read, which all ranks of the ring must do.

    It lists no fields, so libraries that walk a model's outputs gather nothing. They make their copies from the list.
    """

    def __init__(self, items: Iterable[Any] = (), addressed: Any = None, book: AddressBook | None = None) -> None:
        super().__init__(items)
        self._addressed, self._book = addressed, book

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(name)
        return _gathered(getattr(self._addressed, name, None), self._open_book())

    def __missing__(self, key: str | int) -> Any:
        book = self._open_book()
        return _gathered(self._addressed[key], book)

    def to_tuple(self) -> "TowerOutputs":
        """Every `outputs[0]` in a model calls this, so it must not gather. The fields can be read by number too."""
        return self

    def _open_book(self) -> AddressBook:
        if self._book is None:
            raise UnsupportedError(
                "A tower's outputs stay on their ranks here, and this copy of them cannot gather. "
                'Pass outputs="whole", or call get_image_features yourself.'
            )
        return self._book
