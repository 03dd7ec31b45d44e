"""Slow imports and set-up, done once in the server that workers are forked from. Nothing is patched here."""
# ruff: noqa: F401

import gc

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from trl import DPOTrainer, GRPOTrainer, RewardTrainer, SFTTrainer

import ringspan

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, which takes minutes
get_checkpoint_conversion_mapping("llama")  # a process's first `from_pretrained` compiles a thousand patterns
for name in ringspan.__all__:  # most are imported on first use
    getattr(ringspan, name)
gc.freeze()
