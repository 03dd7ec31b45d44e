"""Ring attention on torch alone. Read in this order: layout, mask, tiles, plan, transport, executor."""
