"""Everything that touches transformers, accelerate, DeepSpeed, TRL or PEFT. None of it is public."""
