"""The general path: a decoder with undeclared code or hooks runs on sharded tensors, which have the full shape.

Each stretch of declared code inside it is an *island*, which runs on the bare shard as it does on the fast path:

    embeddings       layer 0       user's hook       layer 1, with a subclassed MLP
    [ island ] ---> [ island ] ---> sharded ---> [norm] [attention] sharded [gate] [up] sharded [down] ---> ...

    decoder      the decoder's forward on this path; start here
    run          what the islands of one forward share, and the ring behind `scaled_dot_product_attention`
    masks        the model's 4-D masks, which are sharded too and built only if someone reads them
    islands      the boundary between sharded tensors and the bare shard
    guard        the trial that declared code must pass to be an island
    rank_hooks   hooks that only some ranks have
"""
