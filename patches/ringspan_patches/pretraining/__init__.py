"""The parts of examples/pretrain.py: its settings, a curriculum of stages, RoPE, resuming and validation."""
