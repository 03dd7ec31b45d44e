"""The batches that a model is checked on."""

from collections.abc import Iterator
from typing import Any

import torch

from ringspan.nn.loss import IGNORED
from ringspan_patches.verify.images import has_vision, with_image
from ringspan_patches.verify.other_batches import make_other_batches

_COMPRESSED = {"compressed_sparse_attention", "heavily_compressed_attention"}
_INDEXED = {"indexed_attention", *_COMPRESSED}


class PackedForTheRing(dict[str, Any]):
    """A packed row that the plain model cannot keep apart, and so gets one document at a time."""

    def documents(self) -> Iterator[tuple[dict[str, Any], float]]:
        """Each one's batch, and its share of the targets."""
        lengths, targets = self["cu_seq_lens_q"].diff().tolist(), int((self["labels"] != IGNORED).sum())
        switches = {name: value for name, value in self.items() if not torch.is_tensor(value)}
        for ids in self["input_ids"].split(lengths, dim=1):
            if ids.shape[1] > 1:
                yield switches | {"input_ids": ids, "labels": ids}, (ids.shape[1] - 1) / targets


def make_batches(model: Any, length: int) -> dict[str, dict[str, Any]]:
    """Lengths are uneven, and each batch has a document too long to stay on one rank."""
    if not _is_a_language_model(model):
        return make_other_batches(model, length)
    generator = torch.Generator().manual_seed(0)
    config = model.config.get_text_config()

    def batch(rows: int) -> dict[str, Any]:
        ids = torch.randint(4, config.vocab_size * 3 // 4, (rows, length), generator=generator)  # no special tokens
        return {"input_ids": ids, "labels": ids.clone(), "use_cache": False}

    columns, packed, padded = torch.arange(length), batch(1), batch(3)
    docs = [length // 5, 1, 2]
    packed["position_ids"] = torch.cat([torch.arange(n) for n in (*docs, length - sum(docs))])[None]
    packed["labels"][packed["position_ids"] == 0] = IGNORED
    if _INDEXED & set(getattr(config, "layer_types", None) or ()):  # these take no notice of positions
        packed["cu_seq_lens_q"] = torch.tensor([0, *docs, length - sum(docs)]).cumsum(0).int()
        if _cannot_pack(config):
            packed = PackedForTheRing(packed)
            if hasattr(config, "output_router_logits"):  # a router's loss is no sum over documents
                packed["output_router_logits"] = False
    real = torch.stack([columns >= length * 2 // 3, columns >= 0, columns < length // 4])
    padded["attention_mask"] = real.long()
    padded["labels"][~real | (real.cumsum(1) == 1)] = IGNORED
    batches = {"plain": batch(1), "packed": packed, "padded": padded}
    if has_vision(model) and (image := with_image(model, batch(1), generator)):
        batches["image"] = image
    return batches


def _is_a_language_model(model: Any) -> bool:
    is_speech_to_text = model.main_input_name in ("input_features", "input_values")
    predicts_tokens = model.can_generate() or type(model).__name__.endswith(
        ("ForMaskedLM", "ForCausalLM", "LMHeadModel")
    )
    return predicts_tokens and not (model.config.is_encoder_decoder or is_speech_to_text)


def _cannot_pack(config: Any) -> bool:
    """In one process, these models ignore `cu_seq_lens_q`, fail on it, or need a GPU's kernels for it."""
    has_own_indexer = hasattr(config, "index_pool_size") or hasattr(config, "index_block_size")
    return has_own_indexer or not {"linear_attention", *_COMPRESSED}.isdisjoint(config.layer_types)
