"""The parts of `ringspan pretrain`: its settings, a curriculum of stages, RoPE, resuming, validation and its guards."""
