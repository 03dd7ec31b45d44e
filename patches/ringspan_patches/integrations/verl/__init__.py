"""verl: its FSDP engine on the ring, and micro-batches in which a prompt's responses meet."""
