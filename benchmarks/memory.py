"""Peak memory, measured on CPU ranks or computed by a trace, and what the tiled loss costs."""

import argparse
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

import ringspan
from benchmarks.harness import run_ranks
from benchmarks.memory_trace import Training, trace
from benchmarks.report import HEADER, Result
from benchmarks.resident import peak_bytes, resident_bytes, return_freed_tensors
from ringspan.cli.plan.lengths import format_length
from ringspan.costs.hardware import GIB, GPUS, Hardware
from ringspan.options import Options
from ringspan.planner.job import Job, Setup
from ringspan.planner.memory import estimate_memory
from ringspan.planner.read_shape import read_shape

MIB = 2**20


def llama(vocabulary: int, width: int, mlp: int, layers: int, heads: int, kv_heads: int) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
    )


def llama_3_8b(layers: int = 32) -> LlamaConfig:
    return llama(128256, 4096, 14336, layers, 32, 8)


def scaling() -> list[Result]:
    def activations(tokens: int, cp: int) -> float:
        return run_ranks(cp, measure, llama(256, 128, 512, 2, 4, 2), tokens, Options())["step"] / MIB

    alone, results = activations(16384, 1), []
    for cp in 2, 4, 8:
        size = activations(16384, cp)
        name = f"Measured: activations x cp over one rank's, 16K tokens, cp {cp} ({size:.0f} and {alone:.0f} MiB)"
        results.append(Result(name, {"ringspan": size * cp / alone}))
    short, long = activations(3072, 2), activations(30720, 2)
    name = f"Measured: activations at 30K tokens over those at 3K, cp 2 ({long:.0f} and {short:.0f} MiB)"
    return [*results, Result(name, {"ringspan": long / short})]


def logits() -> list[Result]:
    peak = run_ranks(2, measure, llama(65536, 64, 256, 2, 2, 1), 2 * 10240, Options())["all"]
    name = f"Measured: peak ({peak / MIB:.0f} MiB) over a rank's fp32 logits, 10K tokens x 65,536"
    return [Result(name, {"ringspan": peak / (4 * 10240 * 65536)})]


def loss_cost() -> list[Result]:
    tiled, whole = run_ranks(1, _time_losses)
    name = f"Measured: CPU time of SmolLM2-135M's step, tiled loss over whole logits ({tiled:.1f} and {whole:.1f} s)"
    return [Result(name, {"ringspan": tiled / whole})]


def long_rows() -> list[Result]:
    """On 8 H100s: a row that fits without offload, and one that needs every option."""
    job, results = Job(read_shape(llama_3_8b()), Hardware(GPUS["h100"], host_memory=224)), []
    lean = {"tile_tokens": 8192, "keep_attention": False}
    for tokens, options in (2**20, lean), (6 * 2**20, lean | {"tile_kv_heads": 1, "offload": True}):
        setup, row = Setup(cp=8, changes=options), format_length(tokens)
        peak, memory = trace(llama_3_8b(), tokens, 8, 8, setup.options), estimate_memory(job, setup, tokens)
        name = f"Computed: GiB per device, Llama-3-8B, {row} tokens, 8 devices, {setup.changes}"
        results += [
            Result(name, {"ringspan": peak.device / GIB, "planner": memory.total / GIB}),
            Result(f"Computed: host GiB for each, {row}", {"ringspan": peak.host / GIB, "planner": memory.host / GIB}),
            Result(f"The planner's error, {row}", {"ringspan": abs(memory.total / peak.device - 1)}),
        ]
    return results


def method() -> list[Result]:
    config, results = llama(8192, 256, 1024, 4, 4, 2), []
    for options in {}, {"tile_tokens": 512, "tile_kv_heads": 1, "keep_attention": False}:
        real = run_ranks(2, measure, config, 8192, Options(**options))["all"]
        traced = trace(config, 8192, 2, 2, Options(**options), None).device
        name = f"The trace's error against a CPU run ({traced / MIB:.0f} and {real / MIB:.0f} MiB), {options}"
        results.append(Result(name, {"ringspan": abs(traced / real - 1)}))
    return results


def measure(config: Any, tokens: int, options: Options) -> dict[str, int]:
    """The fullest rank's peak of resident bytes: over those before the step, and before the model."""
    return_freed_tensors()
    cp = dist.get_world_size()
    rehearsal = Training(config, cp, options, None, "cpu")  # loads the code and the libraries' own buffers
    rehearsal.step(512 * cp)
    before_model = resident_bytes()
    training = Training(config, cp, options, None, "cpu")
    training.step(4 * cp)
    before_step = resident_bytes()
    peaks = peak_bytes(lambda: training.step(tokens)) - torch.tensor([before_step, before_model])
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    return dict(zip(("step", "all"), peaks.tolist(), strict=True))


def _time_losses() -> list[float]:
    """Median CPU seconds for 1,024 tokens in fp32. Longer rows and checkpointing make the loss's share smaller."""
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32).train()
    ringspan.parallelize(model, ringspan.init_mesh(), None)
    ids = torch.randint(model.config.vocab_size, (1, 1024), generator=torch.Generator().manual_seed(0))

    def seconds(ids: torch.Tensor, whole: bool) -> float:
        start = time.process_time()
        model(input_ids=ids, labels=ids, output_logits=whole).loss.backward()
        return time.process_time() - start

    seconds(ids[:, :16], whole=False)
    rounds = [(seconds(ids, whole=False), seconds(ids, whole=True)) for _ in range(3)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    benchmarks = {run.__name__: run for run in (scaling, logits, loss_cost, long_rows, method)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(benchmarks)}; all by default")
    names = parser.parse_args().names or benchmarks
    if unknown := [name for name in names if name not in benchmarks]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(benchmarks)}")
    torch.set_num_threads(1)
    print(HEADER, flush=True)
    for name in names:
        print(*benchmarks[name](), sep="\n", flush=True)


if __name__ == "__main__":
    main()
