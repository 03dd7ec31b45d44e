"""Finding out whether ringspan would refuse a model, by a training step of a tiny one of its kind."""

import copy
import warnings
from typing import Any

import torch

from ringspan.comm.in_process import play_ring
from ringspan.comm.transport import Transport
from ringspan.errors import UnsupportedError
from ringspan.options import Options
from ringspan_patches.attach import attach, enable_activation_checkpointing
from ringspan_patches.model.on_ring import ring_of
from ringspan_patches.verify.models import build_model

_RANKS, _TOKENS = 2, 16


def try_on_a_ring(config: Any) -> list[str]:
    """Train a tiny model for a step. Raises `UnsupportedError` if refused; returns a note if it cannot run."""

    def train(transport: Transport) -> None:
        model, ids = models[transport.rank], torch.arange(4, 4 + _TOKENS)[None]
        # Mamba runs on a ring without checkpointing, so it must not be called refused. It has no plan in any case.
        if model.supports_gradient_checkpointing and hasattr(config.get_text_config(), "num_attention_heads"):
            enable_activation_checkpointing(model)
        attach(model, transport, Options())
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        if (ring := ring_of(model)) and (objection := ring.findings.objection()):
            raise UnsupportedError(f"{objection} It runs on the general path, whose memory the planner cannot count.")

    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            tiny = build_model(copy.deepcopy(config), None)
            models = [copy.deepcopy(tiny) for _ in range(_RANKS)]
            play_ring(_RANKS, train)
    except UnsupportedError:
        raise
    except Exception as error:  # not every config can be shrunk, and its own class may raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:150]
        return [f"No tiny model of this kind could be tried on a ring, so run `ringspan verify` first. {cause}"]
    return []
