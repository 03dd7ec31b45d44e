"""Compiled decoder layers."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import ringspan
from ringspan.attention import custom_op
from ringspan.attention.executor import Executor
from tests.support.breadth import slow
from tests.support.models import assert_same, packed_batch, plain_batch, step, tiny_model

LAYERS = 4


def check_compiled(backend, checkpointing, data_parallel="ddp", **options):
    plain, compiler, forwards = tiny_model(num_hidden_layers=LAYERS), CompileCounterWithBackend(backend), []
    model = copy.deepcopy(plain)
    if checkpointing:
        model.gradient_checkpointing_enable()
        # With the `kernels` package installed, even the plain model needs this to compile a checkpoint.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for layer in model.model.layers:
        layer.compile(backend=compiler, dynamic=True, fullgraph=data_parallel != "fsdp")
    ringspan.parallelize(model, ringspan.init_mesh(cp=2), data_parallel, **options)
    forward = Executor.forward
    Executor.forward = lambda *args: forwards.append(1) or forward(*args)

    counts, tickets = [], []
    for batch in plain_batch(1, 40), packed_batch([7, 33]), packed_batch([21, 2, 9, 25]), plain_batch(1, 27):
        assert_same(step(model, batch), step(plain, batch))
        counts.append(compiler.frame_count)
        tickets.append(len(custom_op._held))
    assert 0 < counts[0] == counts[-1], counts
    assert counts[0] < LAYERS or (data_parallel == "fsdp" and torch.__version__ < "2.13"), counts  # layers share graphs
    assert len(forwards) == 4 * LAYERS
    assert tickets[1] == tickets[-1], tickets


@pytest.mark.parametrize(
    ("checkpointing", "settings"),
    [(False, {}), slow(True, {"data_parallel": "fsdp", "head_parallel": 2})],
)
def test_one_graph_serves_every_packing(fresh_ranks, checkpointing, settings):
    fresh_ranks(2, check_compiled, "aot_eager", checkpointing, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_inductor(fresh_ranks, checkpointing):
    fresh_ranks(2, check_compiled, "inductor", checkpointing, timeout=580)


def test_the_compiler_may_reuse_the_operands_memory():
    def attend(layer, settings, q, k, v, sinks):
        return torch.einsum("bqhd,bkgd,bkge,h->bqhe", q, k, v, sinks)

    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((1, 5, 4, 8), (1, 5, 2, 8), (1, 5, 2, 3), (4,))]
    expected = torch.autograd.grad(attend(0, [], *leaves).sum(), leaves)
    compiled = torch.compile(custom_op.attention_op, backend="aot_eager", fullgraph=True)
    out = compiled(custom_op.ticket_for(attend), torch.tensor(0), [1.0], *leaves)
    for operand in leaves[:3]:
        operand.data.fill_(torch.nan)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), leaves), expected)


def check_whole_model():
    plain = tiny_model()
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2), "ddp")
    compiled = torch.compile(model, backend="eager")
    for batch in plain_batch(), packed_batch([7, 33]):
        assert_same(step(model, lambda _, batch=batch: compiled(**batch).loss), step(plain, batch))


@pytest.mark.slow
def test_compiling_the_whole_model(fresh_ranks):
    fresh_ranks(2, check_whole_model)
