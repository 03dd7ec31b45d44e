"""A setup as a config file for accelerate, DeepSpeed or `ringspan pretrain`, and the command that starts it."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from ringspan.costs.hardware import GPUS_PER_MACHINE
from ringspan.planner.job import Job, Setup
from ringspan.planner.weights import LIVE_UNDER_ZERO_3, bucket_size

Kind = Literal["accelerate", "deepspeed", "pretrain"]
FILE_NAMES = {"accelerate": "fsdp.yaml", "deepspeed": "deepspeed.json", "pretrain": "pretrain.yaml"}
_PORT = 29500


@dataclass(frozen=True)
class Names:
    """The user's model, files and data fields, as the config and the launch command name them."""

    model: str
    config_file: str
    script: str
    data: str
    text_field: str
    data_format: str


def machines_for(gpus: int) -> int:
    return next(count for count in range(-(-gpus // GPUS_PER_MACHINE), gpus + 1) if not gpus % count)


def mixes_precision(job: Job) -> bool:
    """Mixed precision would turn trained bf16 weights into fp32."""
    return job.training.dtype != "bf16" or bool(job.training.lora)


def joining_flags(gpus: int) -> str:
    """Write accelerate's flags for several machines."""
    return f' --machine_rank "$MACHINE" --main_process_ip "$HEAD" --main_process_port {_PORT}' * (
        machines_for(gpus) > 1
    )


def accelerate_config(setup: Setup, job: Job) -> str:
    """Write accelerate's config. It has no place for options: the command sets them, as its first line says."""
    options = ", ".join(f"{name}={value!r}" for name, value in setup.changes.items())
    tp = f"\n  parallelism_config_tp_size: {setup.tp}" * (setup.tp > 1)
    precision = "bf16" if mixes_precision(job) else '"no"'
    return f"""\
# Without `ringspan run`, begin the script with ringspan.enable({options}), and turn on activation checkpointing.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: {precision}
num_machines: {machines_for(setup.gpus)}
num_processes: {setup.gpus}
parallelism_config:
  parallelism_config_cp_size: {setup.cp}{tp}
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: {json.dumps(setup.tp == 1)}
  fsdp_state_dict_type: FULL_STATE_DICT
"""


def deepspeed_config(setup: Setup, job: Job) -> dict[str, Any]:
    training, bucket = job.training, bucket_size(job)
    zero: dict[str, Any] = {"stage": training.zero, "overlap_comm": True, "reduce_bucket_size": bucket}
    if training.zero == 3:
        zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_max_live_parameters": LIVE_UNDER_ZERO_3}
        zero["stage3_param_persistence_threshold"] = "auto"
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    for key in {None: (), "optimizer": ("optimizer",), "all": ("optimizer", "param")}[training.zero_offload]:
        zero[f"offload_{key}"] = {"device": "cpu", "pin_memory": True}
    return {
        "context_parallel": {"size": setup.cp, **setup.changes},
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": zero,
    }


def pretrain_config(setup: Setup, length: int, names: Names) -> str:
    data = {"data": names.data, "data_format": names.data_format, "text_field": names.text_field, "packing": "whole"}
    settings = {"model": names.model, **data, "output": f"outputs/{Path(names.config_file).stem}"}
    sizes = {"seq_len": length, "rows": setup.rows, "microbatches": setup.microbatches}
    mesh = {"cp": setup.cp, "tp": setup.tp, "pp": setup.pp, "bf16": True, "recompute": True, "options": setup.changes}
    heading = "# It trains from scratch. `ringspan pretrain --init FILE` explains these settings, and has the others.\n"
    return heading + yaml.safe_dump(settings | sizes | mesh, sort_keys=False, allow_unicode=True)


def launch_command(kind: Kind, setup: Setup, names: Names) -> str:
    """Write the shell command. On several machines, MACHINE is each one's number and HEAD the first's address."""
    machines, config, script = machines_for(setup.gpus), shlex.quote(names.config_file), shlex.quote(names.script)
    if kind == "pretrain":
        if machines == 1 and not names.script:
            return f"ringspan pretrain --ranks {setup.gpus} {config}"
        script = script if names.script else "-m ringspan pretrain"
        joining = f' --nnodes {machines} --node-rank "$MACHINE" --master-addr "$HEAD" --master-port {_PORT}'
        return f"torchrun --nproc-per-node {setup.gpus // machines}{joining * (machines > 1)} {script} {config}"
    joining = joining_flags(setup.gpus)
    if kind == "deepspeed":
        joining += " --deepspeed_multinode_launcher standard" * (machines > 1)
        # No --mixed_precision: Trainer stops if it differs from the script's own, so the config takes the script's.
        sizes = f"--num_processes {setup.gpus} --num_machines {machines}"
        launcher, options = f"--use_deepspeed --deepspeed_config_file {config} {sizes}", ""
    else:
        launcher = f"--config_file {config}"
        options = "".join(f" --set {name}={json.dumps(value)}" for name, value in setup.changes.items())
    return f"accelerate launch {launcher}{joining} -m ringspan run --checkpointing{options} {script}"
