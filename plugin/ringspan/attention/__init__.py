"""Running a plan: the executor, head parallelism around it, and the entry points to both."""
