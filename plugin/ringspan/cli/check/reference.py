"""A small Llama, its batches, and the untouched model in one process that a run on the ring must match.

No bf16 run gives the exact gradients. So the untouched model runs twice: in float64, which gives the truth, and in
bf16, which shows how far rounding alone moves each gradient. The ring may be off by a small multiple of that.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM

from ringspan.cli.check.attention import packed_documents
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.results import Figures, Result, verdict

Batch = dict[str, Tensor]
Outcome = dict[str, Tensor]  # "loss", and each weight's gradient by the weight's name

# The ring rounds each block's share where one device rounds only the sum, and FSDP rounds each rank's gradient.
ALLOWED_RATIO = 2.0
# The loss is one number, so the untouched model's rounding errors may cancel in it by chance.
_LEAST_LOSS_ERROR = torch.finfo(torch.bfloat16).eps / 16
_HEADS, VOCABULARY = 4, 256


def small_llama(job: CheckJob, seed: int = 0) -> Any:
    """Build the test model in fp32, with the same weights on every rank."""
    width = _HEADS * job.sizes.head_dim
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=3,
        num_attention_heads=_HEADS,
        num_key_value_heads=_HEADS // 2,
        initializer_range=width**-0.5,  # scores of size 1; near zero, any keys would give the same weights
        use_cache=False,
    )
    torch.manual_seed(seed)
    return with_bf16_values(LlamaForCausalLM(config).train()).to(job.device)


def with_bf16_values(model: Any) -> Any:
    """Round its fp32 weights to values that bf16 holds exactly, so that only the arithmetic rounds."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


def make_batch(job: CheckJob, packed: bool) -> Batch:
    """Make a batch of one sequence. The packed one has a length that the ranks cannot share evenly."""
    tokens = job.ranks * job.sizes.checked_tokens
    return batch_of(packed_documents(tokens + 3) if packed else [tokens], job)


def batch_of(docs: list[int], job: CheckJob) -> Batch:
    positions = torch.cat([torch.arange(length) for length in docs])[None]
    ids = torch.randint(VOCABULARY, positions.shape, generator=torch.Generator().manual_seed(len(docs)))
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    return {name: values.to(job.device) for name, values in batch.items()}


def forward_and_backward(model: nn.Module, batch: Batch, autocast: bool = False) -> Outcome:
    model.zero_grad()
    with torch.autocast(batch["input_ids"].device.type, torch.bfloat16, enabled=autocast):
        loss = model(**batch).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def gradients(model: nn.Module) -> Outcome:
    """Gather each weight's gradient, on every rank. A missing one is zeros, which then count as wrong."""
    return {name: whole(torch.zeros_like(x) if x.grad is None else x.grad) for name, x in model.named_parameters()}


def whole(tensor: Tensor) -> Tensor:
    """Copy a tensor, with an all-gather if FSDP has sharded it."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def judge(
    name: str, outcome: Outcome, untouched: nn.Module, batch: Batch, autocast: bool, least_error: float = 0.0
) -> Result:
    """Compare a run with the reference. `autocast` is False if its weights were cast to bf16, as FSDP does.

    Each gradient of the untouched model in bf16 counts as off by at least `least_error`.
    """
    exact = forward_and_backward(_with_weights_in(torch.float64, untouched), batch)
    in_bf16 = _with_weights_in(torch.float32 if autocast else torch.bfloat16, untouched)
    errors, plain_errors = _errors(outcome, exact), _errors(forward_and_backward(in_bf16, batch, autocast), exact)
    plain_errors = {key: max(x, _LEAST_LOSS_ERROR if key == "loss" else least_error) for key, x in plain_errors.items()}

    ratios = torch.tensor([errors[key] for key in exact]) / torch.tensor([plain_errors[key] for key in exact])
    worst, ratio = list(exact)[int(ratios.argmax())], float(ratios.max())  # torch takes a NaN for the largest
    text = f"at worst {ratio:.2f}x the plain bf16 model's error, allowed {ALLOWED_RATIO:g}x"
    figures: Figures = {"worst": worst, "ratio": ratio, "error": errors[worst], "plain_error": plain_errors[worst]}
    figures["loss_error"] = errors["loss"]
    return Result(name, verdict(ratio <= ALLOWED_RATIO), f"{text} ({errors[worst]:.1e} in {worst})", figures)


def _with_weights_in(dtype: torch.dtype, model: nn.Module) -> nn.Module:
    """Copy a model with cast weights. `model.to` would round RoPE's frequencies too, and excuse a larger error."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def _errors(outcome: Outcome, exact: Outcome) -> dict[str, float]:
    return {key: float((outcome[key].double() - truth).norm() / truth.norm()) for key, truth in exact.items()}
