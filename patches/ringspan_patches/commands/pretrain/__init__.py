"""`ringspan pretrain`: train a language model from a config file."""

from ringspan_patches.commands.pretrain.command import main

__all__ = ["main"]
