"""A strategy for Lightning's Trainer and for Fabric."""
