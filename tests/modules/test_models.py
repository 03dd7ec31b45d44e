"""Models that are no transformers decoders, on a ring in this process."""

import copy
import warnings
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import ringspan
from ringspan import PerformanceWarning, RingError, UnsupportedError
from ringspan.comm.in_process import play_ring
from ringspan.modules.blocks import find_blocks
from ringspan.options import Options
from ringspan.sharded import ShardedTensor
from ringspan_patches.attach import attach, enable_activation_checkpointing
from ringspan_patches.verify.compare import NoFloat32
from tests.modules.shares import shares
from tests.modules.zoo import CASES, WIDTH, Block, SmallGpt, case, drawn, tokens
from tests.support.breadth import cases, slow
from tests.support.models import assert_exact, assert_same, mean, on_ring, step

BY_MATMUL = "gpt by matmul", "t5, eager, short target", "t5gemma"  # they gather K and V, and warn of it


@pytest.mark.parametrize(("name", "batch", "cp"), cases(CASES, [3, 1], [3, 4], quick=[(name, 3, 3) for name in CASES]))
def test_the_loss_and_all_gradients_are_equal(name, batch, cp):
    model, loss = case(name, batch=batch)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if name in BY_MATMUL else "error", PerformanceWarning)
        if "wav2vec2" not in name:
            return assert_exact(model, loss, cp)
        # In fp32, CTC's own rounding reaches the tolerance.
        loss.args[0]["input_values"] = loss.args[0]["input_values"].double()
        assert_same(mean(on_ring(model.double(), cp, partial(in_float64, loss))), in_float64(loss, model))


def in_float64(loss, model):
    with NoFloat32():
        return step(model, loss)


@pytest.mark.parametrize("name", [each if each in ("gpt", "wan") else slow(each) for each in CASES])
@pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")
def test_a_rank_has_its_share_of_the_arithmetic_and_of_the_activations(name):
    flops, activations = shares(*case(name, batch=2, length=1024), cp=4)
    assert flops <= 1.3
    assert activations <= 1.5


@pytest.mark.parametrize(
    ("name", "reentrant"),
    cases(["t5", "t5, unpadded", "bart", "whisper"], [False, True], quick=[("t5", False), ("t5", True)]),
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_in_transformers(name, reentrant):
    model, loss = case(name)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(model, loss, 2)


@pytest.mark.parametrize("name", ["gpt", slow("flux")])
def test_checkpointing_elsewhere(name):
    model, loss = case(name)
    expected = step(model, loss)
    enable_activation_checkpointing(model)
    assert_same(mean(on_ring(model, 2, partial(step, batch=loss))), expected)


@pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")
def test_a_hook_sees_all_of_t5s_position_bias():
    model, loss = case("t5")

    def scale_by_distance(_, args):
        assert args[2].shape == (1, 2, 41, 41)
        return *args[:2], args[2] * torch.arange(41.0).sqrt(), *args[3:]

    model.encoder.block[1].register_forward_pre_hook(scale_by_distance)
    assert_exact(model, loss, 2)


@pytest.mark.parametrize("name", ["t5", slow("bart"), slow("whisper")])
def test_generation(name):
    model, loss = case(name)
    inputs = {key: x for key, x in loss.args[0].items() if key != "labels"}

    def generate(own):
        return own.eval().generate(**inputs, max_new_tokens=4, num_beams=2)

    assert all(each.equal(generate(model)) for each in on_ring(model, 2, generate))


def test_parts_that_are_called_by_hand():
    def loss(model):
        hidden = model.trunk.layers[1](model.trunk.tokens(tokens(2, 20)))
        assert type(hidden) is torch.Tensor
        head = checkpoint(lambda x: model.head(x).softmax(-1).square().sum(), hidden, use_reentrant=False)
        whole = checkpoint(lambda ids: model(ids)[0].tanh().mean(), tokens(2, 30), use_reentrant=False)
        return head + whole

    assert_exact(case("gpt")[0], loss, 3)


@dataclass(frozen=True)
class Results:
    hidden: torch.Tensor
    more: dict


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Block(False, 0), Block(False, 0), nn.LayerNorm(WIDTH))

    def forward(self, x, steering=0.0):
        hidden = self.layers(x) + steering
        return Results(hidden, {"again": [hidden], "loss": hidden.sin().mean()})


def test_outputs_are_plain_and_have_their_whole_gradient():
    def run(model):
        x = drawn(2, 20, WIDTH).requires_grad_()
        results = model(x)
        assert not isinstance(results.hidden, ShardedTensor) and results.more["again"][0] is results.hidden
        results.hidden.retain_grad()
        (results.more["loss"] + results.hidden[:, -1].sum()).backward()
        return {"hidden": results.hidden.detach(), "its gradient": results.hidden.grad, "the input's": x.grad}

    for result in on_ring(model := Stack(), 2, run):
        assert_same(result, run(model))


def test_outputs_can_stay_sharded():
    kinds = on_ring(Stack(), 2, lambda model: type(model(drawn(2, 20, WIDTH)).hidden), outputs="sharded")
    assert kinds == [ShardedTensor] * 2


def test_gradients_that_no_wrapper_averages_are_whole_on_every_rank():
    def run(model):
        steering = nn.Parameter(drawn(WIDTH))
        loss = model(drawn(2, 20, WIDTH), steering).more["loss"]
        asked = torch.autograd.grad(loss, [steering, model.layers[0].attention.qkv.weight])
        return dict(zip(["outside", "weight"], asked, strict=True))

    for result in on_ring(model := Stack(), 3, run):
        assert_same(result, run(model))


def test_a_hook_on_one_rank_gets_plain_tensors():
    copies, seen = [copy.deepcopy(model := Stack()), copy.deepcopy(model)], []
    for each in model, copies[0]:
        each.layers[0].register_forward_hook(lambda _, __, hidden: seen.append(hidden.detach().numpy()))
    play_ring(2, lambda ring: attach(copies[ring.rank], ring, Options()).root(drawn(2, 20, WIDTH)))
    model(drawn(2, 20, WIDTH))
    assert seen[0] == pytest.approx(seen[1], abs=1e-5)


def test_ranks_with_different_inputs_are_refused():
    numbers = iter(range(2))
    with pytest.raises(RingError, match="differ in x"):
        on_ring(Stack(), 2, lambda model: model(drawn(2, 20, WIDTH, seed=next(numbers))))


def test_a_module_with_nothing_to_shard_says_so():
    with pytest.warns(PerformanceWarning, match="No layer of Conv2d got a sequence to shard"):
        assert_exact(nn.Conv2d(2, 2, 3), lambda model: model(drawn(1, 2, 9, 9)).square().sum(), 2)


def test_blocks():
    model = SmallGpt()
    layers = list(model.trunk.layers)
    for given in None, "trunk.layers", model.trunk.layers, layers, Block, ["trunk.layers.1", layers[0]]:
        assert find_blocks(model, given) == layers
    assert find_blocks(stack := Stack()) == list(stack.layers)[:2]
    with pytest.raises(ValueError, match=r"'layers', which is not a submodule of SmallGpt.*'trunk\.layers'"):
        find_blocks(model, "layers")
    with pytest.raises(ValueError, match="must name some layers"):
        find_blocks(model, nn.Conv1d)


@pytest.mark.parametrize("blocks", [nn.LayerNorm, "trunk.layers.1.mlp", nn.Embedding])
@pytest.mark.filterwarnings("ignore::ringspan.PerformanceWarning")
def test_wrong_blocks_change_no_result(blocks):
    assert ringspan.verify(case("gpt")[0], (tokens(3, 30), tokens(3, 30, seed=1)), blocks=blocks)


def test_verify_finds_a_module_that_reads_its_rank():
    class ByShard(Stack):
        def forward(self, x):
            hidden = self.layers(x)
            return hidden * (len(hidden.to_local()) if isinstance(hidden, ShardedTensor) else 1)

    assert ringspan.verify(Stack(), {"x": drawn(2, 20, WIDTH)})
    assert not ringspan.verify(ByShard(), drawn(2, 20, WIDTH))


def test_other_axes_of_the_mesh_are_refused():
    with pytest.raises(UnsupportedError, match="expert_parallel=2 needs a decoder-only"):
        on_ring(Stack(), 2, print, expert_parallel=2)


@pytest.mark.parametrize("make_mask", [causal_lower_right, causal_upper_left])
def test_torchs_causal_biases(make_mask):
    class Suffix(nn.Linear):
        def forward(self, x):
            x = super().forward(x)[:, None]
            return F.scaled_dot_product_attention(x[:, :, 9:], x, x, make_mask(21, 30))

    assert_exact(Suffix(WIDTH, WIDTH), lambda model: model(drawn(2, 30, WIDTH)).square().sum(), 3)


def test_the_ranks_get_the_first_ones_buffers():
    class Projected(Stack):
        def __init__(self):
            super().__init__()
            self.register_buffer("projection", torch.randn(WIDTH, WIDTH))
            self.shift = torch.randn(WIDTH)

        def forward(self, x):
            return self.layers(x) @ self.projection + self.shift

    models = [Projected(), Projected()]
    models[1].layers.load_state_dict(models[0].layers.state_dict())
    expected = models[0](drawn(2, 20, WIDTH))
    for result in play_ring(2, lambda ring: attach(models[ring.rank], ring, Options()).root(drawn(2, 20, WIDTH))):
        assert_same({"output": result}, {"output": expected})


def test_forward_mode_derivatives():
    def tangent(model):
        return {"tangent": torch.func.jvp(model, (drawn(2, 20, WIDTH),), (drawn(2, 20, WIDTH, seed=1),))[1]}

    model = nn.Sequential(Block(True, 20), Block(True, 20))
    with pytest.warns(PerformanceWarning, match="forward-mode"):
        assert_same(on_ring(model, 1, tangent)[0], tangent(model))
