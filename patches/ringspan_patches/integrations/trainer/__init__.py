"""transformers' Trainer. To its steps a ring is one process, so its own arithmetic holds."""
