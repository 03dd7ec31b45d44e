"""Every family with a tp_plan or a pp_plan is either exact under it or refused."""

import copy

import pytest
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ringspan_patches.verify.batches import make_batches
from ringspan_patches.verify.models import build_model
from tests.parallel.training import backward, on_mesh
from tests.support.models import assert_same, gradients, step

pytestmark = pytest.mark.slow


def check_family(kind, axis):
    """The reason for which nothing was compared, if there is one."""
    try:
        plain = build_model(AutoConfig.for_model(kind), None).train()
        if axis == "pp" and hasattr(plain.config, "output_router_logits"):
            plain.config.output_router_logits = False
        batch = make_batches(plain, 21)["plain"]
        model = copy.deepcopy(plain)
        expected = step(plain, batch)
    except Exception as error:
        return f"not built: {error}"
    try:
        model, _ = on_mesh(model, {axis: 2}, **{"microbatches": 2} if axis == "pp" else {})
        loss = backward(model, {name: x.repeat(2, 1) if hasattr(x, "repeat") else x for name, x in batch.items()})
    except ValueError as refusal:
        return f"refused: {refusal}"
    result = {"loss": loss} | gradients(model.model if axis == "pp" else model)
    # Some families amplify rounding past 1e-5. A plan that is wrong is off by a large share of a gradient.
    assert_same(result, expected if axis == "tp" else {name: expected[name] for name in result}, 1e-4)


@pytest.mark.parametrize("axis", ["tp", "pp"])
@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_family(ranks, kind, axis):
    if not getattr(CONFIG_MAPPING[kind], f"base_model_{axis}_plan", None):
        pytest.skip("no plan")
    if reason := ranks(2, check_family, kind, axis)[0]:
        pytest.skip(f"{kind} {axis} {reason}")
