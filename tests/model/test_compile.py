"""Compiled decoder layers."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import ringspan
from ringspan import Layout
from ringspan.attention import tickets
from ringspan.attention.custom_op import attention_op
from ringspan.attention.executor import Executor
from ringspan.attention.operands import Operands
from ringspan.attention.ring import RingAttention
from ringspan.comm.in_process import play_ring
from ringspan.kernels.base import Scoring
from ringspan.options import Options
from ringspan.schedule.mask import Mask
from ringspan.training import Meter
from tests.support.breadth import slow
from tests.support.dense import assert_equal, dense, random_inputs
from tests.support.latent import latent_model
from tests.support.models import assert_same, packed_batch, plain_batch, step, tiny_model

LAYERS = 4


def check_compiled(backend, checkpointing, data_parallel="ddp", make=tiny_model, **options):
    plain, compiler, forwards = make(num_hidden_layers=LAYERS), CompileCounterWithBackend(backend), []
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

    counts, held, meter = [], [], Meter()
    for batch in plain_batch(1, 40), packed_batch([7, 33]), packed_batch([21, 2, 9, 25]), plain_batch(1, 27):
        assert_same(step(model, batch), step(plain, batch))
        counts.append(compiler.frame_count)
        held.append(len(tickets._held))
    assert 0 < counts[0] == counts[-1], counts
    assert counts[0] < LAYERS or (data_parallel == "fsdp" and torch.__version__ < "2.13"), counts  # layers share graphs
    assert len(forwards) == 4 * LAYERS * (2 if "tile_kv_heads" in options else 1)
    assert held[1] == held[-1], held
    assert (costs := meter.read()).wait_share > 0 and costs.tflops > 0


@pytest.mark.parametrize(
    ("checkpointing", "settings"),
    [
        slow(False, {}),
        slow(True, {"data_parallel": "fsdp", "head_parallel": 2}),
        slow(True, {"make": latent_model, "tile_kv_heads": 8}),
        slow(False, {"make": latent_model, "head_parallel": 2}),
    ],
)
def test_one_graph_serves_every_packing(fresh_ranks, checkpointing, settings):
    fresh_ranks(2, check_compiled, "aot_eager", checkpointing, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_inductor(fresh_ranks, checkpointing):
    fresh_ranks(2, check_compiled, "inductor", checkpointing, timeout=580)


@pytest.mark.parametrize("options", [{}, {"head_parallel": 2}, {"head_parallel": 4}, {"tile_kv_heads": 1}], ids=str)
def test_the_operator_is_exact_and_copies_no_operand(options):
    docs = [21, 2, 9]
    layout, inputs, sinks = Layout.zigzag(docs, 4), random_inputs(sum(docs), v_dim=4), torch.linspace(-1, 2, 4).double()

    def play(transport):
        ring = RingAttention(layout, Mask.documents(docs), transport, Options(**options), sinks.device)
        *leaves, grad = (layout.shard(x, transport.rank, 1) for x in inputs)
        leaves = [x.requires_grad_() for x in (*leaves, sinks.clone())]
        attention = SimpleNamespace(
            forward=lambda _, operands, scoring: ring.forward(operands, scoring),
            backward=lambda _, *arguments: ring.backward(*arguments),
        )
        out = attention_op(tickets.ticket_for(attention), torch.tensor(0), Scoring(0.3), Operands(*leaves))
        assert {x.data_ptr() for x in (out, *leaves)} <= {
            x.data_ptr() for x in out.grad_fn.saved_tensors if x is not None
        }
        *grads, dsinks = torch.autograd.grad(out, leaves, grad)
        return [*(layout.unshard(x, transport, 1) for x in (out.detach(), *grads)), transport.all_gather(dsinks).sum(0)]

    assert_equal(play_ring(4, play)[0], dense(inputs, docs, scale=0.3, sinks=sinks))


def check_whole_model():
    plain = tiny_model()
    model = ringspan.parallelize(copy.deepcopy(plain), ringspan.init_mesh(cp=2), "ddp")
    compiled = torch.compile(model, backend="eager")
    for batch in plain_batch(), packed_batch([7, 33]):
        assert_same(step(model, lambda _, batch=batch: compiled(**batch).loss), step(plain, batch))


@pytest.mark.slow
def test_compiling_the_whole_model(fresh_ranks):
    fresh_ranks(2, check_whole_model)
