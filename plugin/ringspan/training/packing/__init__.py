"""The parts of `PackedStream`. They choose and place stretches of tokens by their lengths, and `batch` reads them.

packing="cut"      sources -> cut                                                   -> balance -> batch
packing="whole"    sources -> shuffle -> windows -> best_fit -> remainders -> ordering -> balance -> batch
"""
