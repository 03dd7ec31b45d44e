"""`ringspan pretrain`: train a language model from a config file."""
