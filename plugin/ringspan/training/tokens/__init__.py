"""Tokenized corpora on disk, and the stream of packed sequences that reads them."""
