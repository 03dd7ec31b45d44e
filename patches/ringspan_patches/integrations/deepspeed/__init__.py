"""DeepSpeed sees the ranks of a ring as replicas, and so averages over them. Only counts of samples differ."""
