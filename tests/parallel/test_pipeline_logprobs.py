"""Each token's log-probability from a pipeline."""

import pytest
import torch

import ringspan
from tests.support.breadth import slow
from tests.support.models import packed_batch, tiny_model


def check_logprobs(kind, changes, sizes):
    rows = [packed_batch([9, 23], seed=0), packed_batch([20, 5, 7], seed=1)]
    batch = {name: torch.cat([row[name] for row in rows]) for name in ("input_ids", "position_ids", "labels")}
    logits = tiny_model(kind, **changes).eval()(**batch, use_cache=False).logits
    expected = -torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")

    pipe = ringspan.pipeline(tiny_model(kind, **changes), ringspan.init_mesh(**sizes), 2)
    before = pipe.step(batch)
    torch.testing.assert_close(pipe.eval().token_logprobs(batch), expected.detach(), rtol=1e-5, atol=1e-5)
    assert pipe.train().step(batch) == before


@pytest.mark.parametrize(
    ("kind", "changes", "sizes"),
    [
        ("mixtral", {"output_router_logits": True}, {"pp": 2}),
        slow("llama", {}, {"cp": 2}),
        slow("llama", {}, {"tp": 2}),
    ],
)
def test_all_stages_get_the_plain_models_logprobs(ranks, kind, changes, sizes):
    ranks(2, check_logprobs, kind, changes, sizes)
