"""Kinds of layers. A family gives one to each module that is more than a per-token function or plain attention."""

from collections.abc import Collection
from typing import Any, Literal, get_args

from torch import Tensor, nn

Capability = Literal["shared prefixes", "decoding", "padding", "tensor parallelism"]
EVERYTHING: frozenset[Capability] = frozenset(get_args(Capability))

_KIND = "_ringspan_kind"


class Layer:
    """What ringspan must know about a kind of module. One object serves all modules of that kind.

    Args:
        supports: What the layer can do on the ring besides training. Whatever is left out is avoided or refused:

            | Capability | The layer promises | Without it |
            |---|---|---|
            | "shared prefixes" | A token's output depends only on the tokens up to it. | No prefix is shared. |
            | "decoding" | All its state is in transformers' cache. | `ringspan.generate` refuses. |
            | "padding" | It masks padding as stock layers do. | Padded batches take the general path. |
            | "tensor parallelism" | It works on a share of its heads. | tp refuses to split it. |
        description: What the layer does, to follow its name in those messages.
    """

    reads_token_index = False  # its output depends on a token's index in the sequence, and not only on its position ID
    may_be_an_island = True  # on the general path, it can run on the bare shard without the rest of the decoder

    def __init__(self, supports: Collection[Capability] = (), description: str = "is a family's custom layer") -> None:
        if isinstance(supports, str) or not EVERYTHING.issuperset(supports):
            raise ValueError(f"`supports` takes a list of some of {sorted(EVERYTHING)}, not {supports!r}.")
        self.supports, self.description = frozenset(supports), description

    def equip(self, module: Any) -> None:
        """Give the module its interceptors. It is called again whenever the model has changed."""

    def adjust_queries(self, module: Any, q: Tensor, indices: Tensor) -> Tensor:
        """Before attention. q is [1, local tokens, heads, dim], and `indices` are those tokens' in their sequences."""
        return q

    def needs_full_sequences(self, module: Any) -> bool:
        """Whether this module must get the full batch in the next call, as when its code has been replaced."""
        return False


class CustomAttention(Layer):
    """Attention that is more than q, k, v and a mask. Its interceptor gives each call a `LayerRun`."""

    may_be_an_island = False

    def __init__(self, description: str) -> None:
        super().__init__(["tensor parallelism"], description)


class ModuleLayer(Layer):
    """A layer of a model that is no decoder. It is exact on sharded tensors anyway, so this is only for its speed."""

    def equip_on(self, module: Any, ring: Any) -> None:
        """Give the module its interceptors, once. `ring` is the model's `ModuleOnRing`."""


class StackedExperts(Layer):
    """A layer's routed experts, where they are not stacked and called as transformers usually has them.

    Args:
        gets_no_routing: Their input is [experts x tokens, width], with zeros where a token chose another expert.
        is_flattened: Their weights are [experts x features, width].
    """

    def __init__(self, gets_no_routing: bool = False, is_flattened: bool = False) -> None:
        super().__init__(EVERYTHING)
        self.gets_no_routing, self.is_flattened = gets_no_routing, is_flattened


_PLAIN = Layer(EVERYTHING)


def kind_of(module: nn.Module) -> Layer:
    """The kind of a module that is on a ring. Most have none, and get one that supports everything."""
    return module.__dict__.get(_KIND, _PLAIN)


def give_kind(module: nn.Module, kind: Layer) -> None:
    vars(module)[_KIND] = kind
    kind.equip(module)
