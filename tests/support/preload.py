"""What every worker would otherwise import for itself."""
# ruff: noqa: F401

import gc

import deepspeed  # `save_pretrained` imports it
import peft
import pytest
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel
import torch.utils.tensorboard
import transformers.models.llama.modeling_llama

gc.freeze()  # or each worker's first collection would copy the whole heap
