"""Whole training steps, of ringspan and of its peers: `python -m benchmarks.training`.

workloads     the model, the batches, and one process's gradients
contenders    ringspan and its peers, and how each peer gets into a model
interfaces    the training loops that all of them run in
turns         a pair of processes for each contender, which the benchmark lets run one step at a time
"""
