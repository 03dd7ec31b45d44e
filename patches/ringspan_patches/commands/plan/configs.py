"""A setup as an accelerate or DeepSpeed config, like those in configs/."""

from typing import Any

from ringspan.planner.hardware import GPUS_PER_MACHINE
from ringspan.planner.search import Setup


def accelerate_config(setup: Setup, gpus: int) -> str:
    """accelerate has no place for ringspan's options, so the first line says where they go."""
    options = ", ".join(f"{name}={value!r}" for name, value in setup.options.items())
    machines = next(count for count in range(-(-gpus // GPUS_PER_MACHINE), gpus + 1) if not gpus % count)
    rendezvous = "  # launch each with --machine_rank, --main_process_ip and --main_process_port" * (machines > 1)
    return f"""\
# Begin the script with ringspan.enable({options}), and turn on gradient checkpointing.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: {machines}{rendezvous}
num_processes: {gpus}
parallelism_config:
  parallelism_config_cp_size: {setup.cp}
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true
  fsdp_state_dict_type: FULL_STATE_DICT
"""


def deepspeed_config(setup: Setup) -> dict[str, Any]:
    return {
        "context_parallel": {"size": setup.cp, **setup.options},
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": True,
            "reduce_bucket_size": "auto",
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }
