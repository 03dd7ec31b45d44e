"""Any `nn.Module` on the ring. Its code runs as it is, on sharded tensors, so this package only picks where they begin:

    plain inputs -> front end -> block -> block -> ... -> head -> plain outputs
                    ^            ^                               ^
                    sharded here, or else here                   gathered here

A sharded tensor means what the plain one would. So a wrong pick can cost speed, but never changes a result.

    blocks    finding the stacks of repeated layers
    layouts   the zigzag layout for a tensor's shape
    entries   the layers at which a plain input becomes sharded
    outputs   gathering the sharded tensors in a forward's result
"""
