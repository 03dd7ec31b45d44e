"""Slow imports, done once in the server that workers are forked from. Nothing is patched here."""

import gc
import os

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer
from trl import DPOTrainer, GRPOTrainer, RewardTrainer, SFTTrainer  # noqa: F401

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, which takes minutes
gc.freeze()  # or each worker's first collection would copy the whole heap
