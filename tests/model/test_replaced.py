"""Users' code in places that the ring goes round. It runs, or is refused."""

import pytest
from torch.nn.functional import cross_entropy
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama

from ringspan import UnsupportedError
from tests.support.models import assert_exact, plain_batch, tiny_model


def sharper(module, query, *args, **kwargs):
    return sdpa_attention_forward(module, 2 * query, *args, **kwargs)


@pytest.mark.parametrize("name", ["sharper", "sdpa", "eager"])
def test_an_attention_function_of_the_users_is_called(name, monkeypatch):
    if name == "eager":
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", sharper)
    else:
        monkeypatch.setitem(AttentionInterface._global_mapping, name, sharper)
    model = tiny_model()
    model.set_attn_implementation(name)
    assert_exact(model, plain_batch(), cp=2)


def test_a_patched_cross_entropy_runs(monkeypatch):
    def smoothed(logits, targets, *_, **__):
        return cross_entropy(logits, targets, label_smoothing=0.1)

    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", smoothed)
    with pytest.warns(UserWarning, match="in a way of its own"):
        assert_exact(tiny_model(), plain_batch(), cp=2)


@pytest.mark.parametrize("option", ["max_norm", "scale_grad_by_freq"])
def test_embeddings_that_go_by_the_batch_are_refused(option):
    model = tiny_model()
    setattr(model.model.embed_tokens, option, True)
    with pytest.raises(UnsupportedError, match=option):
        assert_exact(model, plain_batch(), cp=2)
