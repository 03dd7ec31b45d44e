"""What expert parallelism does to a rank's gathered weights and to its traffic. These are counts, not times."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

import ringspan
from benchmarks.harness import run_ranks
from benchmarks.report import Result
from ringspan.nn.weights import local_part

CP = 4
_SIZES = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128}


def experts(quick: bool) -> list[Result]:
    lengths = [256] if quick else [1024, 8192]
    counts = run_ranks(CP, _count_all, lengths)
    measures = [
        f"MB of one layer's experts that a rank gathers, cp {CP}",
        *(f"MB that the busiest rank sends in a step of {length:,} tokens, cp {CP}" for length in lengths),
    ]
    return [
        Result(measure, {f"expert_parallel={size}": each[number] / 1e6 for size, each in counts.items()})
        for number, measure in enumerate(measures)
    ]


def _count_all(lengths: list[int]) -> dict[int, list[int]]:
    mesh = ringspan.init_mesh(cp=CP)
    return {size: _count(mesh, size, lengths) for size in (CP, 2, 1)}


def _count(mesh: Any, size: int, lengths: list[int]) -> list[int]:
    """The bytes that are gathered, and then those that are sent for each length."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", num_key_value_heads=1, **_SIZES | _EXPERTS)
    model = ringspan.parallelize(AutoModelForCausalLM.from_config(config), mesh, expert_parallel=size)
    stack, counts = model.model.layers[0].mlp.experts, [0]

    def weigh(*_: object) -> None:
        counts[0] = sum(local_part(weight).nbytes for weight in stack.parameters())

    with (
        stack.act_fn.register_forward_hook(ringspan.declare(weigh)),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        model(input_ids=torch.arange(8)[None])  # the first forward also probes the model
    for length in lengths:
        ids = torch.randint(256, (1, length))
        with _Traffic() as traffic:
            model(input_ids=ids, labels=ids).loss.backward()
        counts.append(traffic.bytes)
    dist.all_reduce(most := torch.tensor(counts), dist.ReduceOp.MAX)
    return most.tolist()


class _Traffic(TorchDispatchMode):
    """Messages, and FSDP's collectives as a ring algorithm sends them: the whole tensor but for one rank's part."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.c10d.send.default:
            self.bytes += sum(x.nbytes for x in tree_leaves(args[0]))
        if op in (torch.ops.c10d._allgather_base_.default, torch.ops.c10d._reduce_scatter_base_.default):
            self.bytes += abs(args[0].nbytes - args[1].nbytes)
        return op(*args, **kwargs or {})
