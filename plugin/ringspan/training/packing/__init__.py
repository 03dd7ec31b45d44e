"""The parts of `PackedStream`. They choose and place stretches of tokens by their lengths, and only `batch` reads them.

sources -> cut ---------------------------> rows -> balance -> batch
        -> shuffle -> windows -> best_fit ->     -> report
"""
