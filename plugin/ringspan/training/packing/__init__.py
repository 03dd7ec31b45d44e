"""The parts of `PackedStream`. They choose and place stretches of tokens by their lengths, and `batch` reads them.

packing="cut"      sources -> cut                                               -> balance -> batch
packing="whole"    sources -> windows -> best_fit -> remainders -> ordering -> balance -> batch

Both take each source's documents in the order of `shuffle`, and `tiers` finds them by their length for upsampling.
"""
