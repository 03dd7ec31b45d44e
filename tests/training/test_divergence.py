"""A run that diverges stops on every rank, and saves nothing that is not finite."""

import json
import runpy
import sys

import pytest
import torch
import torch.distributed as dist

from ringspan.nn.weights import local_part
from ringspan.training import require_finite
from tests.parallel.training import on_mesh
from tests.support.breadth import slow
from tests.support.files import ROOT, TEXTS, save_tiny_model
from tests.support.models import tiny_model


def check_one_bad_value(sizes):
    model, _ = on_mesh(tiny_model(), sizes)
    is_last = dist.get_rank() == dist.get_world_size() - 1
    require_finite(model, 1, loss=torch.tensor(2.0), norm=3.0)
    with pytest.raises(ValueError, match="at step 2, the gradient norm is inf"):
        require_finite(model, 2, loss=1.0, gradient_norm=torch.tensor(torch.inf if is_last else 1.0))
    for value in torch.nan, torch.inf, -torch.inf:
        local_part(list(model.parameters())[-1]).view(-1)[-3] = value if is_last else 0
        with pytest.raises(ValueError, match=r"lm_head\.weight is not finite"):
            require_finite(model, 3, loss=1.0)


@pytest.mark.parametrize("sizes", [{"cp": 2}, {"pp": 2}])
def test_one_value_on_one_rank_stops_all(ranks, sizes):
    ranks(2, check_one_bad_value, sizes)


def check_example_stops(example, arguments):
    sys.argv = [example, *map(str, arguments)]
    with pytest.raises(SystemExit, match="error: The training has diverged"):
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")


@pytest.mark.parametrize(
    ("example", "settings"),
    [
        ("finetune.py", "--lr 1e9"),
        ("finetune.py", "--lr inf --steps 1 --held-out 0"),  # only the last update is not finite
        slow("finetune.py", "--lr 1e30 --steps 1"),  # the weights are finite, but what they compute is not
        slow("distil.py", "--lr 1e9"),
        slow("distil.py", "--lr inf --steps 1"),
    ],
)
def test_an_example_stops_and_saves_nothing(ranks, tmp_path, example, settings):
    models = [save_tiny_model(tmp_path / "model")] * (2 if example == "distil.py" else 1)
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": text[:100]}) for text in TEXTS[:9]))
    arguments = *models, data, "--seq-len", 50, "--output", tmp_path / "out", *settings.split()
    ranks(2, check_example_stops, example, arguments)
    assert not list((tmp_path / "out").iterdir())
