"""The probe finds declared layers that mix tokens where the ring cannot see it, and leaves no trace on the others.

A new release of transformers could bring such layers. Those here are declared against the rules, to stand for them.
"""

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAverageMinMaxObserver
from torch.nn.functional import pad

from ringspan import declare
from tests.support.breadth import slow
from tests.support.models import assert_exact, on_ring, plain_batch, step, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(gathered sequence|sums over tokens)")


@declare
class Around(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp


class MixesInTraining(Around):
    def forward(self, x):
        return self.mlp(x + x.roll(1, 1) if self.training else x)


class ShiftsFar(Around):
    def forward(self, x):
        return self.mlp(x) + pad(x, (0, 0, 16, 0))[:, :-16]


class HasCapacity(Around):
    def forward(self, x):
        chosen = x[..., :1] > 0
        first, second = (tokens & (tokens.cumsum(1) <= 12) for tokens in (chosen, ~chosen))
        return self.mlp(x) * first + self.mlp(-x) * second


class Normalizes(Around):
    def __init__(self, mlp):
        super().__init__(mlp)
        self.norm = nn.BatchNorm1d(32)

    def forward(self, x):
        return self.mlp(self.norm(x.flatten(0, 1)).view_as(x))


def with_layer(cls):
    model = tiny_model()
    model.model.layers[1].mlp = declare(cls)(model.model.layers[1].mlp)
    return model


@pytest.mark.parametrize("rows", [slow(1), 2])
@pytest.mark.parametrize("cls", [MixesInTraining, ShiftsFar, HasCapacity, Normalizes])
def test_hidden_mixing_is_exact(cls, rows):
    def after_an_evaluation(model):
        with torch.no_grad():
            model.eval()(**plain_batch())
        return model.train()(**plain_batch(rows, 60)).loss

    assert_exact(with_layer(cls), after_an_evaluation, cp=2)


class Counts(Around):
    def __init__(self, mlp):
        super().__init__(mlp)
        self.register_buffer("tokens", torch.zeros(()))
        self.register_buffer("total", torch.zeros(32))
        self.calls = 0

    def forward(self, x):
        self.tokens += x.shape[1]
        self.total = self.total + x.detach().sum((0, 1))
        self.calls += 1
        return self.mlp(x)


def test_each_rank_counts_its_own_tokens_and_no_others():
    def counts(model):
        step(model, plain_batch())
        layer = model.model.layers[1].mlp
        return layer.calls, int(layer.tokens), layer.total

    model = with_layer(Counts)
    first, second = on_ring(model, 2, counts)
    assert first[:2] == second[:2] == (1, 20)
    torch.testing.assert_close(first[2] + second[2], counts(model)[2], rtol=1e-4, atol=1e-4)


class Observed(Around):
    def __init__(self, mlp):
        super().__init__(mlp)
        self.quantizer = FakeQuantize(MovingAverageMinMaxObserver)

    def forward(self, x):
        self.seen = x.detach()
        return self.mlp(self.quantizer(x))


def test_an_observer_has_seen_only_real_tokens():
    def check(model):
        assert all(value.isfinite().all() for value in step(model, plain_batch()).values())
        layer = model.model.layers[1].mlp
        observer = layer.quantizer.activation_post_process
        assert (observer.min_val, observer.max_val) == (layer.seen.min(), layer.seen.max())

    on_ring(with_layer(Observed), 2, check)


class InFloat8(Around):
    def forward(self, x):
        scale = x.detach().abs().amax() / torch.finfo(torch.float8_e4m3fn).max
        rounded = (x.detach() / scale).to(torch.float8_e4m3fn).float() * scale
        return self.mlp(x + (rounded - x.detach()))


def test_a_float8_layer_with_one_scale_for_all_tokens_is_accepted():
    """A ring of one has the plain model's scale, so it has its rounding too."""
    assert_exact(with_layer(InFloat8), plain_batch(), cp=1)
    results = on_ring(with_layer(InFloat8), 2, lambda model: step(model, plain_batch()))
    assert all(value.isfinite().all() for result in results for value in result.values())


def test_the_probe_draws_no_random_numbers():
    def draws(model):
        return [(torch.manual_seed(1), step(model, plain_batch())["loss"], torch.rand(()))[1:] for _ in range(2)]

    ((first, second),) = on_ring(tiny_model(attention_dropout=0.3), 1, draws)
    assert first == second
