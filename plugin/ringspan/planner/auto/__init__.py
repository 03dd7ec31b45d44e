"""The option `memory`: for each batch, the cheapest way to run it that fits. Each line uses only those above it.

ladder         the ways to run a batch, from the fastest to the leanest
footprint      the bytes that each of them adds to a rank, by the planner's model
live           what that model needs to know about a running job
corrections    how far the device's reports have been from the model
feature        choosing a rung with the other ranks, and running the layers on it
"""
