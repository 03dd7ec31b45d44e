"""How much of a generation's cache and prefill falls to one rank. These are counts, not times."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

import ringspan
from benchmarks.report import Result
from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Transport
from ringspan.options import Options
from ringspan_patches.attach import attach
from ringspan_patches.features.generation.cache import RingCache

_SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24}


class Cost(NamedTuple):
    cache_bytes: int  # the most after any step, with the buffers' spare room
    prefill_flops: int


def generation(quick: bool) -> list[Result]:
    length, new_tokens = (256, 8) if quick else (4096, 32)
    cases = {
        "full attention": (_model("llama"), 1),
        "a window of an eighth": (_model("mistral", sliding_window=length // 8), 1),
        "latent attention": (_model("deepseek_v3", **_LATENT, num_key_value_heads=4, first_k_dense_replace=2), 1),
        "8 samples of one prompt": (_model("llama"), 8),
    }
    results = []
    for name, (model, samples) in cases.items():
        ids = torch.randint(3, 256, (1, length), generator=torch.Generator().manual_seed(0))
        arguments = {"input_ids": ids, "do_sample": True, "num_return_sequences": samples, "eos_token_id": None}
        plain = cost(model, model.generate, new_tokens, arguments)
        for cp in (2,) if quick else (2, 4, 8):
            busiest = busiest_rank(model, cp, new_tokens, arguments)
            for measure, ours, theirs in zip(("K/V cache", "Prefill FLOPs"), busiest, plain, strict=True):
                label = f"{measure} on the busiest rank x cp over plain generate's, {name}, cp {cp}"
                results.append(Result(label, {"ringspan": ours * cp / theirs}))
    return results


def busiest_rank(model: Any, cp: int, new_tokens: int, arguments: dict[str, Any]) -> Cost:
    def play(transport: Transport) -> Cost:
        own = copy.deepcopy(model)
        attach(own, transport, Options())
        ringspan.generate(own, input_ids=arguments["input_ids"][:1, -2:], max_new_tokens=1)  # it probes the model
        return cost(own, lambda **given: ringspan.generate(own, **given), new_tokens, arguments)

    return Cost(*map(max, zip(*play_ring(cp, play), strict=True)))


def cost(model: Any, generate: Any, new_tokens: int, arguments: dict[str, Any]) -> Cost:
    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    with FlopCounterMode(display=False, custom_mapping={cpu_attention: _attention_flops}) as counter:
        generate(**arguments, max_new_tokens=1)
    sizes: list[int] = []
    with model.register_forward_hook(lambda *call: sizes.extend(map(_cache_bytes, call[2].values()))):
        generate(**arguments, max_new_tokens=new_tokens)
    return Cost(max(sizes), counter.get_total_flops())


def _cache_bytes(output: Any) -> int:
    """0 for any other output than a cache. Of transformers' own, only the tokens that it shows count."""
    if isinstance(output, RingCache):
        return sum(x.untyped_storage().nbytes() for buffers in output.buffers.values() for x in buffers)
    kept = (x for layer in getattr(output, "layers", ()) for x in (layer.keys, layer.values))
    return sum(x.nbytes for x in kept if isinstance(x, Tensor))


def _attention_flops(q: Any, k: Any, v: Any, dropout: float = 0, is_causal: bool = False, **_: Any) -> int:
    """From shapes [batch, heads, tokens, dim]. The kernel skips what a causal flag hides, but not what a mask does."""
    diagonal = min(q[2], k[2])
    pairs = diagonal * (diagonal + 1) // 2 + (q[2] - diagonal) * k[2] if is_causal else q[2] * k[2]
    return 2 * q[0] * q[1] * pairs * (q[3] + v[3])


def _model(kind: str, **settings: Any) -> Any:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | _HEADS | settings)).eval()
