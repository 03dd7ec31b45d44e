"""`ringspan pretrain`: train a language model from a config file."""

from ringspan.cli.pretrain.command import main

__all__ = ["main"]
