"""accelerate's cp_size, with the ring in place of torch's context parallelism."""
