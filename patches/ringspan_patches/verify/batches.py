"""The batches that a model is checked on."""

import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ringspan.nn.loss import IGNORED
from ringspan_patches.model.media.vision import blank_image, has_vision


def make_batches(model: Any, length: int) -> dict[str, dict[str, Any]]:
    """Lengths are uneven, and each batch has a document too long to stay on one rank."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size

    def batch(rows: int) -> dict[str, Any]:
        ids = torch.randint(4, vocabulary * 3 // 4, (rows, length), generator=generator)  # no special tokens
        return {"input_ids": ids, "labels": ids.clone(), "use_cache": False}

    columns, packed, padded = torch.arange(length), batch(1), batch(3)
    docs = [length // 5, 1, 2]
    packed["position_ids"] = torch.cat([torch.arange(n) for n in (*docs, length - sum(docs))])[None]
    packed["labels"][packed["position_ids"] == 0] = IGNORED
    real = torch.stack([columns >= length * 2 // 3, columns >= 0, columns < length // 4])
    padded["attention_mask"] = real.long()
    padded["labels"][~real | (real.cumsum(1) == 1)] = IGNORED
    batches = {"plain": batch(1), "packed": packed, "padded": padded}
    return batches | ({"image": with_image(model, batch(1), generator)} if has_vision(model) else {})


def with_image(model: Any, batch: dict[str, Any], generator: torch.Generator) -> dict[str, Any]:
    """Put a random image into the first row, across the first chunk edge of a ring of two or three."""
    image = blank_image(model, model.device, side=3)
    image["pixel_values"].copy_(torch.randn(image["pixel_values"].shape, generator=generator))
    with torch.no_grad():
        features = tree_leaves(model.get_image_features(**image, return_dict=True).pooler_output)
    tokens = sum(x.shape[:-1].numel() for x in features)
    ids, cut = batch["input_ids"], batch["input_ids"].shape[1] // 8
    ids = torch.cat([ids[:, :cut], ids.new_full((1, tokens), model.config.image_token_id), ids[:, cut:]], dim=1)
    is_image = ids == model.config.image_token_id
    markers = {"token_type_ids", "mm_token_type_ids"} & inspect.signature(model.forward).parameters.keys()
    text = {"input_ids": ids, "labels": ids.masked_fill(is_image, IGNORED)}
    return batch | text | image | dict.fromkeys(markers, is_image.long())
