"""What every worker would otherwise import for itself."""
# ruff: noqa: E402, F401

import gc

from tests.support import devices

devices.choose(devices.chosen())
if devices.chosen() == "cpu":  # a GPU machine need not have these
    import deepspeed  # `save_pretrained` imports it
    import torch.utils.tensorboard

import peft
import pytest
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel
import transformers.models.llama.modeling_llama
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import ringspan

transformers.logging.disable_progress_bar()
get_checkpoint_conversion_mapping("llama")  # a process's first `from_pretrained` compiles a thousand patterns
for name in ringspan.__all__:  # most are imported on first use
    getattr(ringspan, name)
gc.freeze()  # or each worker's first collection would copy the whole heap
