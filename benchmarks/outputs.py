"""A rank's peak memory for a loss that is written by hand, over one process's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div
from transformers import LlamaConfig, LlamaForCausalLM

import ringspan
from benchmarks.harness import run_ranks
from benchmarks.report import Result
from benchmarks.resident import fullest_ranks_peak, return_freed_tensors

CP, VOCABULARY = 4, 16384
Loss = Callable[[nn.Module, Tensor], Tensor]


class WithValueHead(LlamaForCausalLM):
    """A subclass with a head and a term of its own, written with no thought of a ring."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.value = nn.Linear(config.hidden_size, 1)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        hidden = self.model(input_ids).last_hidden_state
        logits = self.lm_head(hidden)
        own_terms = self.value(hidden).square().mean() + 1e-4 * logits.logsumexp(-1).square().mean()
        return self.loss_function(logits, labels, VOCABULARY) + own_terms


def _smoothed(model: nn.Module, ids: Tensor) -> Tensor:
    logits = model(input_ids=ids).logits[:, :-1].contiguous()
    return cross_entropy(logits.view(-1, VOCABULARY), ids[:, 1:].flatten(), label_smoothing=0.1)


def _distilled(model: nn.Module, ids: Tensor) -> Tensor:
    with torch.no_grad():
        teacher = (model(input_ids=ids).logits / 2).softmax(-1)
    return kl_div((model(input_ids=ids).logits / 2).log_softmax(-1), teacher, reduction="batchmean")


CASES: dict[str, tuple[type[LlamaForCausalLM], Loss]] = {
    "label smoothing on logits": (LlamaForCausalLM, _smoothed),
    "distillation": (LlamaForCausalLM, _distilled),
    "a subclass with a value head and a z-loss": (WithValueHead, lambda model, ids: model(ids, ids)),
}


def own_losses(quick: bool) -> list[Result]:
    length, results = 128 if quick else 2048, []
    for case in CASES:
        alone = run_ranks(1, _peak, case, length, None)
        shares = {'outputs="sharded"': "sharded", 'outputs="whole"': "whole"}
        measure = f"Peak memory of a rank over one process's, cp {CP}, 2 rows of {length:,} tokens: {case}"
        results.append(
            Result(
                measure, {name: run_ranks(CP, _peak, case, length, outputs) / alone for name, outputs in shares.items()}
            )
        )
    return results


def _peak(case: str, length: int, outputs: Any) -> int:
    return_freed_tensors()
    model_class, loss = CASES[case]
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = model_class(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **shape)).train()
    ids = torch.randint(VOCABULARY, (2, length))
    if outputs:
        ringspan.parallelize(model, ringspan.init_mesh(cp=CP), "ddp", outputs=outputs)
    loss(model, ids[:, :32]).backward()  # loads the code, and makes the gradients
    return fullest_ranks_peak(lambda: loss(model, ids).backward())
