"""Throughput, MFU and the progress line, in the terminal, TensorBoard and Weights & Biases."""
