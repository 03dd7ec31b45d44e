"""A model's config and tokenizer, and its weights on the mesh."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

from ringspan.errors import UnsupportedError
from ringspan_patches.model.embeddings import check_positions
from ringspan_patches.model.family import is_decoder, refuse_unsupported
from ringspan_patches.model.locate import path_to_decoder
from ringspan_patches.parallel.parallelize import parallelize
from ringspan_patches.verify.models import auto_class

_TILE_TOKENS = 8192  # with no backward, an MLP's intermediate values would be a rank's largest tensors


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from, and how to build it."""

    name: str
    trust_remote_code: bool
    dtype: str | None  # None for the config's own

    def blank(self) -> Any:
        """The model on the meta device. It takes no memory, so it can be examined before any rank has started."""
        try:
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # a config is checked by its own class, which may raise anything
            raise self._unreadable("config", error) from error
        refuse_unsupported(config)
        if not is_decoder(config):
            raise UnsupportedError(
                f"{self.name} is an encoder-decoder, or not one stack of layers. Give a causal decoder."
            )
        if getattr(config, "quantization_config", None):  # its weights would be read without their scales
            raise UnsupportedError(f"{self.name} is quantized, and FSDP cannot shard that. Give the unquantized model.")
        if (auto := auto_class(config)) is AutoModelForMaskedLM:
            raise UnsupportedError(f"{self.name} is a masked language model. Give one that predicts the next token.")
        dtype = self.dtype or config.dtype or "float32"
        try:
            with torch.device("meta"):
                return auto.from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code).eval()
        except Exception as error:
            raise self._unreadable("architecture", error) from error

    def tokenizer(self) -> Any:
        try:
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            raise self._unreadable("tokenizer", error) from error

    def load(self, mesh: DeviceMesh) -> Any:
        """Load the model onto the mesh. Each rank reads only its shard of the weights, and only safetensors."""
        return parallelize(self.blank(), mesh, weights=self.name, outputs="sharded", tile_tokens=_TILE_TOKENS)

    def _unreadable(self, part: str, error: Exception) -> ValueError:
        cause = " ".join(str(error).strip().split("\n")[:2])[:300]
        remedy = "Give the hub name or folder of a causal language model, with its tokenizer."
        if "trust_remote_code" in str(error):
            remedy = "If you trust the code that comes with it, add --trust-remote-code."
        elif part == "config" and Path(self.name, "adapter_config.json").is_file():
            remedy = "It holds only an adapter. Merge that with PEFT's merge_and_unload, and save model and tokenizer."
        return ValueError(f"Cannot read the {part} of {self.name}. {remedy} {cause}")


def trained_context(model: Any) -> int | None:
    """Return the context length that the config claims. Nothing else in a model's files tells it."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def has_positions_for(model: Any, tokens: int) -> bool:
    """Whether the model takes this many tokens. Only a learned position table sets a limit."""
    layer_names = {layer: name for name, layer in path_to_decoder(model)[-1].named_modules()}
    try:
        check_positions(layer_names, torch.tensor(tokens - 1))
    except ValueError:
        return False
    return True
