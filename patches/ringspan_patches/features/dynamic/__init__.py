"""Dynamic context parallelism: each rank keeps its own batch, and the ranks share the work inside the decoder.

    rank 0   [==========================]                 [=======|===]
    rank 1   [===]  [=]                      -------->    [=======|= ==]      the layers, and then the loss;
    rank 2   [==]                                         [=======|= =]       results return to their owners

The model is on a ring of one rank, so a step that is not pooled is an ordinary data-parallel one. The ranks' losses
stay their own, and the mean that DDP, FSDP or ZeRO takes of their gradients does not depend on who computed what.

    step       the decoder's forward, which asks whether to pool; start here
    pooling    the ranks' agreement on that
    offers     what a rank tells the others of its batch, and whether that can be pooled at all
    batch      the pooled batch: every rank knows its token IDs, positions and masks
    exchange   vectors on their way to the ranks that compute them, and back
    head       the loss and log-probabilities where the tokens are
"""
