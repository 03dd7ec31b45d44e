"""Every causal-LM and image-text type in the installed transformers, held as users hold it."""
