"""What a job needs and how long it takes, computed from a model's shape. Each line uses only those above it.

shape, hardware, latent    the model's sizes, and the machine's rates
job                        what is trained, and a setup: one way to spread it over the GPUs
weights, activations       the bytes of each
memory                     their sum at a step's fullest moment
work, timing               the ring's work and traffic, and the seconds of a step
search                     the fastest setups that fit
"""
