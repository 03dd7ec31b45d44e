"""The gradient's scale where a tensor enters and leaves the shards."""

import pytest
import torch

from ringspan.comm.collectives import unshard, with_whole_gradient
from ringspan.comm.in_process import play_ring


@pytest.mark.parametrize("places", [[[0, 1, 2, 4, 5]], [[0, 5], [1, 2, 4]], [[4, 0], [], [1, 2, 5]]])
def test_an_input_gets_the_gradient_of_one_process_on_every_rank(places):
    places = [torch.tensor(held, dtype=torch.int64) for held in places]  # no rank holds token 3
    values = torch.randn(6, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def play(transport):
        leaf = values.clone().requires_grad_()
        whole = with_whole_gradient(leaf, places, transport)
        assert torch.equal(whole, values)
        unshard(whole[places[transport.rank]].sin(), places, 6, transport).sum().backward()
        return leaf.grad

    expected = values.cos().index_fill(0, torch.tensor([3]), 0)
    for grad in play_ring(len(places), play):
        torch.testing.assert_close(grad, expected, atol=1e-15, rtol=0)
