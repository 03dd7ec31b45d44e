"""Running a plan. From the outside in:

standalone  `ringspan.ring_attention`, which checks its arguments and keeps the plans
ring        `RingAttention`: head parallelism and the choice of kernel
executor    the one ring loop, forward and backward
transfers   the blocks of K/V that are on their way
cache       results kept for a checkpoint's recompute
custom_op   attention as one operator of a `torch.compile` graph
"""
