"""`enable`: the ring under accelerate, DeepSpeed, Trainer and TRL."""
