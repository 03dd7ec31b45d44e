"""Tiny configs with the RoPE and the nesting of real ones."""

from transformers import AutoConfig

from tests.support.models import TINY

TEXT = TINY | {"vocab_size": 257, "initializer_range": 0.02}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def flat(kind, **changes):
    return AutoConfig.for_model(kind, **TEXT | changes)


def llama_3_1():
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
    rope["original_max_position_embeddings"] = 8192
    return flat("llama", max_position_embeddings=131072, head_dim=128, rope_parameters=rope)


def qwen_3_5(kind="qwen3_5", **changes):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    text = TEXT | {"head_dim": 32, "rope_parameters": rope | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
    text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    text |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    return AutoConfig.for_model(kind, text_config=text | changes, vision_config=vision)


def gemma_3():
    text = TEXT | {"max_position_embeddings": 131072, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14}
    return AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)


CONFIGS = {
    "llama": lambda: flat("llama"),
    "llama 3.1": llama_3_1,
    "partial": lambda: flat("glm", head_dim=16, partial_rotary_factor=0.5),
    "proportional": lambda: flat("llama", rope_parameters={"rope_type": "proportional", "partial_rotary_factor": 0.5}),
    "phi3": lambda: flat("phi3", original_max_position_embeddings=512),
    "qwen3.5": qwen_3_5,
    "gemma3": gemma_3,
    "gpt2": lambda: flat("gpt2"),
    "mixtral": lambda: flat("mixtral", num_local_experts=4, router_aux_loss_coef=0.5),
    "qwen3.5 moe": lambda: qwen_3_5(
        "qwen3_5_moe", **EXPERTS, shared_expert_intermediate_size=16, router_aux_loss_coef=0.5
    ),
}


def save_config(folder, name):
    CONFIGS[name]().save_pretrained(folder)
    return folder
