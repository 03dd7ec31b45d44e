"""Recurrent layers on the ring, with the kernels of their packages, against transformers' torch code in one process.

The ring calls those kernels in ways that no model does by itself: with halos, with initial states, with more value
columns, and with many documents at once. A long document has its state passed on, and short ones trade heads.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from ringspan.cli.check.attention import packed_documents
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.launch import missing_packages
from ringspan.cli.check.models import ModelSetup
from ringspan.cli.check.reference import VOCABULARY, Batch, batch_of, forward_and_backward, judge, with_bf16_values
from ringspan.cli.check.results import Check, Result
from ringspan_patches.features.recurrent.recurrences import STAND_INS

_HEADS = 8
# The torch code works in fp32 inside, while the packages multiply in bf16. Their own tests allow about this error.
_LEAST_ERROR = 0.02


@dataclass(frozen=True)
class RecurrenceCheck:
    model_type: str
    packages: tuple[str, ...]
    config: Callable[[int], dict[str, Any]]  # from the head dim
    passes_states: bool = True

    def check(self, name: str, job: CheckJob) -> Iterator[Result]:
        if self.model_type not in CONFIG_MAPPING:
            yield Result(name, "skipped", f"this version of transformers has no {self.model_type}")
            return
        used = []
        for package in self.packages:
            if reason := missing_packages([package]) or (None if job.gpus else "it does not run on this device"):
                yield Result(f"{name}, kernel from {package}", "skipped", reason)
            else:
                used.append(import_module(package).__name__)  # transformers would pass over a broken one in silence

        dim, code = job.sizes.head_dim, " and ".join(used) or "torch code"
        short = {"short documents": packed_documents(job.ranks * dim // 2 + 3)}
        long = {"long documents": packed_documents(job.ranks * 16 * dim + 3)} if self.passes_states else {}
        model = self._model(job)
        for label, docs in (short | long).items():
            packed = batch_of(docs, job) | {"cu_seq_lens_q": torch.tensor([0, *docs]).cumsum(0).int().to(job.device)}
            with nullcontext() if job.gpus else _in_torch_code(model):
                outcome = forward_and_backward(ModelSetup().on_the_ring(self._model(job), job), packed)
            with _in_torch_code(model):
                result = judge(f"{name}, {code}, {label}", outcome, model, _apart(packed, docs), False, _LEAST_ERROR)
            yield result

    def _model(self, job: CheckJob) -> Any:
        """One recurrent layer, the same on every rank."""
        width = 2 * job.sizes.head_dim
        sizes = {"vocab_size": VOCABULARY, "hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
        settings: dict[str, Any] = {"initializer_range": width**-0.5, "use_cache": False}
        settings |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
        config = AutoConfig.for_model(self.model_type, **sizes | settings | self.config(job.sizes.head_dim))
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).train()
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # as initialized, a state would fade before it reaches the next rank
                weight.data = torch.linspace(-6, -2, weight.numel()).view_as(weight)
            elif name.endswith(("dt_bias", "dt_proj.bias")):
                weight.data = torch.linspace(-1, 1, weight.numel()).view_as(weight)
        return with_bf16_values(model).to(job.device)


def _apart(packed: Batch, docs: list[int]) -> Batch:
    """Unpack a packed sequence into a right-padded batch, which gives a causal model the same loss."""
    fillers = {"input_ids": 0, "labels": -100}
    return {name: pad_sequence([*packed[name][0].split(docs)], True, filler) for name, filler in fillers.items()}


@contextmanager
def _in_torch_code(model: Any) -> Iterator[None]:
    """Make the model's modelling file use its torch fallbacks, and no package's kernels, in the block."""
    file = vars(sys.modules[type(model).__module__])
    with ExitStack() as stack:
        for name in STAND_INS.keys() & file.keys():
            stack.callback(file.__setitem__, name, file[name])
            file[name] = torch_code(file[name])
        yield


def torch_code(kernel: Any) -> Callable[..., Any]:
    """Unwrap a function from the wrappers of ringspan, the `kernels` package and transformers."""
    kernel = inspect.unwrap(kernel)
    if isinstance(kernel, torch.nn.Module):
        kernel = inspect.getclosurevars(type(kernel).forward).nonlocals["func"]
    return inspect.unwrap(kernel)


def _gated_delta_net(dim: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": _HEADS // 2, "linear_num_value_heads": _HEADS}
    return {"layer_types": ["linear_attention"], "linear_key_head_dim": dim, "linear_value_head_dim": dim, **heads}


def _kimi_delta_attention(dim: int) -> dict[str, Any]:
    heads = {"linear_head_dim": dim, "linear_num_heads": _HEADS, "num_attention_heads": 2, "num_key_value_heads": 2}
    return {"layer_types": ["linear_attention"], "first_k_dense_replace": 1, **heads}


def _mamba2(dim: int) -> dict[str, Any]:
    mamba = {"mamba_n_heads": _HEADS, "mamba_d_head": dim // 2, "mamba_d_state": dim // 2, "mamba_chunk_size": dim // 2}
    return {"num_attention_heads": 2, "num_key_value_heads": 2, **mamba}


def _mamba1(dim: int) -> dict[str, Any]:
    return {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 1}


_FLA, _MAMBA = ("fla", "causal_conv1d"), ("mamba_ssm", "causal_conv1d")
CHECKS = [
    Check("gated delta net", RecurrenceCheck("qwen3_5_text", _FLA, _gated_delta_net).check),
    Check("Kimi delta attention", RecurrenceCheck("kimi_linear", _FLA, _kimi_delta_attention).check),
    Check("Mamba-2", RecurrenceCheck("bamba", _MAMBA, _mamba2).check),
    Check("Mamba-1", RecurrenceCheck("jamba", _MAMBA, _mamba1, passes_states=False).check),
]
