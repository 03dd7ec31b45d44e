"""With a hook on every module, no stock module with children is an island: its own code runs on sharded tensors."""

import warnings

import pytest
from torch.nn.modules.module import register_module_forward_hook

from ringspan import PerformanceWarning
from ringspan.sharded import ShardedTensor, Spread
from tests.support.breadth import cases
from tests.support.models import assert_exact, padded_batch, plain_batch, tiny_model

BATCHES = {"one row": lambda: plain_batch(1, 41), "padded": lambda: padded_batch([21, 8, 13], "left")}


@pytest.mark.parametrize(
    ("kind", "attention", "batch"),
    cases(
        ["llama", "qwen3", "mixtral", "gemma3_text"],
        ["sdpa", "eager"],
        BATCHES,
        quick=[("mixtral", "sdpa", "padded"), ("gemma3_text", "eager", "one row")],
    ),
)
def test_stock_layers_gather_nothing_but_the_keys_and_values_of_eager_attention(kind, attention, batch, monkeypatch):
    model, cp, layer_outputs, gathered = tiny_model(kind, attention=attention), 2, [], []
    gather = Spread._gather
    monkeypatch.setattr(Spread, "_gather", lambda self, part: gathered.append(part.shape[1:]) or gather(self, part))

    def note(module, _, output):
        if type(module).__name__.endswith("DecoderLayer"):
            layer_outputs.append(isinstance(output, ShardedTensor))

    with register_module_forward_hook(note), warnings.catch_warnings(action="ignore", category=PerformanceWarning):
        assert_exact(model, BATCHES[batch](), cp, outputs="sharded")

    layers = model.config.num_hidden_layers
    assert sum(layer_outputs) == cp * layers
    # Every rank may learn the two experts of each token, and their weights.
    assert sum(shape.numel() > 2 for shape in gathered) == (2 * cp * layers if attention == "eager" else 0)
