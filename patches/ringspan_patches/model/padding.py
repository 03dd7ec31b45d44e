"""Padded positions are computed, as in the plain model, unless a call proves that nobody will read them.

    the stock loss, token_logprobs, TRL's head, a stock pooling head    skipped, unless a label is predicted from one
    any other call                                                      computed, unless the option skip_padding is on

Computed padding is laid out like any token, and `Batch.is_key` hides it from attention and from recurrent layers.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from ringspan import remedies
from ringspan.comm.host_link import any_rank
from ringspan.errors import UnsupportedError
from ringspan_patches.model.attention import peculiarity_of
from ringspan_patches.model.call import Step, ring_masks

if TYPE_CHECKING:
    from ringspan_patches.model.on_ring import ModelOnRing


def only_the_loss_reads(step: Step) -> None:
    """The last hidden states go into a library's loss and nowhere else, so padding may be skipped."""
    wants_all_layers = step.inputs.get("output_hidden_states")
    if wants_all_layers is None:
        wants_all_layers = step.decoder.config.output_hidden_states
    step.may_read_padding &= bool(wants_all_layers)


def pools_real_tokens(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether this is a sequence classifier, and no token that a stock one could pool is padding.

    A decoder's takes the last token that is not `pad_token_id`. An encoder's takes the first, or a masked mean.
    """
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if type(model).__name__ not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.values():
        return False
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.is_meta or inputs.get("output_router_logits"):
        return False
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    if ids is None or pad_id is None or ids.shape != mask.shape:
        last = mask[:, -1]
    else:
        last = mask.gather(1, ((ids != pad_id) * torch.arange(ids.shape[1], device="cpu")).argmax(1, keepdim=True))
    return bool(last.all() and (isinstance(model, GenericForSequenceClassification) or mask[:, 0].all()))


def needs_the_general_path(ring: "ModelOnRing", step: Step, inputs: Mapping[str, Any]) -> bool:
    """On the bare shard, an indexer or a position bias cannot hide computed padding. `inputs` are the decoder's."""
    if ring.tensor_parallel or ring.is_pipeline_stage:
        return False
    mask, replicas = inputs.get("attention_mask"), ring.replicas
    if made := ring_masks(mask):
        mask = made[0].padding
    wanted = isinstance(mask, Tensor) and not mask.is_meta and ring.computes_padding(step)
    if not (wanted or replicas) or not any(map(peculiarity_of, step.survey.in_decoder)):
        return False
    wanted = wanted and not step.on_host({"attention_mask": mask})["attention_mask"].all()
    if replicas := ring.replicas_in_step():  # the two paths gather weights in different orders
        (wanted,) = any_rank([wanted], replicas, step.device)
    return wanted


def refuse_peculiar_layers(step: Step) -> None:
    """For computed padding under tp or pp, which have no general path."""
    for layer in step.survey.in_decoder:
        if peculiarity := peculiarity_of(layer):
            raise UnsupportedError(
                f"{step.survey.names[layer]} {peculiarity}, so under tensor or pipeline parallelism it cannot compute "
                "padded positions. Set the labels that they would predict to -100, and, if your code ignores the "
                f"outputs there, set {remedies.option('skip_padding', True)}."
            )
