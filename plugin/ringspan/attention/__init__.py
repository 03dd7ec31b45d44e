"""Running a plan. From the outside in:

standalone  `ringspan.ring_attention`, which checks its arguments and keeps the plans
custom_op   attention as one operator of a `torch.compile` graph
masked      attention under any mask, and the cache of its plans
ring        `RingAttention`: passes over the heads, head parallelism and the choice of kernel
autograd    the executor as a node of the autograd graph
shifts      a second forward, for queries whose scores are all hugely negative
executor    the one ring loop, forward and backward
transfers   the blocks of K/V, and their gradients, that are on their way
selection   for indexed attention, which of a block's keys each query has selected
totals      the running output and gradients
cache       results kept for a checkpoint's recompute
tickets     Python objects that travel as tensors
"""
