"""The settings of axolotl that the ring refuses. It reads the config before axolotl has filled in any default."""

from collections.abc import Iterator
from typing import Any

from ringspan.errors import UnsupportedError

# axolotl turns these on by itself. They change only the speed.
_AUTOMATIC_KERNELS = "lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel", "sdpa_varlen"

_SIZES = {
    "it starts axolotl's own context parallelism, which would split each sequence a second time": (
        "context_parallel_size sequence_parallel_degree"
    ),
    "it lays the ranks out without the ring. Data parallelism takes those that the ring leaves": (
        "tensor_parallel_size expert_parallel_size dp_shard_size dp_replicate_size"
    ),
}
_SWITCHES = {
    "it selects a trainer or a launcher that ringspan has not been checked against": (
        "trainer_cls reward_model process_reward_model diffusion_lm orpo_alpha relora use_ray deepspeed fsdp"
    ),
    "its batches may mark documents in the attention mask, or hold media, and ringspan has not been checked on them": (
        "pretraining_dataset streaming skip_prepare_dataset processor_type is_multimodal use_pose dpo_padding_free"
    ),
    "it replaces the loss, which the ring computes on each rank's own tokens, in tiles": (
        "chunked_cross_entropy flash_attn_cross_entropy use_eaft use_dft dpo_use_liger_kernel"
    ),
    "it replaces attention, which the ring computes with kernels of its own": (
        "xformers_attention sage_attention flex_attention s2_attention flash_optimum scaling_softmax fused_attn_kernel "
        "large_head_attention flash_attn_d512"
    ),
    "ringspan has its own, as the options tile_tokens, offload and memory in ringspan_options": (
        "tiled_mlp activation_offloading layer_offloading selective_checkpointing"
    ),
    "it changes the layers in a way that ringspan has not been checked against": (
        f"{' '.join(_AUTOMATIC_KERNELS)} flash_attn_fuse_mlp fp8 qat quantize_moe_experts ple_cpu_offload"
    ),
    "it samples or scores batches in a way that ringspan has not been checked against": (
        "batch_flattening balance_labels precompute_ref_log_probs"
    ),
    "its callback runs the model on some ranks, or counts by ranks": (
        "do_bench_eval do_causal_lm_eval eval_table_size generate_samples"
    ),
}


def check(cfg: dict[str, Any]) -> None:
    if refusals := list(_refusals(cfg)):
        raise UnsupportedError("ringspan_cp cannot be combined with:\n" + "\n".join(f"- {each}" for each in refusals))


def _refusals(cfg: dict[str, Any]) -> Iterator[str]:
    for reason, keys in _SIZES.items():
        yield from (f"{key}: {reason}. Leave it out." for key in keys.split() if cfg.get(key) not in (None, 1))
    for reason, keys in _SWITCHES.items():
        yield from (f"{key}: {reason}. Leave it out." for key in keys.split() if cfg.get(key))
    for key in map(str, cfg):
        if key.endswith("_hybrid_attn_impl") and cfg[key]:
            yield f"{key}: it replaces attention, which the ring computes with kernels of its own. Leave it out."
    if cfg.get("rl") not in (None, "dpo"):
        yield f"rl: {cfg['rl']}: only SFT and DPO have been checked. Use TRL's own trainer with ringspan.enable()."
    if cfg.get("optimizer") in ("muon", "muon_8bit", "dion", "sinkgd"):
        yield f"optimizer: {cfg['optimizer']}: it lays out a mesh of its own, without the ring. Choose another."
    attention = cfg.get("attn_implementation") or "sdpa"
    if attention not in ("sdpa", "eager", "flash_attention_2", "flash_attention_3"):
        yield f"attn_implementation: {attention}: the ring computes attention with kernels of its own. Use sdpa."
    if cfg.get("fsdp_config"):
        yield from _refusals_under_fsdp(cfg)
    for plugin in cfg.get("plugins") or ():
        if plugin.startswith("axolotl.integrations.") or _is_bundled(plugin):
            yield f"the plugin {plugin}: ringspan has not been checked against axolotl's own plugins. Leave it out."


def _refusals_under_fsdp(cfg: dict[str, Any]) -> Iterator[str]:
    """axolotl shards the model with a function of its own, in place of accelerate's."""
    for key in "activation_checkpointing", "cpu_ram_efficient_loading", "offload_params":
        if cfg["fsdp_config"].get(key) or cfg["fsdp_config"].get(f"fsdp_{key}"):
            instead = ", and set gradient_checkpointing" * (key == "activation_checkpointing")
            yield f"fsdp_config.{key}: ringspan has not been checked against axolotl's version. Leave it out{instead}."
    if (cfg.get("ringspan_options") or {}).get("expert_parallel", 1) != 1:
        yield "the option expert_parallel: axolotl would shard the experts like their layers. Leave it out."


def _is_bundled(plugin: str) -> bool:
    """axolotl also finds its own plugins by a short name, such as `liger.LigerPlugin`."""
    from importlib.util import find_spec

    package = plugin.replace(":", ".").partition(".")[0]
    return find_spec(package) is None and find_spec(f"axolotl.integrations.{package}") is not None


def leave_the_layers_plain(cfg: dict[str, Any]) -> None:
    cfg.update(dict.fromkeys(_AUTOMATIC_KERNELS, False))
