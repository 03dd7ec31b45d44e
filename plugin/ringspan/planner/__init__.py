"""Memory and time of a training step from a model's shape alone, and the search for a setup that fits."""
