"""Slow imports and set-up, done once in the server that workers are forked from. Nothing is patched here."""
# ruff: noqa: F401

import gc

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer
from trl import DistillationTrainer, DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer, SFTTrainer

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, which takes minutes
gc.freeze()
