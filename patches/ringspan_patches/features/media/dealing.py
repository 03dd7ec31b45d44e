"""Dealing an encoder's pieces to the ranks of a ring, and running the model's own method on this rank's share.

costs     9 1 4 4 1 1          the dearest piece goes first, each to the rank that has the least so far
rank 0    9 . . . . 1
rank 1    . 1 4 4 1 .
"""

import heapq
import inspect
from typing import Any

import torch
from torch import Tensor

from ringspan.comm.host_link import gather_on_host
from ringspan.nn.intercept import Method
from ringspan.nn.randomness import own_random_stream
from ringspan_patches.features.media.addresses import AddressBook, Features
from ringspan_patches.features.media.pieces import Pieces, ranges_of


def deal(costs: list[int], ranks: int) -> list[int]:
    """The rank for each cost."""
    owners, loads = [0] * len(costs), [(0, rank) for rank in range(ranks)]
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        load, owners[number] = loads[0]
        heapq.heapreplace(loads, (load + costs[number], owners[number]))
    return owners


class EncoderShare:
    """This rank's part in one call of a method such as `get_image_features`.

    A rank that is dealt nothing repeats the cheapest piece, and drops the result. That takes no longer than waiting,
    and all ranks then gather weights, send features and hand in gradients at the same points.
    """

    def __init__(self, pieces: Pieces, book: AddressBook) -> None:
        self.pieces, self.book, self.transport = pieces, book, book.transport
        costs = [int(bundle.sum()) for bundle in pieces.costs.split(pieces.bundles.tolist())]
        owners = torch.tensor(deal(costs, self.transport.size), device="cpu")
        self.owners = owners.repeat_interleave(pieces.bundles)  # [pieces]
        mine = (owners == self.transport.rank).nonzero()[:, 0]
        self.is_idle = not len(mine)
        bundles = mine.new_tensor([costs.index(min(costs))]) if self.is_idle else mine
        self.chosen = ranges_of(pieces.bundles, bundles).expanded()

    def run(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the method would return for all pieces, with an address in place of each vector."""
        names = list(inspect.signature(method).parameters)
        given = dict(zip(names, args, strict=False)) | kwargs
        data = self.pieces.take(given[names[0]], self.chosen)
        given |= self.pieces.arguments(given, self.chosen) | {names[0]: data}
        with own_random_stream(self.transport.rank, data.device):
            outputs = method(*[given.pop(name) for name in names[: len(args)]], **given)
        for name in dict.fromkeys([*outputs, "pooler_output"]):  # some versions set that one as a bare attribute
            setattr(outputs, name, self._addressed(name, getattr(outputs, name)))
        return outputs

    def _addressed(self, name: str, value: Any) -> Any:
        if value is None:  # a layer that the model did not ask for
            return None
        if isinstance(value, Tensor):
            return self._from_tensor(name, value)
        if name == "pooler_output":
            return self._from_list(value)
        # Any other list has an entry for each layer. DeepStack's are in the form of `pooler_output`.
        inner = "pooler_output" if name == "deepstack_features" else name
        return type(value)(self._addressed(inner, layer) for layer in value)

    def _from_tensor(self, name: str, output: Tensor) -> Tensor:
        vectors, proportions = output.flatten(0, -2), self.pieces.proportions(output)
        features = self._features(vectors, proportions * len(vectors) // proportions[self.chosen].sum())
        if not output.is_floating_point():  # a mask, which the model goes on to read
            return features.whole(self.transport).view(-1, *output.shape[1:])
        return self.pieces.shaped(name, self.book.issue(features, output.device), output)

    def _from_list(self, outputs: list[Tensor] | tuple[Tensor, ...]) -> Any:
        """One tensor for each piece. Only its owner knows its size."""
        device, counts = outputs[0].device, torch.zeros_like(self.owners)
        counts[self.chosen] = counts.new_tensor([output.shape[:-1].numel() for output in outputs])
        counts = gather_on_host(counts, self.transport, device).amax(0)
        features = self._features(torch.cat([output.flatten(0, -2) for output in outputs]), counts)
        per_item = [int(frames.sum()) for frames in counts.split(self.pieces.per_item or 1)]
        items = self.book.issue(features, device).split(per_item)
        return type(outputs)(item.view(-1, *outputs[0].shape[1:-1], 1) for item in items)

    def _features(self, vectors: Tensor, counts: Tensor) -> Features:
        """`counts` is [pieces], the vectors of each."""
        return Features(vectors[:0] if self.is_idle else vectors, self.owners.repeat_interleave(counts))
