"""The parts of `training.pretrain`: its settings, a curriculum of stages, RoPE, resuming, validation and its guards."""
