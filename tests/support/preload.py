"""What every worker would otherwise import for itself."""

import peft  # noqa: F401
import pytest  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
