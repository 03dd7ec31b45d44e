"""The rates that `ringspan plan` needs besides attention's and the link's: a layer's weights, and the host's memory."""

from collections.abc import Iterator

import torch

from ringspan.cli.check.clock import warm_seconds
from ringspan.cli.check.job import CheckJob
from ringspan.cli.check.results import Check, Result
from ringspan.comm.transport import as_transport
from ringspan.costs.flops import BACKWARD_COST
from ringspan_patches.attach import enable_activation_checkpointing

_ROW = 16  # tokens, so that attention itself takes next to no time


def measure_layers(name: str, job: CheckJob) -> Iterator[Result]:
    """Checkpointed layers of Llama-8B's shape. Norms and activations take their time, but count no FLOPs."""
    from transformers import LlamaConfig, LlamaModel  # an optional package here

    sizes = job.sizes
    width = sizes.timed_heads * sizes.head_dim
    heads = {"num_attention_heads": sizes.timed_heads, "num_key_value_heads": sizes.timed_kv_heads}
    config = LlamaConfig(
        vocab_size=8, hidden_size=width, intermediate_size=7 * width // 2, num_hidden_layers=2, use_cache=False, **heads
    )
    with job.device:
        model = LlamaModel(config).bfloat16().train()
        ids = torch.randint(config.vocab_size, (2 * sizes.timed_tokens // _ROW, _ROW))
    enable_activation_checkpointing(model)

    def step() -> None:
        model.zero_grad()
        model(input_ids=ids).last_hidden_state.sum().backward()

    flops = (2 + BACKWARD_COST) * 2 * sum(weight.numel() for weight in model.layers.parameters()) * ids.numel()
    tflops = flops / warm_seconds({"layers": step}, as_transport(None), job)["layers"] / 1e12
    yield Result(name, "measured", f"{tflops:.3g} TFLOP/s", {"layer_tflops": tflops})


def measure_host_copies(name: str, job: CheckJob) -> Iterator[Result]:
    """Measure copies to pinned host memory and back, as `offload` makes them."""
    values = 8 * job.sizes.timed_tokens * job.sizes.timed_heads * job.sizes.head_dim
    on_device = torch.ones(values, dtype=torch.bfloat16, device=job.device)
    on_host = torch.empty(values, dtype=torch.bfloat16, pin_memory=bool(job.gpus))

    def there_and_back() -> None:
        on_host.copy_(on_device, non_blocking=True)
        on_device.copy_(on_host, non_blocking=True)

    rate = 2 * on_device.nbytes / warm_seconds({"copies": there_and_back}, as_transport(None), job)["copies"] / 1e9
    yield Result(name, "measured", f"{rate:.3g} GB/s", {"host_gb_per_second": rate})


CHECKS = [
    Check("layers without attention", measure_layers, needs=("transformers",)),
    Check("copies to and from the host", measure_host_copies),
]
