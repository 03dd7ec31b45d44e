"""Shared prefixes beside the other axes. Replicas share different amounts, and stages know only their own layers."""

import copy

import pytest
from torch import nn

import ringspan
from tests.parallel.training import backward, on_mesh
from tests.support.breadth import slow
from tests.support.models import assert_same, gradients, mean, padded_batch, step, tiny_model
from tests.support.prefixes import GROUP, distinct_tokens, shared_batch


def check_step(sizes, noisy=False):
    """Returns the tokens in the last micro-batch on this rank, if it has the first layer."""
    plain = tiny_model()
    if noisy:  # on the last stage only, and too rare to drop anything
        plain.model.layers[1].mlp.act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(1e-12))
    model, mesh = on_mesh(inner := copy.deepcopy(plain), sizes, **({"microbatches": 2} if "pp" in sizes else {}))
    batches = [shared_batch(GROUP), padded_batch([9, 30, 2, 17], "left")][: mesh["dp"].size()]
    seen = []
    if mesh.get_local_rank("pp") == 0:
        inner.model.layers[0].register_forward_pre_hook(
            ringspan.declare(lambda _, inputs: seen.append(inputs[0].shape[1]))
        )
    backward(model, batches[mesh.get_local_rank("dp")])
    result, expected = gradients(inner), mean([step(plain, batch) for batch in batches])
    assert_same(result, {name: expected[name] for name in result})
    return seen[-1] if seen else None


@pytest.mark.parametrize("sizes", [slow({"cp": 2}), slow({"tp": 2, "cp": 2})])
def test_with_sharded_weights(ranks, sizes):
    assert ranks(4, check_step, sizes)[0] == pytest.approx(distinct_tokens(GROUP) / 2, abs=1)


@pytest.mark.slow
def test_the_stages_of_a_pipeline_decide_together(ranks):
    shared, unshared = (ranks(4, check_step, {"pp": 2, "cp": 2}, noisy)[0] for noisy in (False, True))
    assert unshared - shared == pytest.approx(24 / 2, abs=1)
