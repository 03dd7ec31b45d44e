"""One forward of a transformers model on the ring. Start at `step`, which reads from top to bottom.

step                          the forward of the model and of its decoder
decide, agreement             the `Decision` for a call, and the collective in which the ranks agree on it
call, on_ring, feature        what is known of one call, what is kept between calls, and the hooks of a feature
batch, documents, targets     the whole batch, read on the host
shard, attention, masks       this rank's tokens, and what the layers call in place of attention
mixers                        layers that mix tokens outside attention
outputs, head/                back to the batch's order, and the loss on local tokens
general/                      the path for hooks and undeclared code
registry, family, layers      which code is declared, and what families declare
probe/                        the trial runs that guard stock code
"""
