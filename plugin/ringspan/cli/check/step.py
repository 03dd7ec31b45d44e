"""The time and peak memory of a whole training step: ringspan's, torch's ring's, and the planner's forecast.

The step is the one that the planner models: FSDP2, fp32 weights, bf16 compute, gradient checkpointing and AdamW.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import pad
from transformers import LlamaConfig, LlamaForCausalLM

import ringspan
from ringspan.cli.check.clock import warm_seconds
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.results import Check, Figures, Result
from ringspan.cli.check.torch_ring import peer_checks, torch_ring
from ringspan.comm.transport import as_transport
from ringspan.costs.hardware import GIB, GPUS, Hardware, gpu_named_in
from ringspan.planner import job as planned
from ringspan.planner.memory import estimate_memory
from ringspan.planner.read_shape import read_shape
from ringspan.planner.timing import estimate_time
from ringspan.planner.work import count_work, masks_of
from ringspan_patches.attach import enable_activation_checkpointing


def measure_ringspan(name: str, job: CheckJob) -> Iterator[Result]:
    model = ringspan.parallelize(_llama(job), ringspan.init_mesh(cp=job.ranks), compute_dtype=torch.bfloat16)
    ids = _token_ids(job)

    def forward_and_backward() -> Tensor:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss.detach()

    yield _measure(name, model, forward_and_backward, job)
    yield _forecast(job)


def measure_torch_ring(kernel: str, name: str, job: CheckJob) -> Iterator[Result]:
    model, ids = _llama(job), _token_ids(job)
    ring, everyone = ringspan.init_mesh(cp=job.ranks)["cp"], init_device_mesh(job.device.type, (job.ranks,))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=everyone, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    rows = ids, torch.arange(ids.shape[1], device=ids.device)[None], pad(ids[:, 1:], (0, 1), value=-100)

    def forward_and_backward() -> Tensor:
        mine, positions, targets = (row.clone() for row in rows)
        with torch_ring(ring, kernel, [mine, positions, targets]):
            # Without a mask, transformers would take the jump in a shard's positions for a new document.
            inputs = {"input_ids": mine, "position_ids": positions, "attention_mask": torch.ones_like(mine)}
            loss = model(**inputs, labels=mine, shift_labels=targets).loss
            loss.backward()
        return loss.detach()

    yield _measure(name, model, forward_and_backward, job)


def _measure(name: str, model: Any, forward_and_backward: Callable[[], Tensor], job: CheckJob) -> Result:
    optimizer, everyone = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), as_transport(None)
    step = partial(_step, optimizer, forward_and_backward)
    loss = float(everyone.all_gather(step()[None]).mean())  # the optimizer's state exists from here on
    if job.gpus:
        torch.cuda.reset_peak_memory_stats()
    seconds = warm_seconds({"step": step}, everyone, job)["step"]

    text = f"{seconds:.3g} s for {_length(job):,} tokens, first loss {loss:.3f}"
    figures: Figures = {"seconds": seconds, "tokens": _length(job), "first_loss": loss}
    if job.gpus:
        mine = torch.tensor([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()], device=job.device)
        allocated, reserved = everyone.all_gather(mine).amax(0).tolist()
        text += f", at most {allocated / GIB:.2f} GiB allocated and {reserved / GIB:.2f} GiB reserved on a rank"
        figures |= {"peak_bytes": allocated, "peak_reserved_bytes": reserved}
    return Result(name, "measured" if math.isfinite(loss) else "failed", text, figures)


def _step(optimizer: torch.optim.Optimizer, forward_and_backward: Callable[[], Tensor]) -> Tensor:
    optimizer.zero_grad(set_to_none=False)  # the planner counts the gradients of an earlier micro-batch
    loss = forward_and_backward()
    optimizer.step()
    return loss


def _forecast(job: CheckJob) -> Result:
    shape, length, setup = read_shape(_config(job)), _length(job), planned.Setup(cp=job.ranks)
    # A card that the planner does not know gets an H100's forecast, under that name.
    gpu = gpu_named_in(torch.cuda.get_device_name() if job.gpus else "") or "h100"
    training = planned.Job(shape, Hardware(GPUS[gpu], host_memory=0))
    work = count_work(ringspan.Layout.zigzag([length], job.ranks), masks_of(shape, [length]))
    seconds, peak = estimate_time(training, setup, work, length).seconds, estimate_memory(training, setup, length).total
    text = f"{seconds:.3g} s with one {gpu} for each rank, and {peak / GIB:.2f} GiB allocated on a rank"
    return Result("the planner's forecast", "measured", text, {"gpu": gpu, "seconds": seconds, "peak_bytes": peak})


def _length(job: CheckJob) -> int:
    """Return the sequence length. Ranks that share a GPU share its memory, so they get half the tokens."""
    return job.ranks * job.sizes.timed_tokens // (2 if job.shares_gpus else 1)


def _config(job: CheckJob) -> Any:
    """On a GPU, four layers of half Llama-8B's width."""
    heads = job.sizes.timed_heads // 2
    width = heads * job.sizes.head_dim
    return LlamaConfig(
        vocab_size=job.sizes.timed_vocabulary,
        hidden_size=width,
        intermediate_size=7 * width // 2,
        num_hidden_layers=4,
        num_attention_heads=heads,
        num_key_value_heads=job.sizes.timed_kv_heads // 2,
        max_position_embeddings=_length(job),
        use_cache=False,
    )


def _llama(job: CheckJob) -> Any:
    torch.manual_seed(0)
    with job.device:
        model = LlamaForCausalLM(_config(job)).train()
    enable_activation_checkpointing(model)
    return model


def _token_ids(job: CheckJob) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(job.sizes.timed_vocabulary, (1, _length(job)), generator=generator).to(job.device)


CHECKS = [Check("ringspan's step", measure_ringspan), *peer_checks("step on torch's ring", measure_torch_ring)]
