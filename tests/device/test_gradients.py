"""Parts of a model and gradient hooks, with a device's own autograd thread and streams."""

import copy
from functools import partial

import pytest

import ringspan
from tests.device.common import on_device, on_host
from tests.parallel.test_gradient_hooks import BATCH, clamp_gradients, gradients_of_hidden_states
from tests.parallel.test_parts import early_exit, embeddings_first, memory_tokens, penalties, trunk_then_head
from tests.support.models import assert_same, step, tiny_model


def check_gradients(data_parallel):
    plain = tiny_model(tie_word_embeddings=True)
    model, batch = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2), data_parallel), on_device(BATCH)
    for loss in trunk_then_head, embeddings_first, early_exit, memory_tokens, penalties:
        result = step(model, partial(loss, ids=batch["input_ids"]))
        assert_same(on_host(result), step(plain, partial(loss, ids=BATCH["input_ids"])), 2e-5)
    assert_same(on_host(gradients_of_hidden_states(model, batch)), gradients_of_hidden_states(plain, BATCH), 2e-5)
    clamp_gradients(plain), clamp_gradients(model)
    assert_same(on_host(step(model, batch)), step(plain, BATCH), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_parts_and_hooks(device, ranks, data_parallel):
    ranks(2, check_gradients, data_parallel)
