"""Tensors that have the whole batch's shape and behave as whole ones, while each rank holds only its own tokens.

Read the modules in this order:

    spread      which rank holds each token, and the exchanges between the ranks
    form        which axes of a shape are tokens, and what a rank's part looks like
    selector    reading one tensor's part from another's
    tensor      `ShardedTensor`: autograd, views and edits in place
    dispatch    from a torch function to its rule, or else to a gather

The other modules hold the rules:

    views       reshaping and transposing
    indexing    slices, masks and indices, which `index` reads
    joining     cat, stack and pad
    per_token   elementwise functions, and anything along the features
    products    linear layers, norms, matmul and einsum
    attention   scaled_dot_product_attention
    sums        all that reduces over the tokens, such as losses

torch's DTensor cannot do this, because it deals a shard's tokens evenly and in order along a single axis.
"""

from ringspan.nn.sharded import attention, indexing, joining, per_token, products, sums, views  # noqa: F401  (they register their rules)
from ringspan.nn.sharded.dispatch import FEW_NUMBERS
from ringspan.nn.sharded.form import Form
from ringspan.nn.sharded.spread import Ring, Spread
from ringspan.nn.sharded.tensor import ShardedTensor, all_plain, part_of_any, unwrap, wrap

__all__ = ["FEW_NUMBERS", "Form", "Ring", "ShardedTensor", "Spread", "all_plain", "part_of_any", "unwrap", "wrap"]
