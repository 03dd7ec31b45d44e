"""An interceptor runs exactly once for each call, whatever libraries do to the module's forward."""

import copy
import inspect
from functools import wraps
from types import MethodType

import pytest
import torch
from torch import nn

from ringspan.nn.intercept import intercept


class Doubles(nn.Module):
    def forward(self, x, unused=None):
        return 2 * x


def add_one(module, forward, /, *args, **kwargs):
    return forward(*args, **kwargs) + 1


@pytest.fixture
def module():
    intercept(module := Doubles(), add_one)
    return module


def test_it_looks_as_before_and_other_modules_are_unaffected(module):
    assert (module(5), module.forward(5), Doubles()(5)) == (11, 11, 10)
    assert repr(type(module)) == repr(Doubles)
    assert inspect.signature(module.forward) == inspect.signature(Doubles().forward)


def test_the_forward_may_be_replaced_and_removed(module):
    module.forward = MethodType(lambda self, x: 3 * x, module)  # as Liger does
    assert module(5) == 16
    vars(module).pop("forward")  # as transformers does
    assert module(5) == 11


def test_the_forward_may_be_wrapped_and_put_back(module):
    before = module.forward
    module.forward = wraps(before)(lambda x: 10 * before(x))  # as accelerate does
    assert module(5) == 101
    module.forward = before
    assert module(5) == 11


def test_the_classes_forward_may_be_replaced(module, monkeypatch):
    monkeypatch.setattr(Doubles, "forward", lambda self, x: 4 * x)
    assert module(5) == 21


def test_a_deep_copy_runs_on_its_own_weights():
    intercept(layer := nn.Linear(1, 1), add_one)
    twin = copy.deepcopy(layer)
    nn.init.constant_(twin.bias, 7)
    assert (twin(torch.zeros(1)), layer(torch.zeros(1))) == (8, layer.bias + 1)
