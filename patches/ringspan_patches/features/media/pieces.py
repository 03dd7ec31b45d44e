"""Pieces: the images, frames or clips that an encoder treats apart, in each family's way of passing them.

Each class knows the arguments of one kind of `get_image_features`, `get_video_features` or `get_audio_features`.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringspan.schedule.ranges import Ranges, to_device
from ringspan_patches.model.provenance import names_in_forward

Inputs = Mapping[str, Any]


class UnknownFormError(Exception):
    """The inputs are not as a processor makes them. They may be wrong, and then the model must say so on every rank."""


class Pieces:
    """A stack of equal pieces, [pieces, ...]. All tensors here are on the host."""

    encoders = "clip_vision_model|siglip_vision_model|internvl_vision"  # the model types that treat them apart
    beside: tuple[str, ...] = ()  # other arguments with an entry for each piece

    def __init__(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        """`data` is the pixels or the audio, among the `inputs` of the model's forward."""
        self.rows = self.costs = self.bundles = _ones(len(data))
        self.per_item: list[int] | None = None  # the frames of each video, where a list of outputs goes by videos
        self.read(model, data, inputs)
        for name in self.beside:
            _expect(inputs.get(name) is not None and len(inputs[name]) == len(self.costs))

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


class Clips(Pieces):
    """Gemma's audio, padded to one length."""

    encoders = "gemma3n_audio|gemma4_audio"
    beside = ("input_features_mask",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        # Older versions of Gemma 3n return the features with embeddings of padding among them.
        is_old = "mm_encoder_outputs" not in inspect.signature(model.forward).parameters
        _expect(not (is_old and model.config.model_type == "gemma3n"))


class QwenImages(Pieces):
    """[patches, ...] with a grid of (frames, height, width) for each item. Attention stays within a frame."""

    encoders = r"qwen(2|2_5|3)_vl.*|qwen3_5.*"
    grid = "image_grid_thw"

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        grid = _on_host(inputs.get(self.grid), 3)
        _expect((grid > 0).all() and not (grid[:, 1:] % model.config.vision_config.spatial_merge_size).any())
        self.per_item = grid[:, 0].tolist()
        self._frames = grid.repeat_interleave(grid[:, 0], dim=0)
        self._frames[:, 0] = 1
        self.rows = self.costs = self._frames.prod(1)
        self.bundles = _ones(len(self.rows))
        _expect(self.rows.sum() == len(data))

    def arguments(self, given: Inputs, chosen: Tensor) -> dict[str, Any]:
        return {self.grid: to_device(self._frames[chosen].to(given[self.grid].dtype), given[self.grid].device)}


class QwenVideos(QwenImages):
    grid = "video_grid_thw"


class PixtralImages(Pieces):
    """Images padded to one size. The encoder lays their real patches out as one row, [1, patches, width]."""

    encoders = "pixtral"
    beside = ("image_sizes",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        sizes = _on_host(inputs.get("image_sizes"), 2)
        _expect((sizes <= torch.tensor(data.shape[-2:], device="cpu")).all())
        self.costs = (sizes // model.config.vision_config.patch_size).prod(1)

    def shaped(self, name: str, addresses: Tensor, output: Tensor) -> Tensor:
        return addresses[None]


def llava_images(model: Any, data: Tensor, inputs: Inputs) -> Pieces:
    """Plain LLaVA has any encoder, and is given sizes only for Pixtral's."""
    return (Pieces if inputs.get("image_sizes") is None else PixtralImages)(model, data, inputs)


class CroppedImages(Pieces):
    """LLaVA-NeXT's overview and crops of each image, which the model stitches together."""

    beside = ("image_sizes",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        grids, side = model.config.image_grid_pinpoints, model.config.vision_config.image_size
        crops = [image_size_to_num_patches(size, grids, side) for size in _on_host(inputs.get("image_sizes"), 2)]
        self.costs, self.bundles = torch.tensor(crops, device="cpu"), _ones(len(crops))
        if (per_sample := inputs.get("batch_num_images")) is not None:
            # OneVision crops only an image that is alone in its sample. To say so of a share, others go in pairs.
            counts = torch.as_tensor(per_sample).tolist()
            _expect(sum(counts) == len(crops))
            self.bundles = torch.tensor([size for count in counts for size in _in_pairs(count)], device="cpu")
            self.costs = self.costs.where(self.bundles.repeat_interleave(self.bundles) == 1, 1)
        if data.ndim == 4:
            self.rows = self.costs
        _expect(self.rows.sum() == len(data) and (data.ndim == 4 or self.costs.max() <= data.shape[1]))

    def arguments(self, given: Inputs, chosen: Tensor) -> dict[str, Any]:
        if given.get("batch_num_images") is None:
            return super().arguments(given, chosen)
        is_chosen = torch.isin(self.bundles.cumsum(0) - 1, chosen)
        return super().arguments(given, chosen) | {"batch_num_images": self.bundles[is_chosen]}


class Frames(Pieces):
    """[videos, frames, ...]. A share is passed as videos of one frame each."""

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        _expect(data.ndim == 5)
        self.videos, frames = data.shape[:2]
        self.rows = self.costs = self.bundles = _ones(self.videos * frames)
        self.per_item = [frames] * self.videos

    def take(self, data: Tensor, chosen: Tensor) -> Tensor:
        chosen = to_device(chosen, data.device)
        return data[chosen // data.shape[1], chosen % data.shape[1]][:, None]


class JoinedFrames(Frames):
    """The features come as [videos, vectors, width]."""

    def shaped(self, name: str, addresses: Tensor, output: Tensor) -> Tensor:
        is_features = name == "pooler_output"
        return addresses.view(self.videos, -1, 1) if is_features else super().shaped(name, addresses, output)


class OneVisionFrames(Frames):
    """Each video's features end in a learned newline. So do those of each frame here, and only the last is kept."""

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        _expect("image_newline" not in names_in_forward(model))  # some versions add it to what would be addresses
        super().read(model, data, inputs)

    def shaped(self, name: str, addresses: Tensor, output: Tensor) -> Tensor:
        if name != "pooler_output":
            return super().shaped(name, addresses, output)
        by_frame = addresses.view(self.videos, -1, output.shape[1], 1)
        return torch.cat([by_frame[:, :, :-1].flatten(1, 2), by_frame[:, -1, -1:]], dim=1)


class Gemma4Images(Pieces):
    """[images, patches, ...], padded. The encoder works on the padding too, and drops it only from its result."""

    encoders = "gemma4_vision"
    beside: tuple[str, ...] = ("image_position_ids",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        places = inputs.get(self.beside[0])
        _expect(isinstance(places, Tensor) and places.ndim == data.ndim == 3)
        self._real_patches = (inputs[self.beside[0]] != -1).all(-1).sum(-1).cpu()
        _expect(not (self._real_patches % model.config.vision_config.pooling_kernel_size**2).any())

    def proportions(self, output: Tensor) -> Tensor:
        return self._real_patches if output.ndim == 2 else self.costs


class Gemma4Frames(Gemma4Images):
    beside = ("video_position_ids",)

    def read(self, model: Any, data: Tensor, inputs: Inputs) -> None:
        super().read(model, data, inputs)
        frames = inputs.get("num_frames_per_video")
        _expect(isinstance(frames, Tensor) and frames.sum() == len(data))
        self.per_item = inputs["num_frames_per_video"].tolist()

    def arguments(self, given: Inputs, chosen: Tensor) -> dict[str, Any]:
        return super().arguments(given, chosen) | {"num_frames_per_video": _ones(len(chosen))}


def ranges_of(sizes: Tensor, chosen: Tensor) -> Ranges:
    """The chosen ones, of runs of these sizes that are laid end to end."""
    return Ranges((sizes.cumsum(0) - sizes)[chosen], sizes[chosen])


def _in_pairs(count: int) -> list[int]:
    """7 gives [2, 2, 3]."""
    return [1] * count if count < 2 else [2] * (count // 2 - 1) + [2 + count % 2]


def _ones(count: int) -> Tensor:
    return torch.ones(count, dtype=torch.long, device="cpu")


def _on_host(table: Any, columns: int) -> Tensor:
    _expect(isinstance(table, Tensor | list | tuple))
    table = torch.as_tensor(table).cpu()
    _expect(table.ndim == 2 and table.shape[1] == columns and not table.is_floating_point())
    return table.long()


def _expect(holds: object) -> None:
    if not holds:
        raise UnknownFormError
