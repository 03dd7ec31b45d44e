"""Tensors that have the whole batch's shape and behave as whole ones, while each rank holds only its own tokens.

Read the modules in this order:

    spread      which rank holds each token, and the exchanges between the ranks
    form        which axes of a shape are tokens, and what a rank's part looks like
    selector    reading one tensor's part from another's
    tensor      `ShardedTensor`: autograd, views and edits in place
    operands    the tensors among a call's arguments
    fallback    the gather for a function that has no rule
    dispatch    from a torch function to its rule, or else to that gather

The other modules hold the rules:

    views       reshaping and transposing
    indexing    slices, masks and indices, which `index` reads; roll and repeat
    lookups     embeddings, and other plain tables with a sharded index
    scattering  gather, scatter, index_add and their like
    joining     cat, stack and pad
    per_token   elementwise functions and casts
    draws       random numbers and dropout
    along_axis  scans, sorting, and anything along the features
    windows     convolutions, pooling and unfold
    products    linear layers, norms and matmul
    einsum      products of two sharded tensors
    sdpa        scaled_dot_product_attention, by way of `attention` or `local_attention`
    multi_head  nn.MultiheadAttention
    flex        FlexAttention
    sums        sums over the tokens, losses and counts
    statistics  maxima, variances, norms and softmax over the tokens

`pairs` has the masks and biases that are computed on demand.

torch's DTensor cannot do this, because it deals a shard's tokens evenly and in order along a single axis.
"""

from ringspan.sharded import (  # noqa: F401  (they register their rules)
    along_axis,
    attention,
    draws,
    einsum,
    flex,
    indexing,
    joining,
    lookups,
    multi_head,
    per_token,
    products,
    scattering,
    sdpa,
    statistics,
    sums,
    views,
    windows,
)
from ringspan.sharded.form import FEW_NUMBERS, Form
from ringspan.sharded.spread import ShardGroup, Spread
from ringspan.sharded.tensor import ShardedTensor, all_plain, part_of_any, unwrap, wrap

__all__ = ["FEW_NUMBERS", "Form", "ShardGroup", "ShardedTensor", "Spread", "all_plain", "part_of_any", "unwrap", "wrap"]
