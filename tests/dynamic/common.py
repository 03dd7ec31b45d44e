"""Data-parallel ranks in this process, each with a batch of its own."""

import copy

import torch

from ringspan.comm.in_process import play_ring
from ringspan.options import Options
from ringspan_patches.attach import attach_dynamically
from tests.support.models import assert_same, shards_of, step


def on_pool(model, ranks, play, machine=8, **options):
    """`play(model, rank)` on each rank."""
    copies = [copy.deepcopy(model) for _ in range(ranks)]

    def run(transport):
        attach_dynamically(copies[transport.rank], Options(**options), transport, transport, machine)
        return play(copies[transport.rank], transport.rank)

    with torch.random.fork_rng():
        return play_ring(ranks, run)


def summed_gradients(results):
    """Without zeros, which stand for the weights that a rank has not used."""
    names = {name for result in results for name, x in result.items() if x.any()} - {"loss"}
    return {name: sum(result.get(name, 0) for result in results) for name in names}


def assert_as_data_parallel(model, batches, references=None, pools=True, step=step, **options):
    """Each rank gets its own loss, and the gradients add up to the plain model's. It gives each rank's last shard."""

    def play(model, rank):
        shards = shards_of(model.get_base_model() if hasattr(model, "get_base_model") else model)
        return step(model, batches[rank]), shards[-1] if shards else None

    results, shards = zip(*on_pool(model, len(batches), play, **options), strict=True)
    expected = [step(copy.deepcopy(model), batch) for batch in references or batches]
    torch.testing.assert_close([x["loss"] for x in results], [x["loss"] for x in expected], rtol=1e-5, atol=1e-6)
    assert_same(summed_gradients(results), summed_gradients(expected))
    assert all((shard is not None and shard.transport.size > 1) == pools for shard in shards)
    return shards
