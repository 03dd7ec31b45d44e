"""Every feature of a model on the ring, once. The tests run each under FSDP2, DDP and Trainer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, kl_div
from transformers import CONFIG_MAPPING, AutoModelForMaskedLM, AutoModelForSequenceClassification

import ringspan
from ringspan_patches.model.head.logprobs import allow_without_a_ring
from tests.general.edits import SEVERAL, edited
from tests.model.test_families import NO_DROPOUT
from tests.model.test_hybrids import hybrid
from tests.model.test_position_bias import biased
from tests.support.indexed import indexed, needs_indexers
from tests.support.latent import latent_model
from tests.support.media import media_batch, media_model
from tests.support.models import packed_batch, padded_batch, plain_batch, tiny_model
from tests.support.prefixes import GROUP, shared_batch

# Losses


def stock_loss(model, batch):
    return model(**batch).loss


def without_labels(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def logprobs(model, batch):
    return -ringspan.token_logprobs(model, **batch).mean()


def smoothed(model, batch):
    logits = model(**without_labels(batch)).logits[:, :-1].float()
    return cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten(), label_smoothing=0.1)


def with_z_loss(model, batch):
    logits = model(**without_labels(batch)).logits.float()
    return cross_entropy(logits[0, :-1], batch["labels"][0, 1:]) + 0.01 * logits.logsumexp(-1).square().mean()


def with_lazy_logits(model, batch):
    outputs = model(**batch)
    return outputs.loss + 0.01 * outputs.logits.float().logsumexp(-1).square().mean()


def distilled(model, batch):
    with torch.no_grad():
        teacher = (model(**without_labels(batch)).logits.float() / 2).log_softmax(-1)
    student = model(**without_labels(batch)).logits.float().log_softmax(-1)
    return kl_div(student, teacher, log_target=True, reduction="batchmean")


# Models and batches


def checkpointed(reentrant=False):
    model = tiny_model()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def with_lora():
    return get_peft_model(tiny_model(), LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def one_sequence():
    return plain_batch(1, 65)


def packed():
    return packed_batch([30, 5, 1, 29])


def padded():
    return padded_batch([40, 7, 23], "right")


def with_images(kind):
    return {"model": partial(media_model, kind), "batch": lambda: media_batch(media_model(kind), images=(1, 2, 3))}


@dataclass(frozen=True)
class Feature:
    model: Callable = tiny_model
    batch: Callable = one_sequence
    loss: Callable = stock_loss
    options: dict = field(default_factory=dict)
    # Those in ringspan's own code. Each forward reads its batch once, and weights that got no gradient cost one more.
    waits: int = 1

    def reference(self):
        allow_without_a_ring(model := self.model())
        return model


ALL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}  # so that rounding changes no token's route
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
SHARDED = {"outputs": "sharded"}

FEATURES = {
    # Batches
    "one sequence": Feature(),
    "lengths for cuDNN": Feature(batch=partial(plain_batch, 1, 512)),
    "packed": Feature(batch=packed),
    "padded": Feature(batch=padded),
    "shared prefixes": Feature(batch=partial(shared_batch, GROUP)),
    # Losses
    "token_logprobs": Feature(batch=partial(shared_batch, GROUP, "left"), loss=logprobs),
    "whole logits": Feature(batch=padded, loss=smoothed),
    "smoothing": Feature(batch=padded, loss=smoothed, options=SHARDED),
    "z-loss": Feature(loss=with_z_loss, options=SHARDED),
    "lazy logits": Feature(batch=padded, loss=with_lazy_logits, waits=2),
    "distillation": Feature(loss=distilled, options=SHARDED, waits=2),
    # Options
    "checkpointing": Feature(checkpointed, packed),
    "offload": Feature(partial(checkpointed, reentrant=True), options={"offload": True}),
    "tiles": Feature(checkpointed, packed, options={"tile_tokens": 16, "tile_kv_heads": 1}),
    "neighbour route": Feature(options={"route": "neighbour"}),
    "head parallel": Feature(batch=packed, options={"head_parallel": 2}),
    "LoRA": Feature(with_lora, padded),
    # The general path, which also reads the mask that transformers is about to make
    "hooks and subclasses": Feature(partial(edited, *SEVERAL), packed, waits=2),
    "own attention, padded": Feature(partial(edited, "sdpa_with_the_models_mask"), padded, waits=2),
    # Families
    "window": Feature(partial(tiny_model, "gemma3_text", **WINDOWS), packed),
    "softcap": Feature(partial(tiny_model, "gemma2", attn_logit_softcapping=5.0, **WINDOWS)),
    "sinks": Feature(partial(tiny_model, "gpt_oss", **ALL_EXPERTS | WINDOWS)),
    "router loss": Feature(partial(tiny_model, "mixtral", output_router_logits=True, **ALL_EXPERTS), padded),
    "latent attention": Feature(latent_model, packed),
    "indexer": Feature(partial(indexed, "deepseek_v32"), waits=2),
    "position bias": Feature(partial(biased, "inkling_text")),
    "delta net": Feature(partial(hybrid, "qwen3_5_text"), padded),
    "Mamba-2": Feature(partial(hybrid, "bamba")),
    "encoder": Feature(partial(tiny_model, "bert", AutoModelForMaskedLM, **NO_DROPOUT), padded),
    "classifier": Feature(
        partial(tiny_model, auto=AutoModelForSequenceClassification),
        lambda: padded() | {"labels": torch.tensor([0, 1, 1])},
    ),
    "LLaVA": Feature(**with_images("llava"), waits=6),
    "Qwen3-VL": Feature(**with_images("qwen3_vl"), waits=5),
}


def available():
    """The names of those that this version of transformers has."""
    missing = {"indexer": needs_indexers.args[0], "position bias": "inkling_text" not in CONFIG_MAPPING}
    return [name for name in FEATURES if not missing.get(name)]
