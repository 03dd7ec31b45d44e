"""transformers' Trainer. It runs its steps inside `without_cp()`, so its own arithmetic holds."""
