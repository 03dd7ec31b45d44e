"""Pieces: the images, frames or clips that an encoder treats apart.

A family has a subclass for each form of the arguments of its `get_image_features`, and so for video and audio.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.schedule.ranges import Ranges, to_device
from ringspan_patches.model.layers import EVERYTHING, Layer

Inputs = Mapping[str, Any]


class UnknownFormError(Exception):
    """The inputs are not as a processor makes them. They may be wrong, and then the model must say so on every rank."""


class Pieces:
    """Images, frames or audio clips that can be encoded apart, [pieces, ...]. All tensors here are on the host."""

    encoders = "clip_vision_model|siglip_vision_model"  # a pattern for the model types that treat them apart
    beside: tuple[str, ...] = ()  # other arguments with an entry for each piece

    def __init__(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        """`data` is the pixels or the audio, among the `inputs` of the model's forward."""
        self.rows = self.costs = self.bundles = ones(len(data))
        self.per_item: list[int] | None = None  # the frames of each video, where a list of outputs goes by videos
        self.read(model, data, inputs)
        for name in self.beside:
            expect(inputs.get(name) is not None and len(inputs[name]) == len(self.costs))

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        """Set each piece's `rows` in `data` and its `costs`, and how many in a run must stay in `bundles`."""

    def take(self, data: Tensor, chosen: Tensor) -> Tensor:
        return data[ranges_of(self.rows, chosen).expanded(data.device)]

    def arguments(self, given: Inputs, chosen: Tensor) -> dict[str, Any]:
        """The method's other arguments, as far as they change."""
        return {name: (x := torch.as_tensor(given[name]))[to_device(chosen, x.device)] for name in self.beside}

    def proportions(self, output: Tensor) -> Tensor:
        """[pieces]: the vectors of this output are shared out in these."""
        return self.costs

    def shaped(self, name: str, addresses: Tensor, output: Tensor) -> Tensor:
        """All pieces' [vectors, 1], in the shape that the method's `output` has when it is given all of them."""
        return addresses.view(-1, *output.shape[1:-1], 1)


Cut = Callable[[Any, Tensor, Inputs], Pieces]  # such as a subclass


class Multimodal(Layer):
    """A model that puts its encoders' features among the text's embeddings, and hands them to its `language_model`.

    Its forward must only move those vectors about, since it will get addresses in their place. Read it first.

    Args:
        arguments: The forward's arguments that describe the media, and may come with any share of them.
        **cuts: The pieces of each kind of media that it takes: `image`, `video` or `audio`.
    """

    embedded: tuple[str, ...] = ("inputs_embeds",)  # the decoder's arguments in which it passes vectors for each token

    def __init__(self, arguments: Collection[str] = (), **cuts: Cut) -> None:
        super().__init__(EVERYTHING)
        self.arguments, self.cuts = arguments, cuts

    def tables(self, model: Any) -> list[nn.Module]:
        """The modules that embed token IDs."""
        return [model.get_input_embeddings()]

    def replace_lookups(self, model: Any, merging: Any) -> None:
        """Have any further tables issue addresses, through that `Merging`."""


def ranges_of(sizes: Tensor, chosen: Tensor) -> Ranges:
    """The chosen ones, of runs of these sizes that are laid end to end."""
    return Ranges((sizes.cumsum(0) - sizes)[chosen], sizes[chosen])


def ones(count: int) -> Tensor:
    return torch.ones(count, dtype=torch.long, device="cpu")


def table_on_host(table: Any, columns: int) -> Tensor:
    expect(isinstance(table, Tensor | list | tuple))
    table = torch.as_tensor(table).cpu()
    expect(table.ndim == 2 and table.shape[1] == columns and not table.is_floating_point())
    return table.long()


def expect(holds: object) -> None:
    """Unless this holds, every rank runs the encoders on all pieces."""
    if not holds:
        raise UnknownFormError
