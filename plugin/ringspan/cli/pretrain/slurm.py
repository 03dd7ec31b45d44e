"""The tasks of `srun` as ranks."""

import os
import subprocess


def is_task_of_several() -> bool:
    """Whether srun started several tasks. A batch script or a single task starts its ranks itself."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def become_a_rank() -> None:
    """Set torchrun's environment variables from Slurm's. An address or a port that is set already stays."""
    slurm = os.environ
    slurm.update(RANK=slurm["SLURM_PROCID"], WORLD_SIZE=slurm["SLURM_STEP_NUM_TASKS"])
    sees_one_gpu = len(slurm.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1  # as with --gpus-per-task=1
    slurm["LOCAL_RANK"] = "0" if sees_one_gpu else slurm["SLURM_LOCALID"]
    slurm.setdefault("MASTER_PORT", str(15000 + int(slurm["SLURM_JOB_ID"]) % 15000))
    if "MASTER_ADDR" not in slurm:
        command = ["scontrol", "show", "hostnames", slurm["SLURM_STEP_NODELIST"]]
        try:
            slurm["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        except (OSError, subprocess.CalledProcessError) as error:
            raise OSError(f"Cannot ask Slurm for the first machine: {error}. Set MASTER_ADDR to its name.") from error
