"""Checking a model on the ring against itself in one process."""
