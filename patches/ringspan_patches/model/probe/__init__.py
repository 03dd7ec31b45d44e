"""Finding out whether a model can run on the ring, and refusing it if not."""
