"""Tiny vision-language models, and batches of several images, videos and audio clips as their processors make them."""

import copy
import inspect
from functools import cache, partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

from ringspan_patches.verify.shrink import shrink, without_randomness
from tests.support.models import saved_and_loaded

TOKENS = {"image": 127, "video": 126, "audio": 121}
PIXTRAL = {"model_type": "pixtral", "head_dim": 16}
# Models that are not a type's default: the type, and its settings.
VARIANTS = {
    "pixtral": ("llava", {"vision_config": PIXTRAL, "vision_feature_select_strategy": "full"}),
    "gemma4": ("gemma4", {"vision_config": {}, "audio_config": {"output_proj_dims": 32}}),
}


@cache
def _load(kind):
    model_type, settings = VARIANTS.get(kind, (kind, {}))
    config = without_randomness(shrink(AutoConfig.for_model(model_type, **copy.deepcopy(settings))))
    if model_type in ("gemma3n", "gemma4"):
        config.audio_token_id = TOKENS["audio"]
    if model_type == "gemma3n":  # the vocabulary ends in the marks of images and of audio
        config.audio_soft_tokens_per_image = 6
        vars(config.vision_config).update(vocab_offset=110, vocab_size=10)
        vars(config.audio_config).update(vocab_offset=120, vocab_size=8, conf_num_hidden_layers=1)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():  # zeros would hide whatever they multiply
            weight.add_(torch.randn_like(weight), alpha=0.02)
    return saved_and_loaded(model)


def media_model(kind):
    with patch.object(AutoModel, "from_config", partial(_without_timm, AutoModel.from_config)):
        return copy.deepcopy(_load(kind)).train()


def _without_timm(build, config, **settings):
    """Gemma 3n's vision encoder needs that package."""
    return torch.nn.Identity() if config.model_type == "gemma3n_vision" else build(config, **settings)


def media_batch(model, images=(), videos=(), clips=(), rows=1, seed=0, **for_images):
    """`images` are sizes from 1 to 3, `videos` counts of frames, and `clips` lengths. Rows are padded on the right."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        media, runs = {}, []
        makers = partial(_images, **for_images), _videos, _clips
        for kind, make, sizes in zip(TOKENS, makers, (images, videos, clips), strict=True):
            if sizes:
                inputs, counts = make(model, sizes)
                media |= inputs
                runs += [(kind, count) for count in counts]
        lines = [_line(model, runs[len(runs) * row // rows : len(runs) * (row + 1) // rows]) for row in range(rows)]
    ids = torch.nn.utils.rnn.pad_sequence(lines, batch_first=True)
    kinds = sum(number * (ids == _token(model, kind)) for number, kind in enumerate(TOKENS, 1))
    markers = {"token_type_ids", "mm_token_type_ids"} & inspect.signature(model.forward).parameters.keys()
    text = {"input_ids": ids, "labels": ids.masked_fill((kinds > 0) | (ids == 0), -100)}
    return text | ({"attention_mask": (ids != 0).long()} if rows > 1 else {}) | dict.fromkeys(markers, kinds) | media


def _token(model, kind):
    return getattr(model.config, f"{kind}_token_id", None) or -1


def _line(model, runs):
    parts = [torch.randint(3, 100, (9,))]
    for kind, count in runs:
        parts += [torch.full((count,), _token(model, kind)), torch.randint(3, 100, (2,))]
    return torch.cat(parts)


def _images(model, sizes, **more):
    config, count = model.config.vision_config, len(sizes)
    if model.config.model_type.startswith("qwen"):
        pixels, grid = _qwen_patches(config, [[1, 2 * size, 4] for size in sizes])
        inputs = {"pixel_values": pixels, "image_grid_thw": grid}
    elif config.model_type == "gemma4_vision":
        inputs = dict(zip(("pixel_values", "image_position_ids"), _gemma4_patches(config, sizes), strict=True))
    elif config.model_type == "pixtral":
        side = 2 * config.patch_size
        image_sizes = torch.tensor([[side * min(size, 2), side * (1 + size // 3)] for size in sizes])
        inputs = {"pixel_values": torch.randn(count, 3, 2 * side, 2 * side), "image_sizes": image_sizes}
    elif hasattr(model.config, "image_grid_pinpoints"):
        side = config.image_size
        image_sizes = torch.tensor([[side // size, 2 * side] for size in sizes])
        inputs = {"pixel_values": torch.randn(count, 3, 3, side, side), "image_sizes": image_sizes}
    else:
        side = config.image_size if isinstance(config.image_size, int) else config.image_size[0]
        inputs = {"pixel_values": torch.randn(count, 3, side, side)}
    return inputs | more, feature_counts(model.model.get_image_features, inputs | more)


def _videos(model, frames):
    config = model.config.vision_config
    if model.config.model_type.startswith("qwen"):
        pixels, grid = _qwen_patches(config, [[count, 4, 6] for count in frames])
        # From Qwen3 on, a timestamp comes between any two frames.
        counts = [6] * sum(frames) if model.config.model_type.startswith("qwen3") else [6 * n for n in frames]
        return {"pixel_values_videos": pixels, "video_grid_thw": grid}, counts
    if config.model_type == "gemma4_vision":
        pixels, places = _gemma4_patches(config, [2] * sum(frames))
        inputs = {"pixel_values_videos": pixels, "video_position_ids": places}
        inputs["num_frames_per_video"] = torch.tensor(frames)
    else:
        inputs = {"pixel_values_videos": torch.randn(len(frames), frames[0], 3, config.image_size, config.image_size)}
    return inputs, feature_counts(model.model.get_video_features, inputs)


def _clips(model, lengths):
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    inputs = {"input_features": torch.randn(*is_real.shape, 128), "input_features_mask": is_real}
    if model.config.model_type == "gemma3n":
        return inputs, [model.config.audio_soft_tokens_per_image] * len(lengths)
    with torch.no_grad():
        return inputs, model.model.get_audio_features(**inputs).attention_mask.sum(1).tolist()


def _qwen_patches(config, grid):
    grid = torch.tensor(grid)
    return torch.randn(int(grid.prod(1).sum()), 3 * config.temporal_patch_size * config.patch_size**2), grid


def _gemma4_patches(config, sizes):
    pool = config.pooling_kernel_size
    places = [torch.cartesian_prod(torch.arange(pool * size), torch.arange(pool)) for size in sizes]
    places = torch.nn.utils.rnn.pad_sequence(places, batch_first=True, padding_value=-1)
    return torch.randn(*places.shape[:2], 3 * config.patch_size**2), places


def feature_counts(method, inputs):
    with torch.no_grad():
        features = method(*list(inputs.values())[:1], **dict(list(inputs.items())[1:]), return_dict=True).pooler_output
    return [item.shape[:-1].numel() for item in features]


class Sizes(TorchDispatchMode):
    """What one rank works on. Hooks could not tell, because they keep an encoder whole."""

    def __init__(self, model):
        super().__init__()
        self._table = model.get_input_embeddings().weight
        self.pixels = self.embedded = 0
        self.vectors = set()  # the counts in tensors of the decoder's width

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.convolution.default and args[0].shape[1] == 3:
            self.pixels += args[0].numel()
        if op is torch.ops.aten.embedding.default and args[0] is self._table:
            self.embedded += args[1].numel()
        for x in tree_leaves(result):
            has_memory = type(x) is torch.Tensor and not x.is_meta
            if has_memory and x.is_floating_point() and x.shape[-1:] == self._table.shape[1:]:
                self.vectors.add(x.shape[:-1].numel())
        return result
