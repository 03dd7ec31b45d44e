"""The bytes that a step of a model with latent attention sends, counted on a ring in this process."""

import copy
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.report import Result
from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Transport
from ringspan.costs.latent import LatentLayer
from ringspan.options import Options
from ringspan_patches.attach import attach

CP = 4
_MODEL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "q_lora_rank": 64}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 16}
_WIDTHS = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}  # an eighth of DeepSeek-V3's


def latent_bytes(quick: bool) -> list[Result]:
    ids, results = torch.randint(256, (1, 256 if quick else 2048)), []
    for latent in (32, 64):
        config = AutoConfig.for_model("deepseek_v3", kv_lora_rank=latent, **_MODEL, **_HEADS, **_WIDTHS)
        ours = _bytes_of_a_step(model := AutoModelForCausalLM.from_config(config), ids)
        with patch.object(LatentLayer, "sends_latent", lambda *_: False):
            expanded = _bytes_of_a_step(model, ids)
        measure = f"Bytes of a step over those with expanded K and V, 16 heads, a latent of {latent}, cp {CP}"
        results.append(Result(measure, {"ringspan": ours / expanded}))
    return results


def _bytes_of_a_step(model: Any, ids: torch.Tensor) -> int:
    def play(transport: Transport) -> int:
        sizes, exchange = [], transport.exchange

        def counting(sends: Any, receives: Any) -> Any:
            sizes.extend(x.nbytes for target, x in sends if target != transport.rank)
            return exchange(sends, receives)

        attach(own := copy.deepcopy(model), transport, Options())
        with patch.object(transport, "exchange", counting):
            own(input_ids=ids, labels=ids).loss.backward()
        return sum(sizes)

    return sum(play_ring(CP, play))
