"""One transformers model on the ring."""
