"""What every contender trains: a small Llama, on a new batch at each step."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import LlamaConfig, LlamaForCausalLM

RANKS = 2
KINDS = "dense", "packed", "padded", "checkpointed"
VOCABULARY, IGNORED = 2048, -100
TOLERANCE = 1e-4  # of each gradient's norm
Batch = dict[str, Tensor]
Gradients = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    kind: str
    tokens: list[int]  # in each step's batch, padding included

    @property
    def sequences(self) -> int:
        return 2 if self.kind == "padded" else 1

    def model(self) -> nn.Module:
        model = small_llama()
        if self.kind == "checkpointed":
            model.gradient_checkpointing_enable()
        return model

    def batches(self) -> list[Batch]:
        return [make_batch(self.kind, tokens, seed=step) for step, tokens in enumerate(self.tokens)]


def small_llama() -> nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return LlamaForCausalLM(config).train()


def make_batch(kind: str, tokens: int, seed: int) -> Batch:
    """Document lengths and padding change with the seed, so no contender can reuse the last step's plan."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (1, tokens), generator=generator)
    if kind == "padded":  # the second sequence is padded on the right, to the length of the first
        ids = ids.view(2, -1)
        lengths = torch.tensor([tokens // 2, int(torch.randint(2, tokens // 2, (), generator=generator))])
        mask = torch.arange(tokens // 2) < lengths[:, None]
        batch = {"attention_mask": mask.long(), "labels": ids.where(mask, IGNORED)}
    elif kind == "packed":  # log-normal lengths, whose median is an eighth of the sequence
        lengths = (tokens / 8 * torch.randn(64, generator=generator).exp()).long() + 1
        positions = torch.cat([torch.arange(length) for length in lengths])[None, :tokens]
        batch = {"position_ids": positions, "labels": ids.where(positions > 0, IGNORED)}
    else:
        batch = {"attention_mask": torch.ones_like(ids), "labels": ids.clone()}

    # ringmaster rounds the number of targets per rank, so it is exact only if that number is whole.
    scored = (batch["labels"][0, 1:] != IGNORED).nonzero()[:, 0] + 1
    batch["labels"][0, scored[: count_targets(batch) % RANKS]] = IGNORED
    return batch | {"input_ids": ids}


def shifted(labels: Tensor) -> Tensor:
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def count_targets(batch: Batch) -> int:
    return int((batch["labels"][:, 1:] != IGNORED).sum())


@cache
def one_process_gradients(kind: str, tokens: int, seed: int) -> Gradients:
    model = small_llama()
    model(**make_batch(kind, tokens, seed)).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def check_gradients(contender: str, gradients: Gradients, expected: Gradients) -> None:
    for name, wanted in expected.items():
        if not (error := (gradients[name] - wanted).norm() / wanted.norm()) <= TOLERANCE:
            raise ArithmeticError(f"{contender} gets {name}'s gradient wrong, by {error:.2g} of its norm.")
