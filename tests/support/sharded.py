"""Running one function on plain tensors and on sharded ones, in a ring that this process plays."""

import torch
from torch.utils._pytree import tree_leaves

from ringspan.comm.in_process import play_ring
from ringspan.sharded import Form, ShardedTensor, ShardGroup, Spread, all_plain, wrap

FEW = 4


def shard(whole, transport, seed=0, few=FEW):
    """[rows, length, ...] with each token on a random rank. The gradient of `whole` is the whole one, on every rank."""
    tokens = whole.shape[0] * whole.shape[1]
    ranks = transport.size - (seed % 5 == 4)  # sometimes a rank has nothing
    owners = torch.randint(max(1, ranks), (tokens,), generator=torch.Generator().manual_seed(seed))
    if seed % 5 == 3:  # and sometimes each has a run of tokens
        owners = owners.sort().values
    form = Form.of(whole.shape, (0, 1), Spread(ShardGroup(transport, whole.device, len(whole), few), owners))
    return wrap(form.cut(whole).clone(), form)


def results_and_gradients(function, leaves, sharding):
    """`function(*leaves)`, and the gradients of a random weighted sum of all that it returns."""
    leaves = [x.clone().requires_grad_() for x in leaves]
    torch.manual_seed(0)
    results = all_plain([x for x in tree_leaves(function(*sharding(leaves))) if torch.is_tensor(x)])
    generator = torch.Generator().manual_seed(1)
    terms = [
        (x.nan_to_num(0, 0, 0) * torch.randn(x.shape, generator=generator)).sum() for x in results if x.requires_grad
    ]
    grads = torch.autograd.grad(sum(terms), leaves, materialize_grads=True) if terms else ()
    return [x.detach() for x in (*results, *grads)]


def assert_acts_whole(function, leaves, seeds, cp=3, few=FEW):
    """The first leaves are sharded, one for each seed. Inside a decoder, `few` is 0."""

    def play(transport):
        def sharding(leaves):
            return [
                *(shard(x, transport, seed, few) for x, seed in zip(leaves, seeds, strict=False)),
                *leaves[len(seeds) :],
            ]

        return results_and_gradients(function, leaves, sharding)

    expected = results_and_gradients(
        function, leaves, lambda leaves: [x.clone() for x in leaves[: len(seeds)]] + leaves[len(seeds) :]
    )
    for results in play_ring(cp, play):
        assert not any(isinstance(x, ShardedTensor) for x in results)
        for result, reference in zip(results, expected, strict=True):
            tolerance = {torch.float32: 1e-4, torch.bfloat16: 1e-1}.get(reference.dtype, 1e-5)
            torch.testing.assert_close(result, reference, rtol=tolerance, atol=tolerance, equal_nan=True)
